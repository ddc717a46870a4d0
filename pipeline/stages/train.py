"""The train stage: the next policy, from the newest one and a set of Parquet files."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.models.requirements import require_torch
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.stages.workspace import Workspace
from rollmill.pipeline.store.frames import scan
from rollmill.pipeline.store.journal import has_unsealed_rows
from rollmill.pipeline.store.policies import saved_policies

log = logging.getLogger(__name__)

_SUSPECT_GAP = 0.5


@dataclass(frozen=True)
class Trained:
    version: int
    path: Path
    algo: str
    seconds: float
    steps: list[dict[str, float]]

    @property
    def rollouts(self) -> int:
        return int(sum(step["rollouts"] for step in self.steps))


def train_on_parents(workspace: Workspace) -> Trained:
    parents, settings = workspace.invocation.parents, workspace.recipe.train
    for parent in parents:
        if has_unsealed_rows(parent.journal):
            log.warning("%s is running or was killed: only its sealed rows are read.", parent.path)
    files = [file for parent in parents for file in parent.parts("rollouts")]
    if trained := train(workspace, 0, files, settings, f"Training ({settings.algo})"):
        return trained
    if settings.algo == "grpo":
        lack = "no kept group. `rollmill query RUN drop_reasons` says why; try --algo sft"
    else:
        lack = "no right answer"
    raise InputError(f"Nothing to train on: the data has {lack}.")


def train(
    workspace: Workspace,
    round_number: int,
    files: Sequence[Path],
    settings: TrainSettings,
    title: str,
) -> Trained | None:
    """None if the files hold nothing that this algorithm learns from."""
    if trained_in(workspace, round_number) is None:
        _make_policy(workspace, round_number, files, settings, title)
    if trained := trained_in(workspace, round_number):
        _store_metrics(workspace, round_number, trained)
    return trained


def trained_in(workspace: Workspace, round_number: int) -> Trained | None:
    for record in saved_policies(workspace.folder):
        if record["round"] == round_number:
            path = workspace.folder.policy(record["version"])
            return Trained(
                record["version"], path, record["algo"], record["seconds"], record["steps"]
            )
    return None


def _make_policy(
    workspace: Workspace,
    round_number: int,
    files: Sequence[Path],
    settings: TrainSettings,
    title: str,
) -> None:
    require_torch("Training")
    from rollmill.pipeline.models.loading import release_memory
    from rollmill.pipeline.training.trainer import Trainer, TrainingJob

    start, started = workspace.policy(), time.monotonic()
    seed = stable_seed(workspace.recipe.seed, round_number)
    trainer = Trainer(
        TrainingJob(files, workspace.base_model, workspace.chat_format, start, settings, seed)
    )
    if steps := trainer.train(title):
        record: dict[str, Any] = {
            "round": round_number,
            "algo": settings.algo,
            "parent_policy_id": start.policy_id,
            "seconds": time.monotonic() - started,
            "steps": steps,
        }
        trainer.adapter.save(workspace.folder.policy(start.version + 1), start.version + 1, record)
        if (gap := steps[0].get("logprob_gap", 0)) > _SUSPECT_GAP:
            log.warning(
                "The stored log-probabilities differ from this model's by %.2f a token, so the "
                "rows come from quite another policy. --policy chooses the one to train.",
                gap,
            )
    del trainer
    release_memory()


def _store_metrics(workspace: Workspace, round_number: int, trained: Trained) -> None:
    """From the policy's own record, so that a kill right after saving it loses none."""
    stored = scan("metrics", workspace.folder.parts("metrics"))
    these = stored.filter((pl.col("stage") == "train") & (pl.col("version") == trained.version))
    if these.select(pl.len()).collect().item():
        return
    whole: dict[str, float | str] = {"algo": trained.algo, "seconds": trained.seconds}
    metrics = workspace.metrics("train", round_number, whole, version=trained.version)
    for step, values in enumerate(trained.steps):
        metrics += workspace.metrics(
            "train", round_number, values, version=trained.version, step=step
        )
    workspace.writer.commit(metrics)
    workspace.writer.seal()
