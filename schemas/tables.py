"""The tables of a run folder, and their Arrow schemas."""

import dataclasses
from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from operator import attrgetter
from typing import Annotated, Any, get_args, get_origin

import orjson
import pyarrow as pa
import pyarrow.json

from rollmill.schemas.records import EvalRollout, Judgement, Metric, Record, Rollout, TaskRecord

TABLE_OF: dict[type, str] = {
    TaskRecord: "tasks",
    Judgement: "judgements",
    Rollout: "rollouts",
    EvalRollout: "evals",
    Metric: "metrics",
}


def _arrow_type(annotation: Any) -> pa.DataType:
    if get_origin(annotation) is not Annotated:  # `X | None`
        annotation = get_args(annotation)[0]
    return get_args(annotation)[1]


SCHEMAS: dict[str, pa.Schema] = {
    table: pa.schema([(field.name, _arrow_type(field.type)) for field in dataclasses.fields(kind)])
    for kind, table in TABLE_OF.items()
}
_LONGEST_LINE = 1 << 19  # Arrow's parser refuses one of a megabyte
_AS_A_LINE = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
_PARSING = {
    table: pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    for table, schema in SCHEMAS.items()
}


Encoded = bytes | Sequence[Record]
"""Lines of JSON, or the records themselves where they cannot be."""


def to_arrow(table: str, records: Sequence[Record]) -> pa.RecordBatch:
    return batch_of(table, [encoded(records)])


def encoded(records: Sequence[Record]) -> Encoded:
    """Arrow parses JSON without the GIL, and `pa.array` would import pandas."""
    try:
        lines = [orjson.dumps(record, option=_AS_A_LINE) for record in records]
    except orjson.JSONEncodeError:
        return records
    return b"".join(lines) if max(map(len, lines)) <= _LONGEST_LINE else records


def batch_of(table: str, parts: Sequence[Encoded]) -> pa.RecordBatch:
    batches = []
    for kind, alike in groupby(parts, type):
        own: list[Any] = list(alike)
        if kind is bytes:
            batches.append(_parsed(table, b"".join(own)))
        else:
            batches.append(_by_column(SCHEMAS[table], chain.from_iterable(own)))
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def _parsed(table: str, lines: bytes) -> pa.RecordBatch:
    whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines))
    parsed = pyarrow.json.read_json(pa.BufferReader(lines), whole, _PARSING[table])
    return parsed.combine_chunks().to_batches()[0]


def _by_column(schema: pa.Schema, records: Iterable[Record]) -> pa.RecordBatch:
    columns = zip(*map(attrgetter(*schema.names), records), strict=True)
    arrays = [pa.array(values, kind) for values, kind in zip(columns, schema.types, strict=True)]
    return pa.record_batch(arrays, schema=schema)
