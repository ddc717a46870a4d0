"""What all formats share: which rows are left out and why, the validation split, and messages."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import polars as pl

from rollmill.pipeline.curriculum.filter import GROUP_FILTERS
from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.datasets.parts import ROW, TablePart, with_pass_score
from rollmill.pipeline.envs.splits import split_of

_REASON = "left_out"

_KEEP_THINKING = "Use --thinking keep."
_REASONS = {
    "removed": ("removed by curate", "Export the run that curate read, or curate it less."),
    "error": ("failed in sampling or scoring", "`rollmill query RUN errors` gives the causes."),
    "no_text": ("imported without text", "Import them again with --model, which decodes them."),
    "empty": ("empty replies", "Check the server and the chat template."),
    "no_tokens": (
        "without token ids",
        "Only the embedded and vllm engines give token ids; the other formats need none.",
    ),
    "cut_off": ("cut off at the token limit", "Sample with a higher sampling.max_tokens."),
    "not_passed": (
        "wrong, or not among the better answers",
        "Sample easier tasks or a stronger model. --format kto takes wrong answers too.",
    ),
    "partial_score": (
        "with part of the score, too little to pass",
        "--pass-score X takes the rows with a score of X or more.",
    ),
    "malformed_call": ("with a malformed tool call", "Check the model's format for tool calls."),
    "ended_on_call": (
        "ended by a limit, in the middle of their tool calls",
        "Sample with a higher limit, such as env.max_turns.",
    ),
    "huge_number": ("with a number in a tool call that `datasets` cannot load", ""),
    "unscored": ("never scored", "Use --format sft or table, or `rollmill rescore RUN --reward`."),
    "no_verdict": ("neither better nor worse than their group", "Sample larger groups."),
    "primed": ("sampled from a primed prompt", ""),
    "unfinished_thinking": ("still thinking at their end", _KEEP_THINKING),
    "only_thinking": ("empty without their thinking", _KEEP_THINKING),
    "no_pair": ("in no pair with different scores and texts", ""),
    "enough_pairs": ("in pairs beyond --pairs-per-task", ""),
    "same_prompt": ("further answers to a prompt", ""),
    "alone": ("alone in their groups", "Use --all-groups."),
    "where": ("that do not meet --where", ""),
    "made_again": ("failed, and made again", ""),
    "left_the_file": ("of rows that are no longer in the task file", ""),
    "no_items": ("with no item to explode", ""),
}


@dataclass
class RowCounts:
    """Filters rows, and counts why the others are left out."""

    read: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    """Rollouts, by the first reason that applies to each."""
    on_read: Callable[[int], None] = lambda read: None
    chosen: Mapping[str, pl.Series] | None = None
    """By a part's location, whether each of its rows meets --where."""
    unsampled: int = 0
    """Rows of the task files, which only the formats table and tasks count."""

    pass_score: float | None = None

    def add_left_out(self, reason: str, count: int) -> None:
        if count:
            self.left_out[reason] += count

    def filter(self, rows: pl.DataFrame, conditions: Mapping[str, pl.Expr]) -> pl.DataFrame:
        reasons = (
            pl.when(~met.fill_null(False)).then(_reason_text(reason))
            for reason, met in conditions.items()
        )
        first = rows.select(pl.coalesce(reasons).alias(_REASON)).to_series()
        for reason, count in first.drop_nulls().value_counts().iter_rows():
            self.add_left_out(reason, count)
        return rows.filter(first.is_null())

    def scan(
        self, part: TablePart, conditions: Mapping[str, pl.Expr], columns: Iterable[str]
    ) -> Iterator[pl.DataFrame]:
        """The rows of the part that meet every condition."""
        tested = (name for met in conditions.values() for name in met.meta.root_names())
        for stored in part.frames({*columns, *tested, "drop_reason"}):
            rows = with_pass_score(stored, self.pass_score)
            self.read += len(rows)
            self.on_read(self.read)
            if self.chosen is None:
                yield self.filter(rows, conditions)
            else:
                holds = pl.lit(self.chosen[part.location].gather(rows[ROW]))
                yield self.filter(rows, {**conditions, "where": holds})


def _reason_text(reason: str) -> pl.Expr:
    return pl.col("drop_reason").fill_null(reason) if reason == "not_kept" else pl.lit(reason)


def describe_left_out(counts: RowCounts) -> list[tuple[str, int]]:
    """The commonest first."""
    ranked = sorted(counts.left_out.items(), key=lambda item: (-item[1], item[0]))
    return [
        (_REASONS[reason][0] if reason in _REASONS else f"in groups dropped as {reason}", count)
        for reason, count in ranked
    ]


def explain_empty(counts: RowCounts, options: ExportOptions) -> str:
    opening = f"Nothing was written, as the {options.format} export would be empty"
    if not counts.read:
        return f"{opening}: there are no rollouts. `rollmill generate` makes them."
    lines = "".join(f"\n  {count:,} {words}" for words, count in describe_left_out(counts))
    advice = "\n".join(filter(None, dict.fromkeys(_advice(counts, options))))
    read = "the tasks" if options.format == "tasks" else f"{counts.read:,} rollouts"
    return f"{opening}. Of {read}:{lines}\n{advice}".rstrip()


def _advice(counts: RowCounts, options: ExportOptions) -> Iterator[str]:
    for reason in sorted(counts.left_out):
        if reason == "no_pair":
            yield "Lower --min-margin." if options.min_margin else "Try --format kto."
            yield _KEEP_THINKING if options.thinking == "strip" else ""
        elif reason == "not_passed" and options.format == "dpo":
            yield "A pair needs a wrong reply: `rollmill rescore RUN --set filter.keep=signal`."
        elif reason in _REASONS:
            yield _REASONS[reason][1]
        else:
            if reason in GROUP_FILTERS:
                yield GROUP_FILTERS[reason].advice
            if options.format == "dpo":
                yield "--format sft and --format kto take the rows of dropped groups too."
            else:
                yield "--all-groups takes dropped groups too."


def is_validation(prompt_hashes: pl.Series, share: float) -> pl.Series:
    """A prompt's side is the same in every run and format."""
    if not share:
        return pl.repeat(False, len(prompt_hashes), eager=True)
    # The prefix matters: the bare hash already took an environment's evaluation tasks away.
    in_validation = [
        name for name in prompt_hashes.unique() if split_of(f"validation {name}", share) == "eval"
    ]
    return prompt_hashes.is_in(in_validation)


def as_messages(column: str) -> pl.Expr:
    return pl.concat_list(pl.struct(role=pl.lit("assistant"), content=column))
