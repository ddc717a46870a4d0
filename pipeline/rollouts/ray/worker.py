"""The Ray actor that samples and scores. It keeps nothing that the run would miss."""

import logging
import os
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import ray

from rollmill import __version__
from rollmill.pipeline.envs.registry import environment_class
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.recipe.validation import validate_recipe
from rollmill.pipeline.rollouts.judge_client import AUXILIARY_ROLES, AuxiliaryModels
from rollmill.pipeline.rollouts.ray.desk import Desk
from rollmill.pipeline.rollouts.ray.messages import Message, Models, Setup
from rollmill.pipeline.rollouts.ray.outpost import Outbox, Outpost, RemoteTill
from rollmill.pipeline.rollouts.ray.parcels import unpack
from rollmill.pipeline.rollouts.ray.user_files import relocated
from rollmill.pipeline.rollouts.ray.worker_engines import WorkerEngines
from rollmill.pipeline.rollouts.scorer import Scorer

_LONGEST_SILENCE_S = 0.5


class Place(NamedTuple):
    node_id: str
    host: str
    cards: list[str]

    def __str__(self) -> str:
        return f"{self.host} (node {self.node_id[:8]})"


class SessionEndedError(Exception):
    """The call was meant for this actor as it was before a restart."""


class Worker:
    """Each call runs in a thread. One coroutine here would make Ray run them all in turn."""

    def __init__(self) -> None:
        self._loop, self._cleanup = EventLoop(), ExitStack()
        self._desk: Desk | None = None

    def place(self) -> Place:
        context = ray.get_runtime_context()
        cards = context.get_accelerator_ids().get("GPU", [])
        return Place(context.get_node_id(), os.uname().nodename, list(map(str, cards)))

    def start(self, session: int, setup: Setup, models: Models, keys: Mapping[str, str]) -> None:
        """After a break in the connection it drops its work, and keeps its engines."""
        if self._desk is None:
            for name, key in keys.items():
                os.environ.setdefault(name, key)
            self._set_up(setup, models)
        else:
            self._loop.run(self._desk.clear())
        outbox, recipe, engines = Outbox(), self._recipe, self._engines.by_role
        logging.getLogger("rollmill").handlers = [outbox]
        till = RemoteTill(recipe.budget, outbox)
        of_helpers = {role: engines[role] for role in AUXILIARY_ROLES if role in engines}
        helpers = AuxiliaryModels(of_helpers, outbox, till, setup.run_id, recipe.seed, {})
        context = Outpost(setup.run_id, recipe, self._env, self._scorer, helpers, till, outbox)
        self._desk = Desk(session, context, engines)

    def ready(self, session: int, models: Models) -> str | None:
        """Gives the policy's `logprobs_mode`."""
        self._desk_of(session)
        self._engines.ready(models)
        return self._engines.by_role["policy"].logprobs_mode

    def tell(self, session: int, messages: list[Message]) -> None:
        self._loop.run(self._desk_of(session).obey(messages))

    def listen(self, session: int) -> list[Message]:
        return self._desk_of(session).context.writer.collect(_LONGEST_SILENCE_S)

    def close(self) -> None:
        if self._desk is not None:
            self._loop.run(self._desk.clear())
        self._cleanup.close()

    def _set_up(self, setup: Setup, models: Models) -> None:
        if setup.version != __version__:
            raise InputError(f"It has rollmill {__version__}, and the driver {setup.version}.")
        folder = Path(tempfile.mkdtemp(prefix="rollmill-worker-"))
        # Its input closes however this process ends.
        remove = ["sh", "-c", 'read -r _; rm -rf -- "$0"', str(folder)]
        self._remover = subprocess.Popen(remove, stdin=subprocess.PIPE, start_new_session=True)
        unpack(setup.user_files, folder / "code")
        tree = relocated(setup.recipe, folder / "code")
        self._recipe = recipe = validate_recipe(tree, "of the run", with_environment=True)
        self._env = environment_class(recipe.env.name)(recipe.env)
        self._cleanup.callback(self._env.close)
        self._scorer = Scorer(self._env)
        self._engines = WorkerEngines(
            models,
            self.place().cards,
            self._loop,
            self._cleanup,
            folder=folder / "policies",
            copies_kept=recipe.max_staleness + 2,
        )

    def _desk_of(self, session: int) -> Desk:
        if self._desk is None or self._desk.session != session:
            raise SessionEndedError
        return self._desk
