"""Which of the user's columns stay private: those that were neither sent nor scored with."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from rollmill.pipeline.datasets.publish.description import has_known_parents
from rollmill.pipeline.envs.columns.prompts import PROMPT_COLUMNS
from rollmill.pipeline.envs.columns.template import Template
from rollmill.pipeline.envs.registry import BUILT_IN, environment_class
from rollmill.pipeline.envs.row_environment import ID_COLUMNS
from rollmill.pipeline.inputs.cell_types import NOTES
from rollmill.pipeline.inputs.column_names import KnownColumns, column_key
from rollmill.pipeline.recipe.files import Tree, lookup
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lineage import lineage
from rollmill.pipeline.store.views import connect, interruptible
from rollmill.pipeline.text import json_column

_KEYS = """
SELECT key FROM (
    SELECT unnest(keys) AS key, generate_subscripts(keys, 1) AS place
    FROM (SELECT DISTINCT json_keys(text) AS keys FROM ({}) AS objects(text))
) GROUP BY key ORDER BY min(place), key
"""
_METADATA = " UNION ALL ".join(
    f"SELECT metadata FROM {table}" for table in ("tasks", "rollouts", "evals")
)
_IS_SCORED = "SELECT 1 FROM rollouts WHERE score_kind <> 'none' LIMIT 1"
_MADE_BY_BUILT_INS = ("verifier",)


@dataclass(frozen=True)
class Withheld:
    """The user's columns that are left out, and the stored ones that have their values."""

    columns: Sequence[str] = ()
    task_id: bool = False
    answer: bool = False

    def applied_to(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if "metadata" not in batch.schema.names:
            return batch
        changed = {}
        if self.columns:
            encoded = batch["metadata"].dictionary_encode()
            texts = pa.array(map(self._metadata, encoded.dictionary.to_pylist()), pa.string())
            changed["metadata"] = texts.take(encoded.indices)
        if self.task_id:
            changed["task_id"] = batch["task_hash"]
        if self.answer:
            changed["answer"] = pa.nulls(len(batch), pa.string())
        columns = [changed.get(name, batch[name]) for name in batch.schema.names]
        return pa.record_batch(columns, schema=batch.schema)

    @cached_property
    def _keys(self) -> set[str]:
        return set(map(column_key, self.columns))

    def _metadata(self, text: str) -> str:
        fields = json.loads(text).items()
        return json_column(
            {name: own for name, own in fields if column_key(name) not in self._keys}
        )


def withheld_from(run: RunFolder, asked: Collection[str]) -> Withheld:
    """`asked` are published all the same."""
    description, earlier = run.description(), lineage(run)
    has_file = any(map(_names_a_file, earlier))
    if not has_file and all(has_known_parents(own, earlier) for own in earlier):
        return Withheld()
    with connect(run) as database, interruptible(database):
        columns, in_metadata = (
            [key for (key,) in database.execute(_KEYS.format(own)).fetchall() if key != NOTES]
            for own in ("SELECT columns FROM tasks", _METADATA)
        )
        is_scored = bool(database.execute(_IS_SCORED).fetchall())
    if not (has_file or columns):
        return Withheld()
    env = description["recipe"].get("env") or {}
    mapped = lookup(env, "tasks.columns") or {}
    scored = [*_read_by_built_in(env), *description.get("scored_columns", ())] * is_scored
    public = KnownColumns([*asked, *in_prompt(env), *scored, *(mapped.get(n, n) for n in scored)])
    sent = () if env.get("template") else PROMPT_COLUMNS
    as_prompt = KnownColumns(mapped.get(name, name) for name in sent)
    # A column that could have been the prompt is in `metadata` only if it was not.
    hidden = [name for name in columns if name not in as_prompt or name in in_metadata]
    if not columns or any(map(_may_lack_columns, earlier)):
        hidden += [name for name in in_metadata if name not in _MADE_BY_BUILT_INS]
    has_public_id = any(mapped.get(name, name) in public for name in ID_COLUMNS)
    return Withheld(
        [name for name in dict.fromkeys(hidden) if name not in public],
        task_id=not has_public_id,
        answer=not is_scored,
    )


def in_prompt(env: Tree) -> list[str]:
    """The columns that the template or the system prompt names."""
    mapped = lookup(env, "tasks.columns") or {}
    templates = (Template(env[name], name) for name in ("template", "system") if env.get(name))
    return [mapped.get(name, name) for own in templates for name in own.names]


def _names_a_file(description: Tree) -> bool:
    return any(lookup(description, f"recipe.{name}") for name in ("env.tasks", "evaluation.file"))


def _may_lack_columns(description: Tree) -> bool:
    """`metadata` keeps a column that has left the file, or that only a task's later rows have."""
    changed = (own["field"] for own in description.get("changes", ()))
    return description["command"] == "score" or "tasks_hash" in changed


def _read_by_built_in(env: Tree) -> list[str]:
    """For the runs that did not record it."""
    name = env.get("name", "")
    known = getattr(environment_class(name), "columns", ()) if name in BUILT_IN else ()
    return [own for own in known if own not in PROMPT_COLUMNS]
