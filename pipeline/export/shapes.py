"""Each format's columns, and its rows as a stream. The same runs give the same rows, in order."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from rollmill.pipeline.export import replies
from rollmill.pipeline.export.choosing import Tally
from rollmill.pipeline.export.options import Options
from rollmill.pipeline.store.sources import RunSource
from rollmill.schemas import tables

_MESSAGES = tables.SCHEMAS["rollouts"].field("task_prompt").type

SCHEMAS: dict[str, pa.Schema] = {
    "sft": pa.schema({"messages": _MESSAGES}),
    "dpo": pa.schema(dict.fromkeys(("prompt", "chosen", "rejected"), _MESSAGES)),
    "kto": pa.schema({"prompt": _MESSAGES, "completion": _MESSAGES, "label": pa.bool_()}),
}
_SHAPES = {"sft": replies.sft, "dpo": replies.dpo, "kto": replies.kto}


def batches(
    sources: Sequence[RunSource], format: str, *, tally: Tally | None = None, **options: Any
) -> Iterator[pa.RecordBatch]:
    """None is empty, and there may be none. `options` are the fields of `Options`."""
    for rows in frames(sources, Options(format=format, **options), tally or Tally()):
        yield from as_arrow(rows, format).to_batches()


def frames(sources: Sequence[RunSource], options: Options, tally: Tally) -> Iterator[pl.DataFrame]:
    """The format's columns, and `prompt_hash`."""
    return (rows for rows in _SHAPES[options.format](sources, options, tally) if len(rows))


def as_arrow(rows: pl.DataFrame, format: str) -> pa.Table:
    schema = SCHEMAS[format]
    return rows.select(schema.names).rechunk().to_arrow().cast(schema)
