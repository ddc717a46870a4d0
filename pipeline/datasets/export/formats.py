"""Each format's columns, and its rows as a stream. The same runs give the same rows, in order."""

from collections.abc import Iterator, Sequence

import polars as pl
import pyarrow as pa

from rollmill.pipeline.datasets.export import atropos, prompts, replies
from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.datasets.export.rows import RowCounts
from rollmill.pipeline.store.sources import RunSource
from rollmill.schemas import tables

_MESSAGES = tables.SCHEMAS["rollouts"].field("task_prompt").type
_TEXT = pa.string()
_TASK_FIELDS = {"task_id": _TEXT, "level": pa.int32(), "metadata": _TEXT, "payload": _TEXT}

SCHEMAS: dict[str, pa.Schema] = {
    "sft": pa.schema({"messages": _MESSAGES}),
    "dpo": pa.schema(dict.fromkeys(("prompt", "chosen", "rejected"), _MESSAGES)),
    "kto": pa.schema({"prompt": _MESSAGES, "completion": _MESSAGES, "label": pa.bool_()}),
    "grpo": pa.schema({"prompt": _MESSAGES, "answer": _TEXT, "env": _TEXT, **_TASK_FIELDS}),
    "verl": pa.schema(
        {
            "data_source": _TEXT,
            "prompt": _MESSAGES,
            "ability": _TEXT,
            "reward_model": pa.struct({"style": _TEXT, "ground_truth": _TEXT}),
            "extra_info": pa.struct({"index": pa.int64(), **_TASK_FIELDS}),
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
_CONVERTERS = {
    "sft": replies.sft,
    "dpo": replies.dpo,
    "kto": replies.kto,
    "grpo": prompts.grpo,
    "verl": prompts.verl,
    "atropos": atropos.atropos,
}


def record_batches(sources: Sequence[RunSource], format: str) -> Iterator[pa.RecordBatch]:
    """With the default options. None is empty, and there may be none."""
    for rows in frames(sources, ExportOptions(format=format), RowCounts()):
        yield from as_arrow(rows, format).to_batches()


def frames(
    sources: Sequence[RunSource], options: ExportOptions, counts: RowCounts
) -> Iterator[pl.DataFrame]:
    """The format's columns, and `prompt_hash`."""
    return (rows for rows in _CONVERTERS[options.format](sources, options, counts) if len(rows))


def as_arrow(rows: pl.DataFrame, format: str) -> pa.Table:
    schema = SCHEMAS[format]
    return rows.select(schema.names).rechunk().to_arrow().cast(schema)
