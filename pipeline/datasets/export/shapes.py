"""Each format's columns, and its rows as a stream. The same runs give the same rows, in order."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from rollmill.pipeline.datasets.export import prompts, replies, token_groups
from rollmill.pipeline.datasets.export.choosing import RowCounts
from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.store.sources import RunSource
from rollmill.schemas import tables

_MESSAGES = tables.SCHEMAS["rollouts"].field("task_prompt").type
_TEXT = pa.string()
_OF_THE_TASK = {"task_id": _TEXT, "level": pa.int32(), "metadata": _TEXT, "payload": _TEXT}

SCHEMAS: dict[str, pa.Schema] = {
    "sft": pa.schema({"messages": _MESSAGES}),
    "dpo": pa.schema(dict.fromkeys(("prompt", "chosen", "rejected"), _MESSAGES)),
    "kto": pa.schema({"prompt": _MESSAGES, "completion": _MESSAGES, "label": pa.bool_()}),
    "grpo": pa.schema({"prompt": _MESSAGES, "answer": _TEXT, "env": _TEXT, **_OF_THE_TASK}),
    "verl": pa.schema(
        {
            "data_source": _TEXT,
            "prompt": _MESSAGES,
            "ability": _TEXT,
            "reward_model": pa.struct({"style": _TEXT, "ground_truth": _TEXT}),
            "extra_info": pa.struct({"index": pa.int64(), **_OF_THE_TASK}),
        }
    ),
    "atropos": pa.schema(
        {
            "tokens": pa.list_(pa.list_(pa.int32())),
            "masks": pa.list_(pa.list_(pa.int32())),
            "scores": pa.list_(pa.float64()),
            "inference_logprobs": pa.list_(pa.list_(pa.float32())),
            "messages": pa.list_(_MESSAGES),
        }
    ),
}
_SHAPES = {
    "sft": replies.sft,
    "dpo": replies.dpo,
    "kto": replies.kto,
    "grpo": prompts.grpo,
    "verl": prompts.verl,
    "atropos": token_groups.atropos,
}


def batches(
    sources: Sequence[RunSource], format: str, *, tally: RowCounts | None = None, **options: Any
) -> Iterator[pa.RecordBatch]:
    """None is empty, and there may be none. `options` are the fields of `ExportOptions`."""
    for rows in frames(sources, ExportOptions(format=format, **options), tally or RowCounts()):
        yield from as_arrow(rows, format).to_batches()


def frames(
    sources: Sequence[RunSource], options: ExportOptions, tally: RowCounts
) -> Iterator[pl.DataFrame]:
    """The format's columns, and `prompt_hash`."""
    return (rows for rows in _SHAPES[options.format](sources, options, tally) if len(rows))


def as_arrow(rows: pl.DataFrame, format: str) -> pa.Table:
    schema = SCHEMAS[format]
    return rows.select(schema.names).rechunk().to_arrow().cast(schema)
