"""A run that uses a provider's batch API: which models do, and what a stop leaves running."""

import logging
import math
import shlex
from collections import deque
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING

from rollmill.pipeline.engines.base import Engine, RequestError
from rollmill.pipeline.engines.batch.ledger import Ledger
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.recipe.schema import OFF, Recipe
from rollmill.pipeline.rollouts.group import failed_tries, group_id
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect
from rollmill.pipeline.store.writer import RunWriter
from rollmill.schemas.records import Metric

if TYPE_CHECKING:
    from rollmill.pipeline.engines.batch.waves import Waves

log = logging.getLogger(__name__)

_MOST_GROWTH = 10  # a few groups that were kept say little about the share
_STORED = """
SELECT DISTINCT group_id FROM (
    SELECT group_id FROM rollouts WHERE group_size >= $2 UNION ALL SELECT group_id FROM evals
) WHERE group_id IN (SELECT unnest($1::VARCHAR[]))
"""


def batched_roles(recipe: Recipe, roles: Mapping[str, EngineSettings]) -> set[str]:
    """Those whose new requests go into batches."""
    if recipe.batch is False:
        return set()
    chosen = {role for role, own in roles.items() if own.batch}
    if recipe.batch:
        left = {role for role in roles.keys() & {"policy", "judge"} if roles[role].batch is None}
        able = {role for role in left if roles[role].traits.is_api}
        if not chosen | able:
            used = " and ".join(f"the {role} uses {roles[role].engine}" for role in sorted(left))
            raise InputError(
                "--batch needs a policy or a judge on the engine openai, and "
                f"{used or 'this command asks none that may use it'}. Give --engine openai, "
                "leave out --batch, or give --set batch=false."
            )
        chosen |= able
    return chosen


def waves_for(
    recipe: Recipe, roles: Mapping[str, EngineSettings], ledger: Ledger, *, samples: bool
) -> "tuple[Waves | None, dict[str, Engine]]":
    """With the engines of the roles that use batches, or that an earlier start left some of."""
    sending = batched_roles(recipe, roles)
    if not (needed := sending | ledger.roles()):
        return None, {}
    for role in sorted(needed):
        why = f"{role}.batch is set" if role in sending else f"the {role} has batches to collect"
        if role not in roles or not roles[role].traits.is_api:
            raise InputError(f"Only the engine openai has batches, and {why}.")
        if len(roles[role].base_url) > 1:
            raise InputError(f"Batches go to one address, and the {role} has several. Give one.")
    if samples and recipe.ray is not None and recipe.ray.address != OFF:
        raise InputError("Batches do not work on Ray: the provider does the work. Give --ray off.")
    from rollmill.pipeline.engines.batch.engine import BatchEngine
    from rollmill.pipeline.engines.batch.waves import Waves

    if recipe.batch and (plain := sorted(roles.keys() - sending)):
        log.info("Without batches: the %s.", " and the ".join(plain))
    waves = Waves(ledger)
    return waves, {
        role: BatchEngine(roles[role], role, waves, sends=role in sending) for role in needed
    }


def journal_flusher(
    recipe: Recipe, folder: RunFolder, writer: RunWriter, run_id: str
) -> Callable[[], None]:
    """What is called before a batch is made."""

    def flush() -> None:
        if recipe.mirror and not folder.manifest_file.exists():  # a mirror takes no empty run
            writer.commit([Metric(run_id=run_id, stage="batches", round=0, name="begun", value=1)])
            writer.seal()
        writer.flush()

    return flush


def recover_batches(waves: "Waves", stored: Tree, loop: EventLoop) -> None:
    """For a folder that may have been restored from its mirror, which has no ledger."""
    from rollmill.pipeline.engines.http.errors import TransientError

    since = datetime.fromisoformat(stored["created_at"]).timestamp()
    for role in waves.senders:
        try:
            loop.run(waves.recover(role, since))
        except (TransientError, RequestError) as error:
            raise RollmillError(f"Cannot look for this run's batches: {error}") from None


def forget_stored_groups(waves: "Waves", folder: RunFolder, least_size: int = 0) -> None:
    """A kill may have come between storing a group and dropping its results.

    A group below `least_size` may be waiting for the samples that it is to grow by.
    """
    if waves.bought:
        with connect(folder) as database:
            for (name,) in database.execute(_STORED, [list(waves.bought), least_size]).fetchall():
                waves.forget(name)


def bought_groups(waves: "Waves | None", run_id: str) -> deque[tuple[int, int]]:
    """Those of `generate` and `run` that an earlier start sent: task index and failed tries."""
    sent = ((name, index) for name, (index, _) in waves.bought.items()) if waves else ()
    tries = ((name, index, failed_tries(name)) for name, index in sent)
    return deque(
        sorted((index, n) for name, index, n in tries if name == group_id(run_id, index, n))
    )


def wave_size(keep: int, kept: int, groups: int) -> int:
    """The groups to buy next. The first wave is no larger than if all were kept."""
    share, missing = (kept + 1) / (groups + 1), keep - kept
    # One standard deviation more, since a wave that falls short costs another wait.
    likely = math.ceil((missing + math.sqrt(missing * (1 - share))) / share)
    return min(likely, max(missing, _MOST_GROWTH * groups))


def close_waves(waves: "Waves", folder: RunFolder, loop: EventLoop) -> None:
    try:
        loop.run(waves.close())
    finally:
        run = shlex.quote(str(folder.path))
        if running := waves.running:
            log.warning(
                "Still running at the provider, and billed: %s requests in %d %s.\n"
                "  To collect them, repeat the command with --out %s\n"
                "  To cancel them and keep what has finished: rollmill cancel %s",
                *(f"{sum(batch.requests for batch in running):,}", len(running)),
                *("batch" if len(running) == 1 else "batches", run, run),
            )
        elif waves.ledger.batches:
            log.warning(
                "Files are left at the provider. This deletes them: rollmill cancel %s", run
            )
