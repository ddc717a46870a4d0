"""What an export may be asked for. It imports nothing heavy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rollmill.pipeline.errors import InputError

FORMATS = ("sft", "dpo", "kto", "grpo", "verl", "atropos", "table", "tasks")
THINKING = ("keep", "strip")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    format: str
    thinking: str | None = None
    """By default a table's replies lose it, and the others keep it."""
    where: Sequence[str] | None = None
    explode: str | None = None
    columns: Sequence[str] | None = None
    with_removed: bool = False
    verbatim: bool = False
    all_groups: bool = False
    pass_score: float | None = None
    min_margin: float = 0.0
    pairs_per_task: int = 1
    validation: float = 0.0
    data_source: str | None = None

    @property
    def is_table(self) -> bool:
        return self.format in ("table", "tasks")

    @property
    def condition(self) -> str | None:
        """All of `where`."""
        if not self.where or len(self.where) == 1:
            return self.where[0] if self.where else None
        # A comment runs to the end of its line.
        return " AND ".join(f"({own}\n)" if "--" in own else f"({own})" for own in self.where)

    def __post_init__(self) -> None:
        for name, choices in (("format", FORMATS), ("thinking", THINKING)):
            if (value := getattr(self, name)) not in choices and (value, name) != (
                None,
                "thinking",
            ):
                raise InputError(f"--{name} is one of {', '.join(choices)}, not {value!r}.")
        if self.pass_score is not None:
            if not (isinstance(self.pass_score, int | float) and 0 <= self.pass_score <= 1):
                raise InputError(
                    f"--pass-score is a share of the full mark, 0 to 1, not {self.pass_score!r}."
                )
            if self.format not in ("sft", "kto") and not self.where:
                raise InputError(
                    "--pass-score is for --format sft and kto, and for `passed` in --where."
                )
        if not (isinstance(self.min_margin, int | float) and 0 <= self.min_margin < math.inf):
            raise InputError(f"--min-margin is a number from 0 up, not {self.min_margin!r}.")
        if not (isinstance(self.pairs_per_task, int) and self.pairs_per_task >= 1):
            raise InputError(f"--pairs-per-task is 1 or more, not {self.pairs_per_task!r}.")
        if not (isinstance(self.validation, int | float) and 0 <= self.validation < 1):
            raise InputError(
                f"--validation is a share below 1, such as 0.05, not {self.validation!r}."
            )
        if (self.explode is not None or self.columns or self.verbatim) and self.format != "table":
            raise InputError("--explode, --columns and --verbatim are for --format table.")
        if self.with_removed and not self.is_table:
            raise InputError("--with-removed is for --format table and tasks.")
        if self.data_source is not None and self.format != "verl":
            raise InputError("--data-source is for --format verl.")
        if self.thinking == "strip" and self.format == "atropos":
            raise InputError(
                "--thinking strip cannot be used with atropos, which holds the tokens as sampled."
            )
        if self.all_groups and self.format == "dpo":
            raise InputError("--all-groups cannot be used with dpo: pairs come from kept groups.")
        if (self.min_margin or self.pairs_per_task != 1) and self.format != "dpo":
            raise InputError("--min-margin and --pairs-per-task are for --format dpo.")
