"""Rows of format 1, read as rows of today's format. Every reader, and the migration, comes here.

Format 2 added columns, and fills `loss_mask` in every sampled row that has tokens. Each value
follows from a row's other columns, and is defined once, in SQL.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.schemas import FORMAT_VERSION
from rollmill.schemas.tables import SCHEMAS

_MIGRATING = "migrating"
"""A key of run.json, for as long as some of the run's files may be of an earlier format."""

# Not by `completion` alone, which the rows under removed/ lack.
_ANSWERED = """(completion IS NOT NULL OR status NOT IN
    ('request_failed', 'request_refused', 'prompt_too_long', 'no_content', 'reply_too_long'))"""
_OF_ROLLOUTS = {
    "loss_mask": """if(source = 'sampled' AND len(completion_token_ids) > 0,
        list_transform(completion_token_ids, lambda _: true), loss_mask)""",
    "messages": """CASE WHEN completion IS NOT NULL THEN list_transform(
        list_append(coalesce(prompt, task_prompt), {role: 'assistant', content: completion}),
        lambda m: {role: m.role, content: m.content, tool_calls: NULL, tool_call_id: NULL}) END""",
    "tools": "NULL",
    "turns": f"if({_ANSWERED}, 1, 0)",
    "stop_reason": f"if({_ANSWERED}, if(finish_reason = 'length', 'max_tokens', 'done'), 'error')",
    "tool_call_count": "0",
    "tool_error_count": "0",
    "segments": f"""CASE WHEN source = 'sampled' AND {_ANSWERED} THEN [{{
        length: completion_tokens, origin: 'sampled', version: version_start, policy_id: policy_id
    }}] END""",
    "teacher_logprobs": "NULL",
    "fields": "NULL",
    "row_number": "NULL",
}
_DERIVED = {
    "rollouts": _OF_ROLLOUTS,
    "evals": _OF_ROLLOUTS,
    "tasks": dict.fromkeys(("columns", "row_number", "parent_rollout_id"), "NULL"),
}
_ADDED = {table: own.keys() - {"loss_mask"} for table, own in _DERIVED.items()}


def is_migrated(description: dict[str, Any]) -> bool:
    """Whether all the files of the run with this run.json are of today's format."""
    return description["format_version"] == FORMAT_VERSION and _MIGRATING not in description


def as_migrating(description: dict[str, Any]) -> dict[str, Any]:
    return description | {"format_version": FORMAT_VERSION, _MIGRATING: True}


def as_migrated(description: dict[str, Any]) -> dict[str, Any]:
    return {key: own for key, own in as_migrating(description).items() if key != _MIGRATING}


def has_changed(table: str) -> bool:
    return table in _ADDED


def is_older(table: str, names: Collection[str]) -> bool:
    """Of a file or batch with these columns."""
    return has_changed(table) and _ADDED[table].isdisjoint(names)


def has_known_columns(table: str, schema: pa.Schema) -> bool:
    added = _ADDED[table] if is_older(table, schema.names) else ()
    return bool(schema.equals(pa.schema(own for own in SCHEMAS[table] if own.name not in added)))


def missing_columns(table: str, names: Collection[str], wanted: Sequence[str]) -> list[str]:
    """Those that a file with these columns neither has nor is given."""
    given = _ADDED[table] if is_older(table, names) else ()
    return [name for name in wanted if name not in names and name not in given]


def upgrading_query(table: str, stored: Collection[str], rows: str, also: str = "") -> str:
    """`rows` is a FROM clause with the columns `stored`, of which a user's file may have few.

    The query names each, so it still holds if a file is migrated before it runs.
    """
    derived, schema = _DERIVED[table], SCHEMAS[table]
    absent = [name for name in _inputs(table, derived) if name not in stored]
    names = [name for name in schema.names if name in stored or name in derived]
    names += [name for name in stored if name not in schema.names]
    inner = [*map(_identifier, stored), *(_typed("NULL", schema.field(name)) for name in absent)]
    outer = [_typed(derived[n], schema.field(n)) if n in derived else _identifier(n) for n in names]
    inner, outer = ([*own, also] if also else own for own in (inner, outer))
    return f"SELECT {', '.join(outer)} FROM (SELECT {', '.join(inner)} {rows})"


def upgraded_rows(table: str, rows: pa.Table, columns: Sequence[str] = ()) -> pa.Table:
    """These columns, or all. Rows of today's format stay as they are."""
    wanted = list(columns or SCHEMAS[table].names)
    if is_older(table, rows.column_names) and (new := [n for n in wanted if n in _DERIVED[table]]):
        inputs = rows.select([name for name in _inputs(table, new) if name in rows.column_names])
        inputs = inputs if inputs.num_columns else pa.table({"row": pa.nulls(len(rows))})
        query = upgrading_query(table, inputs.column_names, "FROM inputs")
        with duckdb.connect(config={"threads": 1}) as database:
            database.register("inputs", inputs)
            derived = database.sql(query).select(*map(_identifier, new)).to_arrow_table()
        rows = rows.select([name for name in rows.column_names if name not in new])
        for own in map(SCHEMAS[table].field, new):
            rows = rows.append_column(own, derived[own.name].cast(own.type))
    return rows.select(wanted)


def read_batches(
    file: pq.ParquetFile, table: str, size: int, columns: Sequence[str] = (), **options: Any
) -> Iterator[pa.RecordBatch]:
    """As `file.iter_batches`, for a file of any format."""
    wanted, stored = list(columns or SCHEMAS[table].names), file.schema_arrow.names
    if not is_older(table, stored) or _DERIVED[table].keys().isdisjoint(wanted):
        yield from file.iter_batches(size, columns=wanted, **options)
        return
    needed = {*wanted, *_inputs(table, wanted), stored[0]}  # one at least, which counts the rows
    for batch in file.iter_batches(size, columns=[n for n in stored if n in needed], **options):
        rows = upgraded_rows(table, pa.Table.from_batches([batch]), wanted)
        yield from rows.combine_chunks().to_batches()


def sql_type(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"{sql_type(kind.value_type)}[]"
    if pa.types.is_struct(kind):
        return f"STRUCT({', '.join(f'{own.name} {sql_type(own.type)}' for own in kind)})"
    return "TIMESTAMPTZ" if pa.types.is_timestamp(kind) else str(kind)


def _inputs(table: str, columns: Collection[str]) -> list[str]:
    """The stored columns from which the derived ones among these follow."""
    words = re.findall(r"\w+", " ".join(_DERIVED[table].get(name, "") for name in columns))
    return [name for name in SCHEMAS[table].names if name in words]


def _typed(expression: str, column: pa.Field) -> str:
    return f"({expression})::{sql_type(column.type)} AS {_identifier(column.name)}"


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
