"""Where rows come from, as a recipe states it."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator, model_validator

ALL_SPLITS = "all"
RUN_KEYS = ("where", "explode", "all_rows")
PARENT_COLUMN = "$parent_rollout_id"
"""In the file that stands for a run, each row's rollout. It is none of the row's columns."""


class Source(BaseModel):
    """A file, folder, glob, Hub dataset or run. A plain string stands for its `path`."""

    # YAML reads `sheet: 2024` as a number.
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    path: str = Field(min_length=1)
    """A file, folder or glob; a Hub dataset, as `hf://datasets/OWNER/NAME` or `OWNER/NAME`; or for
    tasks, a run folder."""
    config: str | None = None
    """The dataset's configuration."""
    split: str | None = None
    """A split, `all`, or the key of an array in a JSON object. Default: chosen by the use."""
    revision: str | None = None
    """The branch, tag or commit of a Hub dataset."""
    sheet: str | None = None
    """The sheet of a workbook. Needed if several visible sheets could be the table."""
    encoding: str | None = None
    """The encoding of text files, such as `windows-1250`. Default: detected."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark in math answers, `","` or `"."`. Needed if an answer such as `2,5` is
    ambiguous."""
    columns: dict[str, str] = {}
    """Maps rollmill's column names to yours, as in `{prompt: Question text, answer: Gold}`."""
    ignore_columns: list[str] = []
    """Columns that are no part of the task, whatever their names suggest."""
    choice_answer: Literal["letter", "text", "index0", "index1"] | None = None
    """How an answer names an option: `letter`, `text`, `index0` or `index1`. Default: detected."""
    skip_bad_rows: bool = False
    """Leave out rows that cannot be used, instead of stopping at the first."""
    where: str | None = None
    """Of a run: an SQL condition that its rows must meet."""
    explode: str | None = None
    """Of a run: a list field, each item of which becomes a row."""
    all_rows: bool = False
    """Of a run: also the replies that were wrong or cut off. Default: only those that passed."""

    _table: Path | None = PrivateAttr(default=None)

    @property
    def table(self) -> Path | None:
        """The Parquet file that holds a run's rows. Runs are read above this layer."""
        return self._table

    def read_from(self, table: Path) -> None:
        self._table = table

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            if name is not None:
                "".encode(name)
        except (LookupError, ValueError):
            raise ValueError(f"{name!r} is no encoding, such as utf-8 or windows-1250") from None
        return name

    @model_validator(mode="before")
    @classmethod
    def _accept_plain_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value
