"""Asks Ray for workers, and keeps a session with each. Ray places them, and restarts them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping, Set
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rollmill.pipeline.errors import InputError, RollmillError, StoppedShortError
from rollmill.pipeline.recipe.cluster import RaySettings
from rollmill.pipeline.rollouts.ray.connection import node_resources
from rollmill.pipeline.rollouts.ray.demand import Demand, is_shared
from rollmill.pipeline.rollouts.ray.ledger import Ledger
from rollmill.pipeline.rollouts.ray.messages import Setup
from rollmill.pipeline.rollouts.ray.roster import Roster
from rollmill.pipeline.rollouts.ray.session import Session
from rollmill.pipeline.rollouts.ray.worker import SessionEndedError, Worker
from rollmill.pipeline.rollouts.scorer import first_cause

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 1
_REST_AFTER_A_FAILED_START_S = 30
_WAIT_FOR_A_BETTER_NODE_S = 5
_CLOSING_S = 6
# Ray would kill vLLM's watchdog outright, and so leave vLLM itself running.
_WORKER_ENVIRONMENT = {"RAY_kill_child_processes_on_worker_exit": "false"}


class Crew:
    def __init__(
        self,
        settings: RaySettings,
        roster: Roster,
        ledger: Ledger,
        setup: Setup,
        keys: Mapping[str, str],
        trainer_cards: Set[str],
    ) -> None:
        self._settings, self._roster, self._ledger = settings, roster, ledger
        self._setup, self._keys, self._trainer_cards = setup, keys, trainer_cards
        self._actors: set[Any] = set()
        self._posts: list[asyncio.Task[None]] = []
        self._has_worked = False
        self._failed_start: tuple[float, RollmillError] | None = None
        self._last_loss = ""
        self._watching = asyncio.create_task(self._watch())
        self._watching.add_done_callback(self._stop_on_failure)

    async def close(self) -> None:
        """Sessions go on listening while the workers close, for what they have last paid for."""
        self._watching.cancel()
        self._roster.fail(RollmillError("The run has ended."))
        closing = (session.actor.close.remote() for session in self._roster.ready)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*closing, return_exceptions=True), _CLOSING_S)
        for post in self._posts:
            post.cancel()
        await asyncio.gather(self._watching, *self._posts, return_exceptions=True)
        for actor in self._actors:
            ray.kill(actor)

    async def _watch(self) -> None:
        roster, demand, staffed_at = self._roster, None, time.monotonic()
        while True:
            nodes = await asyncio.to_thread(node_resources)
            demand = demand or Demand.of(self._settings, roster.models.roles, nodes)
            if not self._posts and not demand.fitting(nodes):
                log.warning("Waiting for a node with %s for a worker.", demand)
            while len(self._posts) < (self._settings.workers or demand.fitting(nodes) or 1):
                self._posts.append(asyncio.create_task(self._keep_post(demand)))
                self._posts[-1].add_done_callback(self._stop_on_failure)
            if roster.ready:
                staffed_at = time.monotonic()
            elif not roster.placed:
                self._refuse_to_wait(time.monotonic() - staffed_at, demand)
            await asyncio.sleep(_LOOK_EVERY_S)

    def _refuse_to_wait(self, waited_s: float, demand: Demand) -> None:
        if self._failed_start and not self._has_worked:
            failed_at, error = self._failed_start
            if time.monotonic() - failed_at > _WAIT_FOR_A_BETTER_NODE_S:
                raise error
        elif waited_s > self._settings.wait_s:
            raise RollmillError(
                f"Stopped, since Ray has had no worker for {self._settings.wait_s:g} s "
                f"(ray.wait_s). One needs {demand} free on one node.{self._last_loss} What was "
                "stored is safe, and the same command resumes."
            )

    async def _keep_post(self, demand: Demand) -> None:
        actor = self._new_actor(demand)
        while True:
            try:
                place = await actor.place.options(max_task_retries=-1).remote()
            except RayError as error:  # it cannot even be imported, so Ray will not restart it
                self._actors.discard(actor)
                cause = str(error).strip().rpartition("\n")[2]
                await self._rest(RollmillError(f"A worker did not start: {cause}"))
                actor = self._new_actor(demand)
                continue
            is_here = place.node_id == ray.get_runtime_context().get_node_id()
            if is_here and (taken := self._trainer_cards & set(place.cards)):
                raise InputError(
                    f"Ray gave a worker GPU {min(taken)} of this machine, which the trainer uses. "
                    "Start Ray here with a CUDA_VISIBLE_DEVICES that leaves it out."
                )
            await self._hold(Session(actor, place, self._ledger, self._roster.hand_out))

    async def _hold(self, session: Session) -> None:
        self._roster.placed.add(session)
        try:
            await self._serve(session)
        except Exception as error:
            fault = _workers_fault(first_cause(error))
        worked = session in self._roster.ready
        self._roster.leave(session)
        cause = f"The worker on {session.place} " + (f"failed: {fault}" if fault else "was lost.")
        self._last_loss = f" {cause}"
        undone = session.end(cause)
        if worked and isinstance(fault, InputError):
            raise InputError(cause)
        if fault:
            ray.kill(session.actor, no_restart=False)
        if worked:
            log.warning("%s Its %d groups go to the others.", cause, undone)
        else:
            await self._rest(type(fault)(cause) if fault else RollmillError(cause))

    async def _serve(self, session: Session) -> None:
        roster = self._roster
        log.info("Starting a worker on %s", session.place)
        await session.actor.start.remote(session.number, self._setup, roster.models, self._keys)
        await self._catch_up(session)
        self._has_worked = True
        roster.join(session)
        log.info("The worker on %s is ready, which makes %d", session.place, len(roster.ready))
        async with asyncio.TaskGroup() as exchange:
            exchange.create_task(session.talk())
            exchange.create_task(session.listen(self._is_own_fault))
            while True:
                await roster.outdates(session)
                await self._catch_up(session)

    async def _catch_up(self, session: Session) -> None:
        roster = self._roster
        while session.models is not (models := roster.models):
            roster.logprobs_mode = await session.actor.ready.remote(session.number, models)
            session.models = models
            roster.notify()

    def _is_own_fault(self, error: RollmillError) -> bool:
        """Such as the death of its vLLM. A shared server would fail every worker alike."""
        runs_a_model = not all(map(is_shared, self._roster.models.roles.values()))
        return runs_a_model and not isinstance(error, InputError | StoppedShortError)

    async def _rest(self, error: RollmillError) -> None:
        log.warning("%s", error)
        self._failed_start = time.monotonic(), error
        await asyncio.sleep(_REST_AFTER_A_FAILED_START_S)

    def _new_actor(self, demand: Demand) -> Any:
        options: dict[str, Any] = {"max_restarts": -1, "max_concurrency": 8}
        options |= {"num_cpus": demand.cpus, "num_gpus": demand.gpus}
        options |= {"runtime_env": {"env_vars": _WORKER_ENVIRONMENT}}
        actor = ray.remote(Worker).options(scheduling_strategy="SPREAD", **options).remote()
        self._actors.add(actor)
        return actor

    def _stop_on_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(error, RollmillError):
                error = RollmillError(f"Ray failed: {error}")
            self._roster.fail(error)


def _workers_fault(error: BaseException) -> RollmillError | None:
    """None if it is merely gone."""
    if isinstance(error, RayTaskError):
        error = error.cause
    if isinstance(error, RayError | SessionEndedError):
        return None
    if isinstance(error, RollmillError):
        return error
    return RollmillError(f"{type(error).__name__}: {error}")
