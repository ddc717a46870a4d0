"""The Ray actor that samples and scores. It keeps nothing that the run would miss."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import queue
import shutil
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import ray

from rollmill.pipeline.engines.base import Engine, Sample, SampleRequest
from rollmill.pipeline.engines.manager import EngineManager
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.registry import environment_class, settings_class
from rollmill.pipeline.envs.user_code import describe_failure
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.schema import BudgetSettings, Recipe
from rollmill.pipeline.recipe.validation import validate_recipe
from rollmill.pipeline.rollouts.activity import TICK_S, Activity, ActivitySnapshot
from rollmill.pipeline.rollouts.budget import Budget, BudgetSpentError
from rollmill.pipeline.rollouts.context import RolloutContext
from rollmill.pipeline.rollouts.ray.messages import (
    FileRefs,
    Message,
    ModelState,
    SessionEndedError,
    Work,
    WorkerLocation,
    WorkerSetup,
    get_files,
    identity_of,
    relocate_recipe,
)
from rollmill.pipeline.rollouts.ray.resources import assign_gpus, uses_shared_server
from rollmill.pipeline.rollouts.runner import run_group
from rollmill.pipeline.rollouts.scorer import first_cause
from rollmill.pipeline.store.notes import encode_note
from rollmill.pipeline.version import __version__
from rollmill.schemas.records import Record

_POLL_TIMEOUT_S = 0.5
_BATCH_WINDOW_S = 0.002


class _Outbox(logging.Handler):
    """Messages that wait for the driver. It stands in for the run's writer, and takes warnings."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._queue: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def send(self, *message: object) -> None:
        self._queue.put(message)

    def hold(self, key: str, note: object) -> None:
        self.send("hold", key, encode_note(note))  # so that the driver need not read it

    def commit(self, records: Iterable[Record]) -> None:
        if listed := list(records):
            self.send("commit", listed)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("warn", record.getMessage())

    def collect(self, wait_s: float) -> list[Message]:
        """All that has gathered, as soon as there is anything."""
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self._queue.get(timeout=wait_s))
            time.sleep(_BATCH_WINDOW_S)
            while True:
                messages.append(self._queue.get_nowait())
        return messages


class _RemoteBudget(Budget):
    """Under a budget, each request waits until the driver has counted this worker's charges."""

    def __init__(self, budget: BudgetSettings, outbox: _Outbox) -> None:
        super().__init__(budget)
        self._outbox = outbox
        self._permits: deque[asyncio.Future[None]] = deque()
        self.refusal: str | None = None

    async def sample(self, engine: Engine, request: SampleRequest) -> list[Sample]:
        if self._is_limited:
            self._permits.append(answer := asyncio.get_running_loop().create_future())
            self._outbox.send("ask_permit")
            await answer
        return await super().sample(engine, request)

    def grant(self) -> None:
        if not (answer := self._permits.popleft()).cancelled():
            answer.set_result(None)

    def charge(self, tokens: int, dollars: float) -> None:
        self._outbox.send("charge", tokens, dollars)

    def check(self) -> None:
        if self.refusal:
            raise BudgetSpentError(self.refusal)


class _WorkerSession:
    """The worker's side of one session: the driver's messages, and the work in progress."""

    def __init__(
        self,
        number: int,
        run_id: str,
        recipe: Recipe,
        env: Environment,
        engines: Mapping[str, Engine],
        activity: Activity,
    ) -> None:
        self.number, self.outbox = number, _Outbox()
        self._budget = _RemoteBudget(recipe.budget, self.outbox)
        self._context = RolloutContext(
            run_id, recipe, env, engines, self._budget, self.outbox, {}, activity=activity
        )
        self._reported: ActivitySnapshot | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def news(self) -> list[Message]:
        """The messages for the driver, and the activity if that has changed."""
        for _ in range(round(_POLL_TIMEOUT_S / TICK_S)):
            messages = self.outbox.collect(TICK_S)
            if (snapshot := self._context.activity.snapshot()) != self._reported:
                self._reported = snapshot
                messages.append(("activity", snapshot))
            if messages:
                break
        return messages

    async def handle(self, messages: list[Message]) -> None:
        for message in messages:
            match message:
                case ("do", number, work):
                    self._tasks[number] = asyncio.create_task(self._do(number, work))
                case ("cancel", number) if number in self._tasks:
                    self._tasks.pop(number).cancel()
                case ("permit",):
                    self._budget.grant()
                case ("refuse", cause):
                    self._budget.refusal = cause
                case ("share", rank, workers):
                    for engine in self._context.engines.values():
                        if uses_shared_server(engine.settings):
                            engine.share_limits(rank, workers)

    async def clear(self) -> None:
        tasks, self._tasks = self._tasks.values(), {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _do(self, number: int, work: Work) -> None:
        send, judge_replies = self.outbox.send, self._context.judge_replies
        judge_replies.update(work.judge_replies)
        admission = asyncio.create_task(self._report_admission(number))
        try:
            group = await run_group(self._context, work.request, partial(send, "sampled", number))
        except Exception as error:
            cause = first_cause(error)
            if not isinstance(cause, RollmillError):  # the driver may not have its class
                cause = RollmillError(describe_failure(cause))
            send("failed", number, cause)
        else:
            send("done", number, group)
        finally:
            admission.cancel()
            judge_replies.pop(work.request.group_id, None)
        self._tasks.pop(number, None)

    async def _report_admission(self, number: int) -> None:
        await self._context.engines["policy"].wait_for_room()
        self.outbox.send("admitted", number)


class _WorkerEngines:
    """A worker's engines, and its copies of the newest policies."""

    def __init__(
        self,
        models: ModelState,
        gpus: list[str],
        loop: EventLoop,
        cleanup: ExitStack,
        *,
        folder: Path,
        copies_kept: int,
    ) -> None:
        self._folder, self._copies_kept = folder, copies_kept
        self._copies: list[Path] = []
        roles = assign_gpus(models.roles, gpus)
        logs = folder
        if any(s.starts_vllm for s in roles.values()):
            logs = Path(tempfile.mkdtemp(prefix="rollmill-logs-"))  # they outlive the worker
        self._engines = EngineManager(roles, loop, cleanup, logs=logs)
        self.by_role = self._engines.by_role
        for role, engine in self.by_role.items():
            if identity_of(engine) != models.identities[role]:
                raise InputError(
                    f"{engine.settings.model} has other weights, another tokenizer or another "
                    "template here than on the driver's machine."
                )

    def load(self, models: ModelState) -> None:
        for role, plan in models.plans.items():
            policy = models.policies[role]
            if weights := models.weights.get(role):
                policy = self._copy(policy, weights)
            self._engines.ready_as(plan, policy)
        while len(self._copies) > self._copies_kept:
            shutil.rmtree(self._copies.pop(0))

    def _copy(self, policy: Policy, weights: FileRefs) -> Policy:
        folder = self._folder / policy.policy_id
        if folder in self._copies:
            self._copies.remove(folder)
        else:
            get_files(weights, folder)
        self._copies.append(folder)
        return dataclasses.replace(policy, folder=folder)


class RolloutWorker:
    """Each call runs in a thread. One coroutine here would make Ray run them all in turn."""

    def __init__(self) -> None:
        self._loop, self._cleanup, self._activity = EventLoop(), ExitStack(), Activity()
        self._session: _WorkerSession | None = None

    def location(self) -> WorkerLocation:
        context = ray.get_runtime_context()
        gpus = context.get_accelerator_ids().get("GPU", [])
        return WorkerLocation(
            context.get_node_id(), os.uname().nodename, [*map(str, gpus)], context.get_worker_id()
        )

    def start(
        self, session: int, setup: WorkerSetup, models: ModelState, keys: Mapping[str, str]
    ) -> ActivitySnapshot:
        """After a break in the connection it drops its work, and keeps its engines."""
        if self._session is None:
            for name, key in keys.items():
                os.environ.setdefault(name, key)
            self._set_up(setup, models)
        else:
            self._loop.run(self._session.clear())
        engines = self._engines.by_role
        self._activity.place(engines)
        self._session = _WorkerSession(
            session, setup.run_id, self._recipe, self._env, engines, self._activity
        )
        logging.getLogger("rollmill").handlers = [self._session.outbox]
        return self._activity.snapshot()

    def load_models(self, session: int, models: ModelState) -> str | None:
        """Gives the policy's `logprobs_mode`."""
        self._session_of(session)
        self._engines.load(models)
        return self._engines.by_role["policy"].logprobs_mode

    def receive(self, session: int, messages: list[Message]) -> None:
        self._loop.run(self._session_of(session).handle(messages))

    def poll(self, session: int) -> list[Message]:
        return self._session_of(session).news()

    def close(self) -> None:
        if self._session is not None:
            self._loop.run(self._session.clear())
        self._cleanup.close()

    def _set_up(self, setup: WorkerSetup, models: ModelState) -> None:
        if setup.version != __version__:
            raise InputError(f"It has rollmill {__version__}, and the driver {setup.version}.")
        folder = Path(tempfile.mkdtemp(prefix="rollmill-worker-"))
        # Its input closes however this process ends.
        remove = ["sh", "-c", 'read -r _; rm -rf -- "$0"', str(folder)]
        self._remover = subprocess.Popen(remove, stdin=subprocess.PIPE, start_new_session=True)
        get_files(setup.user_files, folder / "code")
        tree = relocate_recipe(setup.recipe, folder / "code")
        self._recipe = recipe = validate_recipe(tree, "of the run", settings_class)
        self._env = environment_class(recipe.env.name)(recipe.env)
        self._cleanup.callback(self._env.close)
        self._cleanup.callback(self._env.recipe_tools.close)
        _ = self._env.shaping  # loads the user's functions, so that a node that cannot says so now
        self._env.recipe_tools.check()
        self._engines = _WorkerEngines(
            models,
            self.location().gpus,
            self._loop,
            self._cleanup,
            folder=folder / "policies",
            copies_kept=recipe.max_staleness + 2 + bool(recipe.teacher),
        )

    def _session_of(self, session: int) -> _WorkerSession:
        if self._session is None or self._session.number != session:
            raise SessionEndedError
        return self._session
