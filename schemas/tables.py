"""The tables of a run folder, and their Arrow schemas."""

import dataclasses
from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated, Any, get_args, get_origin

import pyarrow as pa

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


def to_arrow(table: str, records: Sequence[Record]) -> pa.RecordBatch:
    schema = SCHEMAS[table]
    columns = zip(*map(attrgetter(*schema.names), records), strict=True)
    return pa.record_batch(
        [pa.array(values, kind) for values, kind in zip(columns, schema.types, strict=True)],
        schema=schema,
    )
