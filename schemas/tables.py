"""The tables of a run folder, and their Arrow schemas."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, get_args, get_origin

import pyarrow as pa
import pyarrow.compute as pc

from rollmill.schemas.records import EvalRollout, Judgement, Metric, Record, Rollout, TaskRecord

ROW_GROUP_BYTES = 16 << 20
"""Of every Parquet file that rollmill writes, as the rows are in memory."""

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
TASK_COLUMNS = [
    name
    for name in SCHEMAS["tasks"].names
    if name in SCHEMAS["rollouts"].names and name != "parent_rollout_id"
]
"""Those of a task that each of its rollouts repeats."""
_ROW_TYPES = {table: pa.struct(schema) for table, schema in SCHEMAS.items()}


def to_arrow(table: str, records: Iterable[Record]) -> pa.RecordBatch:
    return batch_of([to_structs(table, records)])


def to_structs(table: str, records: Iterable[Record]) -> pa.StructArray:
    return pa.array([vars(record) for record in records], _ROW_TYPES[table])


def batch_of(parts: Sequence[pa.StructArray]) -> pa.RecordBatch:
    """A NaN or an infinity becomes null, so that one does not spoil a column's mean."""
    batch = pa.RecordBatch.from_struct_array(pa.concat_arrays(parts))
    return pa.record_batch(list(map(_finite, batch.columns)), schema=batch.schema)


def _finite(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_finite(column), column, None)
    if pa.types.is_list(column.type) and pa.types.is_floating(column.type.value_type):
        return pa.ListArray.from_arrays(
            column.offsets, _finite(column.values), mask=column.is_null()
        )
    return column
