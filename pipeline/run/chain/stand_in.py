"""A run of made-up rows, with the columns and fields that a step of a chain will have."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.datasets.table.column_types import resolved
from rollmill.pipeline.durable import write_json
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.inputs.rows import Row
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.rollouts.group import task_columns, task_record
from rollmill.pipeline.store.bulk import BulkWriter
from rollmill.pipeline.store.folder import RunFolder
from rollmill.schemas.records import Rollout
from rollmill.schemas.tables import to_arrow

_TEXT = "1"  # it also reads as a number, as JSON and as an answer
_OF_KIND = {
    "string": _TEXT,
    "integer": 1,
    "number": 1.0,
    "boolean": True,
    "date": "2000-01-01",
    "date-time": "2000-01-01T00:00:00Z",
}
_MAX_DEPTH = 5  # a schema may hold itself


def with_every_column(tasks: Iterable[Task]) -> Iterator[Task]:
    """Those that are the first to have a column, or a type of value in it."""
    seen: set[tuple[str, type]] = set()
    for task in tasks:
        if not seen >= (own := {(name, type(cell)) for name, cell in (task.columns or {}).items()}):
            seen |= own
            yield task


def as_task(row: Row) -> Task:
    return Task(
        [{"role": "user", "content": _TEXT}],
        columns=row.fields,
        column_notes=row.notes,
        row_number=1,
    )


def write_row(schema: pa.Schema, file: Path) -> None:
    values = [pa.array([_made_up(own.type)], own.type) for own in schema]
    pq.write_table(pa.table(values, schema=schema), file)


def _made_up(kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind):
        return {own.name: _made_up(own.type) for own in kind}
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return [_made_up(kind.value_type)]
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return pa.scalar(1).cast(kind).as_py()
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return pa.scalar(0, kind).as_py()
    is_text = kind in (pa.string(), pa.large_string(), pa.json_())
    return _TEXT if is_text else None


def _made_up_field(part: Any, root: Tree, depth: int = 0) -> Any:
    """A table takes a field's type from its values where the JSON Schema leaves it open."""
    schema = resolved(part, root) if depth < _MAX_DEPTH else {}
    stated = schema.get("type", [])
    kinds = [own for own in ([stated] if isinstance(stated, str) else stated) if own != "null"]
    if choices := [own for own in schema.get("enum", [schema.get("const")]) if own is not None]:
        return choices[0]
    if members := schema.get("properties"):
        return {key: _made_up_field(own, root, depth + 1) for key, own in members.items()}
    if kinds == ["array"]:
        return [_made_up_field(schema.get("items"), root, depth + 1)]
    return next((_OF_KIND[own] for own in (schema.get("format"), *kinds) if own in _OF_KIND), None)


def write_run(run: RunFolder, description: Tree, env: Environment, tasks: list[Task]) -> None:
    verdict: Tree = {} if env.score_kind == "none" else {"score": 1.0, "correct": True}
    if schema := description["fields_schema"]:
        verdict["fields"] = json.dumps(_made_up_field(schema, schema) or {})
    records, rollouts = [], []
    for index, task in enumerate(tasks):
        shared = task_columns(description["run_id"], env, task)
        records.append(task_record(shared, task, "train"))
        place: Tree = dict.fromkeys(("task_index", "group_seq"), index)
        place |= dict.fromkeys(("rollout_id", "group_id"), str(index))
        place |= {"sample_index": 0, "group_size": 1, "round": 0}
        reply: Tree = {"prompt": task.prompt, "completion": _TEXT, "finish_reason": "stop"}
        rollouts.append(Rollout(**shared, **place, **reply, **verdict, score_kind=env.score_kind))
    run.path.mkdir()
    writer = BulkWriter(run)
    writer.write("tasks", [to_arrow("tasks", records)])
    writer.write("rollouts", [to_arrow("rollouts", rollouts)])
    writer.write_manifest()
    write_json(run.description_file, description)
