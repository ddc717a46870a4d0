"""An open run: its folder, recipe, writer, environment and engine, shared by its stages."""

import logging
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path

import polars as pl

from rollmill.pipeline.curriculum.ladder import reachable_levels
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.registry import environment_class
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import BaseModel, resolve_model
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.recipe.resolving import Invocation, resolve
from rollmill.pipeline.sampling.engine import Engine, create_engine
from rollmill.pipeline.stages.description import describe
from rollmill.pipeline.stages.event_loop import EventLoop
from rollmill.pipeline.store import policies
from rollmill.pipeline.store.durable import publish, write_json
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.frames import scan
from rollmill.pipeline.store.lock import claimed
from rollmill.pipeline.store.policies import Policy
from rollmill.pipeline.store.writer import RunWriter
from rollmill.schemas.records import Metric, Rollout, TaskRecord

log = logging.getLogger(__name__)


def folder_for(out: str | Path | None, invocation: Invocation) -> RunFolder:
    if not out:
        name = Path(invocation.recipe).stem or invocation.command
        out = Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
    return RunFolder(Path(out).expanduser().absolute())


@contextmanager
def open_workspace(invocation: Invocation, folder: RunFolder) -> Iterator["Workspace"]:
    with claimed(folder), ExitStack() as cleanup:
        workspace = Workspace(invocation, folder, cleanup)
        yield workspace
        workspace.save_description()


class Workspace:
    def __init__(self, invocation: Invocation, folder: RunFolder, cleanup: ExitStack) -> None:
        self.folder, self._cleanup = folder, cleanup
        self._stored = folder.description() if folder.is_run() else None
        self.invocation, self.recipe = resolve(invocation, self._stored)
        self._settings = self.recipe.policy
        if self._stored is not None and self._stored["tokenizer_hash"] is not None:
            pinned = {"revision": self._stored["model_revision"]}
            self._settings = self._settings.model_copy(update=pinned)
        if invocation.command != "train":
            reachable_levels(self.recipe.curriculum, self.env.levels)

        self.loop = EventLoop()
        cleanup.callback(self.loop.close)
        self._engine: Engine | None = None
        self._launched = False
        adapter = self._starting_adapter()
        self._description = describe(
            self.invocation, self.recipe, self._identities(adapter), self._stored
        )
        self.run_id: str = self._description["run_id"]
        log.info("%s %s", "Resuming" if self._stored else "Writing to", folder.path)
        if self._stored is None:
            self.save_description()
        if adapter is not None and not folder.policy(0).exists():
            _copy_adapter(adapter, folder.policy(0))
        self.writer = RunWriter(folder)
        cleanup.callback(self.writer.close)

    @cached_property
    def env(self) -> Environment:
        return environment_class(self.recipe.env.name)(self.recipe.env)

    @cached_property
    def base_model(self) -> BaseModel:
        return resolve_model(self._settings.model, self._settings.revision)

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.base_model, self._settings)

    def policy(self) -> Policy:
        """The newest."""
        if saved := policies.saved_policies(self.folder):
            version = saved[-1]["version"]
            return Policy(version, saved[-1]["policy_id"], self.folder.policy(version))
        adapter = self.folder.policy(0) if self._description["adapter_hash"] else None
        return Policy.of(0, self._description["model_revision"], adapter)

    def ready_engine(self) -> Engine:
        """With the newest policy. No server starts and no weights load until a stage asks."""
        engine, policy = self._engine, self.policy()
        assert engine is not None
        if not self._launched:
            trains = self.invocation.command == "run"
            rank = self.recipe.train.lora_rank if trains else None
            if policy.adapter is not None:
                rank = policies.adapter_config(policy.adapter)["r"]
            engine.launch(self.folder.logs, adapter_rank=rank, shares_gpu=trains)
            self._launched = True
        if engine.policy != policy:
            self.loop.run(engine.use_policy(policy))
            self.save_description()  # only now, so that a mistyped address is not stored
        return engine

    def save_description(self) -> None:
        if self._description != self._stored:
            write_json(self.folder.description_file, self._description)
            self._stored = self._description

    def store_group(self, task: TaskRecord, rows: Sequence[Rollout], held: list[str]) -> None:
        """The task is stored with the first group that has it."""
        short_hash = int(task.task_hash[:15], 16)
        is_new = short_hash not in self._stored_tasks
        self._stored_tasks.add(short_hash)
        self.writer.commit([task, *rows] if is_new else rows, release=held)

    def metrics(
        self,
        stage: str,
        round_number: int,
        values: Mapping[str, float | str | None],
        *,
        version: int | None = None,
        step: int | None = None,
    ) -> list[Metric]:
        return [
            Metric(
                run_id=self.run_id,
                stage=stage,
                round=round_number,
                version=version,
                step=step,
                name=name,
                value=None if isinstance(value, str) else value,
                text=value if isinstance(value, str) else None,
            )
            for name, value in values.items()
            if value is not None
        ]

    @cached_property
    def _stored_tasks(self) -> set[int]:
        hashes = scan("tasks", self.folder.parts("tasks")).select(pl.col("task_hash").str.head(15))
        return set(hashes.collect().to_series().str.to_integer(base=16))

    def _starting_adapter(self) -> Path | None:
        named = self.recipe.policy.adapter
        if self._stored is not None and self.folder.policy(0).exists():
            unchanged = named == self._stored["recipe"]["policy"]["adapter"]
            if unchanged or named is None:  # the original may be gone, or a run that went on
                return self.folder.policy(0)
        if named is not None:
            if self._settings.engine == "openai":
                raise InputError("The openai engine cannot load a policy: use vllm or embedded.")
            return policies.find_adapter(named)
        # Rows that were sampled from an adapter are best learnt from by that adapter.
        for parent in self.invocation.parents[:1]:
            same_model = parent.description()["model_revision"] == self.base_model.revision
            if same_model and parent.policy(0).exists():
                return parent.policy(0)
        return None

    def _identities(self, adapter: Path | None) -> Tree:
        """What a resumed run must share with its start, by content rather than by name."""
        source: Engine | ChatFormat
        if self.invocation.command == "train":
            revision, source = self.base_model.revision, self.chat_format
        else:
            source = engine = self._engine = create_engine(self._settings)
            self._cleanup.callback(lambda: self.loop.run(engine.close()))
            revision = engine.revision
        identities: Tree = {
            "model_revision": revision,
            "tokenizer_hash": source.tokenizer_hash,
            "template_hash": source.template_hash,
            "adapter_hash": adapter and policies.weights_hash(adapter),
        }
        if self.invocation.parents:
            runs = self.invocation.parents
            identities["parent_ids"] = sorted(run.description()["run_id"] for run in runs)
        return identities


def _copy_adapter(adapter: Path, target: Path) -> None:
    """Into the run, since resuming needs only the folder."""
    draft = target.with_name(f".{target.name}.draft")
    draft.mkdir(parents=True, exist_ok=True)
    for name in policies.ADAPTER_FILES:
        shutil.copyfile(adapter / name, draft / name)
    publish(draft, target)
