"""A run's sealed tables as Polars frames."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from rollmill.schemas.tables import SCHEMAS


def scan(table: str, files: Sequence[Path]) -> pl.LazyFrame:
    if not files:
        return pl.LazyFrame(schema=pl.Schema(SCHEMAS[table]))
    return pl.scan_parquet(list(files), glob=False, hive_partitioning=False)
