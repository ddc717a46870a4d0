"""The cancel stage: ends a run's batches, and stores the groups that they finished."""

import logging
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from rollmill.pipeline.engines.base import RequestError
from rollmill.pipeline.engines.batch.client import BatchClient
from rollmill.pipeline.engines.batch.ledger import BatchRecord, Ledger
from rollmill.pipeline.engines.http.errors import NotFoundError, TransientError
from rollmill.pipeline.engines.openai.engine import addresses_of
from rollmill.pipeline.errors import StoppedShortError
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.run.coverage import target_of
from rollmill.pipeline.run.generate import catch_up
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.run.round_sampler import RoundSampler
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lock import locked
from rollmill.pipeline.store.run_settings import Invocation
from rollmill.pipeline.store.status import Status, record_shortfall, recorded_status

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cancelled:
    batches: int = 0
    stored: int = 0
    unfinished: int = 0
    """Groups with replies that need a further request, or their own command, to be stored."""


def cancel_batches(folder: RunFolder) -> Cancelled:
    if not folder.batches.exists():
        return Cancelled()
    stored = folder.description()
    with locked(folder):
        _ask_to_cancel(folder, stored)
    parents = tuple(RunFolder.existing(parent["path"]) for parent in stored["parents"])
    invocation = Invocation(
        stored["command"], stored["recipe_name"], parents=parents, as_stored=True
    )
    was_finished = recorded_status(folder) == Status("finished")
    with open_run(invocation, folder) as context:
        record_shortfall(folder, None if was_finished else "Its batches were cancelled.")
        if (waves := context.waves) is None:
            return Cancelled()
        if batches := len(waves.running):
            log.info("Cancelling. The provider may take ten minutes to give what has finished.")
        context.loop.run(waves.cancel())
        answered = len(waves.bought)
        if answered and invocation.command == "generate":
            with suppress(StoppedShortError):
                catch_up(context, only_bought=True)
                only_bought = replace(target_of(context), most=0)
                sampler = RoundSampler(context, only_bought, lambda _: "Storing")
                sampler.open({0: 0}, context.start_engines)
                sampler.close_round(0)
        return Cancelled(batches, answered - len(waves.bought), len(waves.bought))


def _ask_to_cancel(folder: RunFolder, stored: Tree) -> None:
    """Before the run is opened, which takes time, and fails if its task file has gone."""

    async def ask(batch: BatchRecord) -> None:
        given = stored["recipe"][batch.role].items()
        settings = EngineSettings(**{k: v for k, v in given if k in EngineSettings.model_fields})
        client = BatchClient(addresses_of(settings)[0], settings)
        try:
            with suppress(RequestError, TransientError, NotFoundError):  # it is asked again later
                await client.cancel(batch)
                log.info("Asked the provider to cancel batch %s.", batch.batch_id)
        finally:
            await client.close()

    with closing(Ledger(folder.batches)) as ledger, closing(EventLoop()) as loop:
        for batch in ledger.batches.values():
            if batch.step == "running":
                loop.run(ask(batch))
