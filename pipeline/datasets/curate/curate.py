"""`rollmill curate`: reads the parent runs, runs the steps, and writes the new run."""

import itertools
import logging
import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from rollmill.pipeline.datasets.curate.database import (
    CurationDatabase,
    open_database,
    refilter_groups,
)
from rollmill.pipeline.datasets.curate.parents import Parent, load_parent
from rollmill.pipeline.datasets.curate.steps import STEPS, enabled_steps
from rollmill.pipeline.datasets.curate.tables import CuratedTables
from rollmill.pipeline.durable import write_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.inputs.rows import fingerprint
from rollmill.pipeline.models.policy import weights_hash
from rollmill.pipeline.recipe.files import Tree, lookup, with_fields
from rollmill.pipeline.recipe.schema import CurateSettings
from rollmill.pipeline.recipe.secrets import without_secrets
from rollmill.pipeline.store.bulk import BulkWriter, staged_run
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lineage import inherited_chain
from rollmill.pipeline.store.policies import copy_policy, inherited_policy
from rollmill.pipeline.store.sources import RunSource
from rollmill.pipeline.training.selection import template_of
from rollmill.pipeline.version import __version__
from rollmill.schemas import FORMAT_VERSION
from rollmill.schemas.records import Metric
from rollmill.schemas.tables import to_arrow

log = logging.getLogger(__name__)

_PACKAGES = ("duckdb", "polars", "pyarrow", "rensa")
_TAKEN_FROM_THE_FIRST = {
    "recipe.policy.model": "models. Without --model, training takes that of the first",
    "adapter_hash": "starting policies. Without --policy, training takes that of the first",
    "recipe.env.name": "environments. The new run's recipe names that of the first",
}

_REMOVED_BY_STEP = """
SELECT drop_reason, count(*) FROM outcomes WHERE removed GROUP BY ALL
UNION ALL SELECT DISTINCT name, 0 FROM metrics WHERE stage = 'curate'
"""
_WITH_OTHER_COLUMNS = """
SELECT count(*) FROM (
    SELECT 1 FROM tasks WHERE row_number IS NOT NULL
    GROUP BY task_hash HAVING min(hash(columns)) <> max(hash(columns))
)
"""


class OtherCurationError(InputError):
    pass


def curate(sources: Sequence[RunSource], settings: CurateSettings, out: RunFolder) -> None:
    """`out` appears whole or not at all. If it holds this very curation, nothing is done."""
    if out.is_run() and (command := out.description().get("command")) != "curate":
        raise _another_run(f"it was made by `rollmill {command}`")
    with staged_run(out) as staged:
        parents = [load_parent(own, staged.scratch / str(n)) for n, own in enumerate(sources)]
        run_id = _run_id(parents, settings)
        if out.is_run():
            if out.description()["run_id"] != run_id:
                reason = "it was curated by other steps, or from other rows"
                raise OtherCurationError(str(_another_run(reason)))
            log.info("%s holds this curation already.", out.path)
            return
        _warn_of_differences(parents)
        described = _describe(run_id, parents, settings)
        with open_database(parents, staged.scratch) as db:
            _run_steps(db, settings)
            _write(db, settings, run_id, staged.run)
            if db.keeps_passed:
                described = with_fields(described, {"recipe.filter.keep": "passed"})
        if policy := _starting_policy(parents[0]):
            copy_policy(policy, staged.run.policy(0))
        write_json(staged.run.description_file, described)
        staged.publish()


def _run_steps(db: CurationDatabase, settings: CurateSettings) -> None:
    log.info("Reading %s rollouts", f"{db.num_rows:,}")
    db.index()
    if len(db.parents) > 1 and (count := db.count(_WITH_OTHER_COLUMNS)):
        log.warning(
            "%s tasks are in several runs, from rows whose other columns differ. They keep those "
            "of the first run; an `id` column tells such rows apart.",
            f"{count:,}",
        )
    for step in enabled_steps(settings):
        before = db.count("SELECT count(*) FROM removals")
        step.apply(db, step.reason, settings)
        removed = db.count("SELECT count(*) FROM removals") - before
        log.info("%s: %s removed", step.reason, f"{removed:,}")
    refilter_groups(db)


def _write(db: CurationDatabase, settings: CurateSettings, run_id: str, folder: RunFolder) -> None:
    removed = {step.reason: 0 for step in enabled_steps(settings)}
    for reason, count in db.connection.execute(_REMOVED_BY_STEP).fetchall():
        removed[reason] = removed.get(reason, 0) + count
    funnel = [
        Metric(run_id=run_id, stage="curate", round=0, name=step.reason, value=removed[step.reason])
        for step in STEPS
        if step.reason in removed
    ]
    tables, writer = CuratedTables(db, run_id), BulkWriter(folder)
    writer.write("tasks", tables.tasks())
    writer.write("judgements", tables.judgements())
    writer.write("rollouts", tables.rollouts())
    writer.write("evals", tables.evals())
    own = [to_arrow("metrics", funnel)] if funnel else []
    writer.write("metrics", itertools.chain(tables.metrics(), own))
    writer.write_manifest()


def _another_run(reason: str) -> InputError:
    return InputError(
        f"--out holds another run: {reason}. Nothing was changed. Choose a new folder."
    )


def _run_id(parents: Sequence[Parent], settings: CurateSettings) -> str:
    """By content, so that the same curation gives the same ids wherever its files lie."""
    chosen = settings.model_dump(mode="json", exclude_defaults=True)
    chosen["overlap"] = [[fingerprint(source), source.columns] for source in settings.overlap]
    return stable_hash("curate", [parent.identity() for parent in parents], chosen)[:16]


def _starting_policy(first: Parent) -> Path | None:
    """Training on the new run starts where training on its parents would."""
    return inherited_policy(first.source, first.description["model_revision"])


def _warn_of_differences(parents: Sequence[Parent]) -> None:
    for field, consequence in _TAKEN_FROM_THE_FIRST.items():
        if len({lookup(parent.description, field) for parent in parents}) > 1:
            log.warning("The runs have different %s.", consequence)


def _describe(run_id: str, parents: Sequence[Parent], settings: CurateSettings) -> Tree:
    first, policy = parents[0].description, _starting_policy(parents[0])
    chosen = settings.model_dump(mode="json", exclude_defaults=True)
    ids = [parent.description["run_id"] for parent in parents]
    is_alike = all(template_of(parent.description) == template_of(first) for parent in parents)
    return {
        "format_version": FORMAT_VERSION,
        "run_id": run_id,
        "command": "curate",
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        **{name: first.get(name) for name in ("model_revision", "tokenizer_hash")},
        "template_hash": first.get("template_hash") if is_alike else None,
        "adapter_hash": policy and weights_hash(policy),
        "fields_schema": first.get("fields_schema"),
        "scored_columns": sorted(
            {name for parent in parents for name in parent.description.get("scored_columns", ())}
        ),
        **inherited_chain([parent.source for parent in parents]),
        "parent_ids": sorted(ids),
        "code_hashes": first.get("code_hashes", []),
        "parents": [
            {"run_id": own, "path": str(parent.source.path)}
            for own, parent in zip(ids, parents, strict=True)
        ],
        "packages": {"python": platform.python_version(), "rollmill": __version__}
        | {name: metadata.version(name) for name in _PACKAGES},
        "recipe_name": first.get("recipe_name", ""),
        "recipe": without_secrets(first["recipe"])
        | {"curate": settings.model_dump(mode="json"), "ray": None, "mirror": None},
        "flags": {"small": False, "fields": {f"curate.{k}": v for k, v in chosen.items()}},
        "changes": [],
    }
