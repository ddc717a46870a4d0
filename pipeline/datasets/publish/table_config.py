"""The config `table`: the replies that passed, beside the user's columns that the prompt has."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollmill.pipeline.datasets.publish.scrubber import Scrubber
from rollmill.pipeline.datasets.publish.tables import ShardWriter, columns_with_key
from rollmill.pipeline.datasets.publish.withheld import Withheld, in_prompt, withheld_from
from rollmill.pipeline.datasets.table.table import RunTable, TableOptions, open_table
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns, column_key, list_names
from rollmill.pipeline.recipe.files import lookup
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lineage import column_prefix

log = logging.getLogger(__name__)

_PROMPT = "task_prompt"


@dataclass
class WrittenTable:
    withheld: Withheld
    withheld_names: list[str]
    """As an export has them."""
    fields: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)
    """The name in the table of each column that the prompt knows by another."""
    example: dict[str, Any] | None = None
    columns_with_key: set[str] = field(default_factory=set)


def write_table(
    run: RunFolder, folder: Path, also: Sequence[str], scrubber: Scrubber, shard_bytes: int
) -> WrittenTable:
    """`also` names more of the user's columns. A run of plain tasks has no such config."""
    description = run.description()
    env = description["recipe"].get("env") or {}
    if not (env.get("name") == "prompts" or description.get("fields_schema") or also):
        withheld = withheld_from(run, ())
        return WrittenTable(withheld, list(withheld.columns))

    options = TableOptions(only="passed", more_columns=[_PROMPT], users_prefix=column_prefix(run))
    with open_table([run], options) as table:
        used = set(map(column_key, in_prompt(env)))
        shown = _shown_columns(table, used, also)
        withheld = withheld_from(run, shown.values())
        exported = {own: name for name, own in table.users_columns.items()}
        written = WrittenTable(withheld, [exported.get(own, own) for own in withheld.columns])
        written.fields = list(lookup(description, "fields_schema.properties") or ())

        log.info("Writing the table config")
        written.renamed = {
            own: name for name, own in shown.items() if own != name and column_key(own) in used
        }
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


def _shown_columns(table: RunTable, used: set[str], also: Sequence[str]) -> dict[str, str]:
    columns, asked = table.users_columns, KnownColumns(also)
    if unknown := [name for name in also if name not in KnownColumns(columns)]:
        raise InputError(
            f"--columns: the tasks have no {list_names(unknown)}. They have: {list_names(columns)}."
        )
    return {name: own for name, own in columns.items() if column_key(own) in used or name in asked}
