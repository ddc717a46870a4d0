"""The step `where`: SQL over a rollout, its task's own columns and its parsed fields."""

import itertools
import json
import logging
from collections.abc import Iterable

import duckdb

from rollmill.pipeline.datasets.curate.database import CurationDatabase
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.schema import CurateSettings
from rollmill.pipeline.store.views import quoted
from rollmill.schemas.tables import SCHEMAS

log = logging.getLogger(__name__)

# The table of each column that holds a JSON object.
_OBJECTS = {"columns": "tasks", "fields": "rollouts"}
_OF_TASKS = """
LEFT JOIN (
    SELECT DISTINCT ON (_parent, task_hash) _parent, task_hash, {struct} AS columns FROM tasks
) USING (_parent, task_hash)
"""


def remove_by_condition(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    for condition in settings.where:
        _tested(db, condition).create_view("tested")
        try:
            db.remove(reason, "SELECT _row_id FROM tested WHERE holds IS NOT TRUE")
        except duckdb.Error as error:
            raise InputError(f"The condition {condition!r} failed: {error}") from error


def _tested(db: CurationDatabase, condition: str) -> duckdb.DuckDBPyRelation:
    """Each row's `_row_id`, and whether the condition holds."""
    wanted = "must be one SQL expression that is true or false, as after WHERE"
    try:
        holds = duckdb.SQLExpression(condition).alias("holds")
    except duckdb.Error as error:
        raise InputError(f"The condition {condition!r} {wanted}. {error}") from error
    try:
        rows = _rows(db, condition).select(duckdb.ColumnExpression("_row_id"), holds)
    except duckdb.Error as error:
        own = [f"{o}.{name}" for o, table in _OBJECTS.items() for name in db.json_keys(table, o)]
        hint = f"\nBeside those of `rollouts`, it can read: {', '.join(own)}" if own else ""
        if "Cannot compare" in str(error) and "VARCHAR" in str(error):
            hint = "\nA CSV file's columns are text: write NAME::DOUBLE or NAME::DATE."
        raise InputError(f"The condition {condition!r} failed: {error}{hint}") from error
    if (kinds := [str(kind) for kind in rows.types[1:]]) != ["BOOLEAN"]:
        given = kinds[0] if len(kinds) == 1 else "several columns"
        raise InputError(f"The condition {condition!r} {wanted}, and it gives {given}.")
    return rows


def _rows(db: CurationDatabase, condition: str) -> duckdb.DuckDBPyRelation:
    """`rollouts` and, typed, those of the user's columns and fields that the condition names."""
    words = _words(condition)
    bare = {b.lower() for a, b in itertools.pairwise(["", *words]) if a != "."}
    whole = {a.lower() for a, b in itertools.pairwise([*words, ""]) if b != "."}
    added, structs = {}, {}
    for column, table in _OBJECTS.items():
        if not (keys := _named(db.json_keys(table, column), words, all_keys=column in whole)):
            continue
        structs[column] = _struct(db, table, column, keys)
        for key in (key for key in keys if key.lower() in bare):
            value = f"{column}.{_identifier(key)}"
            is_stored = key.lower() in (*SCHEMAS["rollouts"].names, *_OBJECTS)
            if column == "fields" and (is_stored or key.lower() in added):
                other = "rollouts" if is_stored else "columns"
                raise InputError(
                    f"The condition {condition!r} is ambiguous: "
                    f"write fields.{key} or {other}.{key}."
                )
            if is_stored:  # a task file's `level` or `answer` is usually the rollout's too
                log.warning("In --where, %s is the rollout's column. Yours is %s.", key, value)
            else:
                added[key.lower()] = f"{value} AS {_identifier(key)}"
    replaced = f"REPLACE ({structs['fields']} AS fields)" if "fields" in structs else ""
    joined = _OF_TASKS.format(struct=structs["columns"]) if "columns" in structs else ""
    typed = f"SELECT * {replaced} FROM rollouts {joined}"
    rows = db.connection.sql(f"SELECT {', '.join(['*', *added.values()])} FROM ({typed})")
    return rows.set_alias("rollouts")


def _words(sql: str) -> list[str]:
    """DuckDB's tokens, without their quotes."""
    text, starts = sql.encode(), [start for start, _ in duckdb.tokenize(sql)]
    tokens = (text[a:b].decode().strip() for a, b in zip(starts, [*starts[1:], None], strict=True))
    return [own[1:-1].replace('""', '"') if own.startswith('"') else own for own in tokens]


def _named(keys: list[str], words: list[str], *, all_keys: bool) -> list[str]:
    """SQL ignores case, so of `Id` and `id` it gets the one that it spells."""
    names = {word.lower() for word in words}
    by_name = {key.lower(): key for key in sorted(keys, key=words.__contains__)}
    return [key for name, key in by_name.items() if key and (all_keys or name in names)]


def _struct(db: CurationDatabase, table: str, column: str, keys: Iterable[str]) -> str:
    """Each key has the type that all its values share."""
    members = []
    for key in keys:
        value = f"json_extract({column}, {quoted('$.' + json.dumps(key, ensure_ascii=False))})"
        [(kind,)] = db.connection.sql(
            f"SELECT json_group_structure({value}) FROM {table}"
        ).fetchall()
        members.append(f"{quoted(key)}: from_json({value}, {quoted(kind)})")
    return f"{{{', '.join(members)}}}"


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
