"""The driver's pool of workers: starts them, gives them work and replaces those that are lost."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Set
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rollmill.pipeline.errors import InputError, RollmillError, StoppedShortError
from rollmill.pipeline.recipe.schema import RaySettings
from rollmill.pipeline.rollouts.activity import ActivitySnapshot
from rollmill.pipeline.rollouts.group import Group
from rollmill.pipeline.rollouts.ray.messages import ModelState, SessionEndedError, WorkerSetup
from rollmill.pipeline.rollouts.ray.resources import WorkerResources, uses_shared_server
from rollmill.pipeline.rollouts.ray.session import DriverSession, PendingWork, RunState
from rollmill.pipeline.rollouts.ray.worker import RolloutWorker
from rollmill.pipeline.rollouts.scorer import first_cause

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 1
_START_BACKOFF_S = 30
_WAIT_FOR_A_BETTER_NODE_S = 5
_CLOSE_TIMEOUT_S = 6
# Ray would kill vLLM's watchdog outright, and so leave vLLM itself running.
_WORKER_ENVIRONMENT = {"RAY_kill_child_processes_on_worker_exit": "false"}


class WorkerRegistry:
    """The workers that are ready, the models that they should have, and the work that waits."""

    def __init__(self, models: ModelState, groups_to_fill: Callable[[int], int]) -> None:
        self.models, self._groups_to_fill = models, groups_to_fill
        self.logprobs_mode: str | None = None
        self.placed: set[DriverSession] = set()
        """Those that are ready, and those that are still loading."""
        self.ready: list[DriverSession] = []
        self._policy = models.roles["policy"]
        self._waiting: deque[PendingWork] = deque()
        self._failure: RollmillError | None = None
        self._numbers: dict[object, int] = {}
        self._changed, self._none_waits = asyncio.Event(), asyncio.Event()

    def capacity(self) -> int:
        """One group more than the workers take waits here, for whichever first has room."""
        if uses_shared_server(self._policy):
            return self._groups_to_fill(self._policy.requests_in_flight)
        return self._groups_to_fill(self._policy.concurrency) * max(1, len(self.ready)) + 1

    async def wait_for_room(self) -> None:
        await asyncio.sleep(0)  # so that a group that has just been started is submitted first
        while self._waiting:
            self._none_waits.clear()
            await self._none_waits.wait()

    def snapshots(self) -> list[ActivitySnapshot]:
        """Any thread may ask. A worker that Ray restarts keeps its number."""
        return [
            session.activity.of_worker(
                self._numbers.setdefault(session.actor, len(self._numbers) + 1),
                is_loading=session.models is not self.models,
            )
            for session in list(self.placed)
            if session.activity
        ]

    async def set_models(self, models: ModelState) -> None:
        self.models = models
        self.notify()
        while not self._failure:
            if self.ready and all(session.models is models for session in self.ready):
                return
            await self._changed.wait()
        raise self._failure

    async def wait_for_new_models(self, session: DriverSession) -> None:
        while session.models is self.models:
            await self._changed.wait()

    async def submit(self, pending: PendingWork, *, first: bool = False) -> Group:
        """`first` is for a group that has begun, and grows stale while it waits."""
        if self._failure:
            raise self._failure
        self._waiting.insert(0 if first else len(self._waiting), pending)
        self.dispatch()
        return await pending.result

    def dispatch(self) -> None:
        while self._waiting:
            if not (with_room := list(filter(self._has_room, self.ready))):
                return
            if not (pending := self._waiting.popleft()).result.done():
                min(with_room, key=lambda session: len(session.sampling)).assign(pending)
        self._none_waits.set()

    def join(self, session: DriverSession) -> None:
        self.ready.append(session)
        self._rebalance()

    def leave(self, session: DriverSession) -> None:
        self.placed.discard(session)
        if session in self.ready:
            self.ready.remove(session)
            self._rebalance()

    def fail(self, error: RollmillError) -> None:
        self._failure = self._failure or error
        while self._waiting:
            if not (pending := self._waiting.popleft()).result.done():
                pending.result.set_exception(self._failure)
        self._none_waits.set()
        self.notify()

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _has_room(self, session: DriverSession) -> bool:
        is_full = len(session.sampling) >= self._groups_to_fill(self._policy.concurrency)
        return not session.has_queue and (not is_full or uses_shared_server(self._policy))

    def _rebalance(self) -> None:
        for rank, session in enumerate(self.ready):
            session.send("share", rank, len(self.ready))
        self.dispatch()
        self.notify()


class RayWorkerPool:
    """Asks Ray for workers, and keeps a session with each. Ray places them, and restarts them."""

    def __init__(
        self,
        settings: RaySettings,
        registry: WorkerRegistry,
        state: RunState,
        setup: WorkerSetup,
        keys: Mapping[str, str],
        trainer_gpus: Set[str],
    ) -> None:
        self._settings, self._registry, self._state = settings, registry, state
        self._setup, self._keys, self._trainer_gpus = setup, keys, trainer_gpus
        self._actors: set[Any] = set()
        self._killed: set[str] = set()
        self._supervisors: list[asyncio.Task[None]] = []
        self._has_been_ready = False
        self._failed_start: tuple[float, RollmillError] | None = None
        self._last_loss = ""
        self._scaling = asyncio.create_task(self._scale())
        self._scaling.add_done_callback(self._stop_on_failure)

    async def close(self) -> None:
        """Sessions go on listening while the workers close, for what they have last paid for."""
        self._scaling.cancel()
        self._registry.fail(RollmillError("The run has ended."))
        closing = (session.actor.close.remote() for session in self._registry.ready)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(
                asyncio.gather(*closing, return_exceptions=True), _CLOSE_TIMEOUT_S
            )
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(self._scaling, *self._supervisors, return_exceptions=True)
        for actor in self._actors:
            ray.kill(actor)

    async def _scale(self) -> None:
        registry, resources, last_ready_at = self._registry, None, time.monotonic()
        while True:
            nodes = await asyncio.to_thread(_node_resources)
            resources = resources or WorkerResources.of(
                self._settings, registry.models.roles, nodes
            )
            if not self._supervisors and not resources.workers_fitting(nodes):
                log.warning("Waiting for a node with %s for a worker.", resources)
            while len(self._supervisors) < (
                self._settings.workers or resources.workers_fitting(nodes) or 1
            ):
                self._supervisors.append(asyncio.create_task(self._supervise(resources)))
                self._supervisors[-1].add_done_callback(self._stop_on_failure)
            if registry.ready:
                last_ready_at = time.monotonic()
            elif not registry.placed:
                self._check_wait(time.monotonic() - last_ready_at, resources)
            await asyncio.sleep(_POLL_INTERVAL_S)

    def _check_wait(self, waited_s: float, resources: WorkerResources) -> None:
        if self._failed_start and not self._has_been_ready:
            failed_at, error = self._failed_start
            if time.monotonic() - failed_at > _WAIT_FOR_A_BETTER_NODE_S:
                raise error
        elif waited_s > self._settings.wait_s:
            raise RollmillError(
                f"Stopped, since Ray has had no worker for {self._settings.wait_s:g} s "
                f"(ray.wait_s). One needs {resources} free on one node.{self._last_loss} What was "
                "stored is safe, and the same command resumes."
            )

    async def _supervise(self, resources: WorkerResources) -> None:
        actor = self._new_actor(resources)
        while True:
            try:
                location = await actor.location.options(max_task_retries=-1).remote()
            except RayError as error:  # it cannot even be imported, so Ray will not restart it
                self._actors.discard(actor)
                cause = str(error).strip().rpartition("\n")[2]
                await self._back_off(RollmillError(f"A worker did not start: {cause}"))
                actor = self._new_actor(resources)
                continue
            if location.worker_id in self._killed:  # it still answers for a moment
                await asyncio.sleep(_POLL_INTERVAL_S)
                continue
            is_here = location.node_id == ray.get_runtime_context().get_node_id()
            if is_here and (taken := self._trainer_gpus & set(location.gpus)):
                raise InputError(
                    f"Ray gave a worker GPU {min(taken)} of this machine, which the trainer uses. "
                    "Start Ray here with a CUDA_VISIBLE_DEVICES that leaves it out."
                )
            await self._run_session(
                DriverSession(actor, location, self._state, self._registry.dispatch)
            )

    async def _run_session(self, session: DriverSession) -> None:
        self._registry.placed.add(session)
        try:
            await self._serve(session)
        except Exception as error:
            fault = _worker_error(first_cause(error))
        was_ready = session in self._registry.ready
        self._registry.leave(session)
        cause = f"The worker on {session.location} " + (
            f"failed: {fault}" if fault else "was lost."
        )
        self._last_loss = f" {cause}"
        undone = session.end(cause)
        if was_ready and isinstance(fault, InputError):
            raise InputError(cause)
        if fault:
            self._killed.add(session.location.worker_id)
            ray.kill(session.actor, no_restart=False)
        if was_ready:
            log.warning("%s Its %d groups go to the others.", cause, undone)
        else:
            await self._back_off(type(fault)(cause) if fault else RollmillError(cause))

    async def _serve(self, session: DriverSession) -> None:
        registry = self._registry
        log.info("Starting a worker on %s", session.location)
        session.activity = await session.actor.start.remote(
            session.number, self._setup, registry.models, self._keys
        )
        await self._update_models(session)
        self._has_been_ready = True
        registry.join(session)
        log.info("The worker on %s is ready, which makes %d", session.location, len(registry.ready))
        async with asyncio.TaskGroup() as exchange:
            exchange.create_task(session.send_loop())
            exchange.create_task(session.receive_loop(self._is_worker_fault))
            while True:
                await registry.wait_for_new_models(session)
                await self._update_models(session)

    async def _update_models(self, session: DriverSession) -> None:
        registry = self._registry
        while session.models is not (models := registry.models):
            registry.logprobs_mode = await session.actor.load_models.remote(session.number, models)
            session.models = models
            registry.notify()

    def _is_worker_fault(self, error: RollmillError) -> bool:
        """Such as the death of its vLLM. A shared server would fail every worker alike."""
        runs_a_model = not all(map(uses_shared_server, self._registry.models.roles.values()))
        return runs_a_model and not isinstance(error, InputError | StoppedShortError)

    async def _back_off(self, error: RollmillError) -> None:
        log.warning("%s", error)
        self._failed_start = time.monotonic(), error
        await asyncio.sleep(_START_BACKOFF_S)

    def _new_actor(self, resources: WorkerResources) -> Any:
        options: dict[str, Any] = {"max_restarts": -1, "max_concurrency": 8}
        options |= {"num_cpus": resources.cpus, "num_gpus": resources.gpus}
        options |= {"runtime_env": {"env_vars": _WORKER_ENVIRONMENT}}
        actor = ray.remote(RolloutWorker).options(scheduling_strategy="SPREAD", **options).remote()
        self._actors.add(actor)
        return actor

    def _stop_on_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(error, RollmillError):
                error = RollmillError(f"Ray failed: {error}")
            self._registry.fail(error)


def _node_resources() -> list[dict[str, float]]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return [node["Resources"] for node in nodes if node["Alive"]]


def _worker_error(error: BaseException) -> RollmillError | None:
    """None if it is merely gone."""
    if isinstance(error, RayTaskError):
        error = error.cause
    if isinstance(error, RayError | SessionEndedError):
        return None
    if isinstance(error, RollmillError):
        return error
    return RollmillError(f"{type(error).__name__}: {error}")
