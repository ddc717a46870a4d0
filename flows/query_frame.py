"""A query's answer as a Polars frame, which is stricter than SQL."""

import polars as pl
import pyarrow as pa

_DAYS_A_MONTH = 30  # as DuckDB counts when it compares intervals


def as_frame(table: pa.Table) -> pl.DataFrame:
    """A join repeats names, and a difference of two times is an interval."""
    columns: dict[str, pa.ChunkedArray] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        own, number = name, 0
        while own in columns:
            own = f"{name}_{(number := number + 1)}"
        columns[own] = _durations(column) if pa.types.is_interval(column.type) else column
    return pl.DataFrame(pa.table(columns))


def _durations(intervals: pa.ChunkedArray) -> pa.Array:
    def microseconds(months: int, days: int, nanoseconds: int) -> int:
        return (months * _DAYS_A_MONTH + days) * 86_400_000_000 + nanoseconds // 1000

    return pa.array(
        [own and microseconds(*own) for own in intervals.to_pylist()], pa.duration("us")
    )
