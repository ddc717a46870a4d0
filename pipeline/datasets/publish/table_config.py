"""The config `table`: the replies that passed, beside the user's columns that the prompt has."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollmill.pipeline.datasets.publish.scrubber import Scrubber
from rollmill.pipeline.datasets.publish.tables import ShardWriter, Withheld, columns_with_key
from rollmill.pipeline.datasets.table.table import RunTable, TableOptions, open_table
from rollmill.pipeline.envs.columns.prompts import PROMPT_COLUMNS
from rollmill.pipeline.envs.columns.template import Template
from rollmill.pipeline.envs.registry import BUILT_IN, environment_class
from rollmill.pipeline.envs.row_environment import ID_COLUMNS
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns, column_key, list_names
from rollmill.pipeline.recipe.files import Tree, lookup
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lineage import CHAIN, column_prefix

log = logging.getLogger(__name__)

_PROMPT = "task_prompt"


@dataclass
class WrittenTable:
    withheld: Withheld = field(default_factory=Withheld)
    withheld_names: list[str] = field(default_factory=list)
    """As an export has them."""
    fields: list[str] = field(default_factory=list)
    example: dict[str, Any] | None = None
    columns_with_key: set[str] = field(default_factory=set)


def write_table(
    run: RunFolder, folder: Path, also: Sequence[str], scrubber: Scrubber, shard_bytes: int
) -> WrittenTable:
    """`also` names more of the user's columns. A run of plain tasks has no such config."""
    description = run.description()
    env = description["recipe"].get("env") or {}
    has_config = env.get("name") == "prompts" or description.get("fields_schema") or also
    # An environment that is given its columns by name keeps the small ones as `metadata`.
    is_any_table = env.get("name") == "prompts" or env.get("template") or CHAIN in description
    if not (has_config or is_any_table):
        return WrittenTable()

    options = TableOptions(only="passed", more_columns=[_PROMPT], users_prefix=column_prefix(run))
    with open_table([run], options) as table:
        used = _in_prompt(env)
        shown = _shown_columns(table, used, also)
        hidden = {name: own for name, own in table.users_columns.items() if name not in shown}
        written = WrittenTable(fields=list(lookup(description, "fields_schema.properties") or ()))
        if is_any_table:
            written.withheld = _withheld(table, list(hidden.values()), env)
            read = _read_by_environment(env, is_scored=table.is_scored)
            written.withheld_names = [name for name, own in hidden.items() if own not in read]
        if not has_config:
            return written

        log.info("Writing the table config")
        ours = [name for name in table.schema.names if name not in (*table.users_columns, _PROMPT)]
        has_prompt = env.get("template") and used <= {column_key(own) for own in shown.values()}
        names = {name: name for name in (*shown, *[_PROMPT] * (not has_prompt), *ours)}
        if _PROMPT in names and "prompt" not in names:
            names[_PROMPT] = "prompt"
        schema = table.schema.empty_table().select(list(names)).rename_columns(names).schema
        with ShardWriter(folder, schema, shard_bytes) as shards:
            for whole in table.batches():
                batch = whole.select(list(names)).rename_columns(names)
                written.example = written.example or batch.slice(0, 1).to_pylist()[0]
                with_key = columns_with_key(batch, batch.schema.names, scrubber)
                written.columns_with_key |= {f"table.{name}" for name in with_key}
                shards.add(batch)
                shards.end_file_if_full()
    return written


def _in_prompt(env: Tree) -> set[str]:
    """The `column_key` of each column that the template or the system prompt names."""
    mapped = lookup(env, "tasks.columns") or {}
    templates = (Template(env[name], name) for name in ("template", "system") if env.get(name))
    return {column_key(mapped.get(name, name)) for own in templates for name in own.names}


def _read_by_environment(env: Tree, *, is_scored: bool) -> KnownColumns:
    """Such a column is published in another form: as the prompt, the answer or the tests."""
    name = env.get("name", "")
    known = getattr(environment_class(name), "columns", ()) if name in BUILT_IN else ()
    of_answer = set(known) - set(PROMPT_COLUMNS) if is_scored else ()
    return KnownColumns([*of_answer, *(() if env.get("template") else PROMPT_COLUMNS)])


def _shown_columns(table: RunTable, used: set[str], also: Sequence[str]) -> dict[str, str]:
    columns, asked = table.users_columns, KnownColumns(also)
    if unknown := [name for name in also if name not in KnownColumns(columns)]:
        raise InputError(
            f"--columns: the tasks have no {list_names(unknown)}. They have: {list_names(columns)}."
        )
    return {name: own for name, own in columns.items() if column_key(own) in used or name in asked}


def _withheld(table: RunTable, hidden: list[str], env: Tree) -> Withheld:
    mapped = lookup(env, "tasks.columns") or {}
    ids = KnownColumns(mapped.get(name, name) for name in ID_COLUMNS)
    return Withheld(hidden, task_id=ids.count_in(hidden) > 0, answer=not table.is_scored)
