"""Applies the trainer's conditions to a part's rows, and counts why the others are left out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import polars as pl

from rollmill.pipeline.datasets.export.parts import Part

_REASON = "left_out"


@dataclass
class RowCounts:
    read: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    """Rollouts, by the first reason that applies to each."""
    on_read: Callable[[int], None] = lambda read: None

    def leave_out(self, reason: str, count: int) -> None:
        if count:
            self.left_out[reason] += count

    def sift(self, rows: pl.DataFrame, conditions: Mapping[str, pl.Expr]) -> pl.DataFrame:
        reasons = (
            pl.when(~met.fill_null(False)).then(_named(reason))
            for reason, met in conditions.items()
        )
        first = rows.select(pl.coalesce(reasons).alias(_REASON)).to_series()
        for reason, count in first.drop_nulls().value_counts().iter_rows():
            self.leave_out(reason, count)
        return rows.filter(first.is_null())

    def chosen(
        self, part: Part, conditions: Mapping[str, pl.Expr], columns: Iterable[str]
    ) -> Iterator[pl.DataFrame]:
        tested = (name for met in conditions.values() for name in met.meta.root_names())
        for rows in part.frames({*columns, *tested, "drop_reason"}):
            self.read += len(rows)
            self.on_read(self.read)
            yield self.sift(rows, conditions)


def _named(reason: str) -> pl.Expr:
    return pl.col("drop_reason").fill_null(reason) if reason == "not_kept" else pl.lit(reason)
