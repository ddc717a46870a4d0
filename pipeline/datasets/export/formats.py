"""Each format's columns, and its rows as a stream. The same runs give the same rows, in order."""

from collections.abc import Iterator
from typing import IO

import polars as pl
import pyarrow as pa

from rollmill.pipeline.datasets.export import atropos, prompts, replies
from rollmill.pipeline.datasets.export.episodes import ExportedRuns
from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.datasets.export.rows import RowCounts
from rollmill.schemas import tables

_MESSAGES = tables.SCHEMAS["rollouts"].field("task_prompt").type
_JSON_MESSAGES = pa.list_(pa.json_())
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


def schema_of(runs: ExportedRuns, format: str) -> pa.Schema:
    """With tools, the formats that hold replies have `tools`, and each message is JSON."""
    if not runs.has_tools or format in ("grpo", "verl"):
        return SCHEMAS[format]
    as_json = {_MESSAGES: _JSON_MESSAGES, pa.list_(_MESSAGES): pa.list_(_JSON_MESSAGES)}
    columns = {own.name: as_json.get(own.type, own.type) for own in SCHEMAS[format]}
    return pa.schema(columns | {"tools": pa.list_(_TEXT) if format == "atropos" else _TEXT})


def refusal(runs: ExportedRuns, format: str) -> str | None:
    """Why the format cannot hold these runs."""
    if not (runs.has_turns and format in ("dpo", "kto")):
        return None
    return (
        f"there are episodes of several turns, and TRL's {format.upper()}Trainer has no mask, so "
        "it would train on the tools' results and the user's messages too"
    )


def caveat(runs: ExportedRuns, format: str) -> str | None:
    """What the trainer must be told, since the file cannot say it."""
    if format == "sft" and runs.has_turns:
        return (
            "These are conversations of several turns. Train with "
            "SFTConfig(assistant_only_loss=True), or TRL teaches the model to write the tools' "
            "results and the user's messages too."
        )
    if format in ("grpo", "verl") and runs.has_episodes:
        return (
            "These prompts only open their episodes. The file has no tools, no later turns and no "
            "state of an environment: the trainer needs its own."
        )
    return None


def record_batches(runs: ExportedRuns, format: str) -> Iterator[pa.RecordBatch]:
    """With the default options. None is empty, and there may be none."""
    for rows in frames(runs, ExportOptions(format=format), RowCounts()):
        yield from as_arrow(rows, schema_of(runs, format)).to_batches()


def frames(runs: ExportedRuns, options: ExportOptions, counts: RowCounts) -> Iterator[pl.DataFrame]:
    """The format's columns, and `prompt_hash`."""
    return (rows for rows in _CONVERTERS[options.format](runs, options, counts) if len(rows))


def as_arrow(rows: pl.DataFrame, schema: pa.Schema) -> pa.Table:
    return rows.select(schema.names).rechunk().to_arrow().cast(schema)


def write_lines(rows: pl.DataFrame, schema: pa.Schema, stream: IO[bytes]) -> None:
    rows = rows.select(schema.names)
    if "tools" not in schema.names:
        rows.write_ndjson(stream)
        return
    members = pl.concat_str(map(_as_member, schema), separator=",")
    lines = rows.select(pl.concat_str(pl.lit("{"), members, pl.lit("}\n")).str.join())
    stream.write(lines.item().encode())


def _as_member(column: pa.Field) -> pl.Expr:
    """`"name":value`. Messages are JSON already, and must not be quoted."""

    def array(items: pl.Expr) -> pl.Expr:
        return (pl.lit("[") + items.list.join(",") + pl.lit("]")).fill_null("null")

    name, values = pl.lit(f'"{column.name}":'), pl.col(column.name)
    if column.type == _JSON_MESSAGES:
        return name + array(values)
    if column.type == pa.list_(_JSON_MESSAGES):
        return name + array(values.list.eval(array(pl.element())))
    return pl.struct(values).struct.json_encode().str.strip_prefix("{").str.strip_suffix("}")
