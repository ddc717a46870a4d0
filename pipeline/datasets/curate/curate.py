"""Curation from start to end: read the parents, run the steps, write the new run."""

import itertools
import logging
from collections.abc import Sequence

from rollmill.pipeline.datasets.curate import conditions, description
from rollmill.pipeline.datasets.curate.copying import Copier
from rollmill.pipeline.datasets.curate.ledger import Ledger, open_ledger
from rollmill.pipeline.datasets.curate.parents import snapshot
from rollmill.pipeline.datasets.curate.steps import STEPS, chosen_steps
from rollmill.pipeline.datasets.curate.verdicts import judge_again
from rollmill.pipeline.durable import write_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.schema import CurateSettings
from rollmill.pipeline.store.bulk import BulkWriter, staged_run
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.policies import copy_policy
from rollmill.pipeline.store.sources import RunSource
from rollmill.schemas.records import Metric
from rollmill.schemas.tables import to_arrow

log = logging.getLogger(__name__)

_REMOVED_BY_STEP = """
SELECT drop_reason, count(*) FROM outcomes WHERE removed GROUP BY ALL
UNION ALL SELECT DISTINCT name, 0 FROM metrics WHERE stage = 'curate'
"""


def curate(sources: Sequence[RunSource], settings: CurateSettings, out: RunFolder) -> None:
    """`out` appears whole or not at all. If it holds this very curation, nothing is done."""
    if out.is_run() and (command := out.description().get("command")) != "curate":
        raise _occupied(f"it was made by `rollmill {command}`")
    with staged_run(out) as draft:
        parents = [snapshot(own, draft.scratch / str(n)) for n, own in enumerate(sources)]
        run_id = description.run_id_of(parents, settings)
        if out.is_run():
            if out.description()["run_id"] != run_id:
                raise _occupied("it was curated by other steps, or from other rows")
            log.info("%s holds this curation already.", out.path)
            return
        description.warn_of_differences(parents)
        described = description.describe(run_id, parents, settings)
        with open_ledger(parents, draft.scratch) as ledger:
            _decide(ledger, settings)
            _write(ledger, settings, run_id, draft.run)
        if policy := description.starting_policy(parents[0]):
            copy_policy(policy, draft.run.policy(0))
        write_json(draft.run.description_file, described)
        draft.publish()


def _decide(ledger: Ledger, settings: CurateSettings) -> None:
    for condition in settings.where:  # a typing error should not wait for the index
        conditions.check(ledger, condition)
    log.info("Reading %s rollouts", f"{ledger.rows:,}")
    ledger.index()
    for step in chosen_steps(settings):
        before = ledger.count("SELECT count(*) FROM removals")
        step.apply(ledger, step.reason, settings)
        removed = ledger.count("SELECT count(*) FROM removals") - before
        log.info("%s: %s removed", step.reason, f"{removed:,}")
    judge_again(ledger)


def _write(ledger: Ledger, settings: CurateSettings, run_id: str, folder: RunFolder) -> None:
    removed = {step.reason: 0 for step in chosen_steps(settings)}
    for reason, count in ledger.database.execute(_REMOVED_BY_STEP).fetchall():
        removed[reason] = removed.get(reason, 0) + count
    funnel = [
        Metric(run_id=run_id, stage="curate", round=0, name=step.reason, value=removed[step.reason])
        for step in STEPS
        if step.reason in removed
    ]
    copier, writer = Copier(ledger, run_id), BulkWriter(folder)
    writer.write("tasks", copier.tasks())
    writer.write("judgements", copier.judgements())
    writer.write("rollouts", copier.rollouts())
    writer.write("evals", copier.evals())
    own = [to_arrow("metrics", funnel)] if funnel else []
    writer.write("metrics", itertools.chain(copier.metrics(), own))
    writer.write_manifest()


def _occupied(reason: str) -> InputError:
    return InputError(
        f"--out holds another run: {reason}. Nothing was changed. Choose a new folder."
    )
