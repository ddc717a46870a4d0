"""The policies that a run has saved, and the one that it starts from. No torch is needed."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.pipeline.durable import publish, read_json, remove
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.policy import (
    ADAPTER_FILES,
    OPTIMIZER_FILE,
    RECORD_FILE,
    base_model_of,
    is_whole,
    weight_files,
)
from rollmill.pipeline.paths import expanded, split_best
from rollmill.pipeline.recipe.engine import PolicySettings
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.store.folder import RunFolder, refuse_half_restored
from rollmill.pipeline.store.sources import MirroredRun, RunSource

BEST_KEY = "best_policy"
"""Of run.json."""


@dataclass(frozen=True, kw_only=True)
class BestPolicy:
    """The trained policy with the highest held-out score."""

    version: int
    policy_id: str
    score: float
    tasks: int
    eval_set: str
    evaluated: int
    """How many trained policies have a score on these tasks."""
    start_score: float | None
    """That of the policy that the run began with."""

    @classmethod
    def named_in(cls, description: Tree) -> "BestPolicy | None":
        with suppress(KeyError, TypeError):
            return cls(**description[BEST_KEY])
        return None

    @property
    def caveat(self) -> str:
        if self.start_score is not None and self.score < self.start_score:
            return f"The run began at {self.start_score:.1%}, so no training has improved on that."
        if self.evaluated == 1:
            return ""
        return (
            f"The best of {self.evaluated} on the same tasks has had some luck, so that score is "
            "optimistic: measure it on other tasks."
        )


def saved_policies(folder: RunFolder) -> list[dict[str, Any]]:
    """The record of each policy that this run trained, oldest first."""
    records = [read_json(path) for path in folder.policies.glob(f"[0-9]*/{RECORD_FILE}")]
    return sorted(records, key=lambda record: record["version"])


def has_weights(policy: Path) -> bool:
    return any(policy.glob("*.safetensors"))


def best_policy(folder: RunFolder) -> BestPolicy | None:
    """None too if a repair has taken it away, or its round was trained again."""
    best = BestPolicy.named_in(folder.description())
    if best is None or not has_weights(path := folder.policy(best.version)):
        return None
    return best if read_json(path / RECORD_FILE)["policy_id"] == best.policy_id else None


def remove_old_weights(folder: RunFolder, keep: int) -> None:
    """The best policy's stay too. So do all records, as the run's history."""
    best = best_policy(folder)
    for record in saved_policies(folder)[:-keep]:
        if best and record["version"] == best.version:
            continue
        for path in folder.policy(record["version"]).iterdir():
            if path.suffix == ".safetensors" or path.name == OPTIMIZER_FILE:
                path.unlink()


def remove_old_optimizer(folder: RunFolder, version: int) -> None:
    """Only the newest is read again, and a whole model's is twice the size of its weights."""
    if is_whole(before := folder.policy(version - 1)):
        (before / OPTIMIZER_FILE).unlink(missing_ok=True)


def find_policy(path: str | Path) -> Path:
    """The policy in this folder; for a run folder its newest one, and for `RUN:best` its best."""
    name, wants_best = split_best(path)
    found = expanded(name).absolute()
    if (folder := RunFolder(found)).is_run():
        refuse_half_restored(folder.description(), path)
        saved = saved_policies(folder)
        if not saved:
            raise InputError(f"The run {name} has not trained a policy yet.")
        found = folder.policy(_best_version(folder, name) if wants_best else saved[-1]["version"])
    elif wants_best:
        raise InputError(f"{wants_best} goes after a run folder, and {name} is none.")
    if not found.is_dir():
        raise InputError(f"There is no policy folder {path}.")
    if (found / RECORD_FILE).exists() and not has_weights(found):
        raise InputError(f"The weights of {path} are gone: train.keep_policies removes older ones.")
    if is_whole(found) and base_model_of(found)[0]:
        return found
    for file in ADAPTER_FILES:
        if not (found / file).is_file():
            hint = " A whole model goes in --model." if is_whole(found) else ""
            raise InputError(f"{path} is not a LoRA policy: it has no {file}.{hint}")
    return found


def _best_version(folder: RunFolder, name: str) -> int:
    if best := best_policy(folder):
        return best.version
    if folder.description().get("command") != "run":
        cause = "only `rollmill run` evaluates its policies"
    else:
        cause = "repeat its command, which evaluates and chooses one"
    raise InputError(f"The run {name} has no best policy: {cause}. {name} alone is its newest.")


def starting_policy(
    settings: PolicySettings, folder: RunFolder, stored: Tree | None
) -> Path | None:
    named = settings.adapter
    if stored is not None and folder.policy(0).exists():
        unchanged = named == stored["recipe"]["policy"]["adapter"]
        if unchanged or named is None:  # the original may be gone, or a run that went on
            return folder.policy(0)
    return None if named is None else loadable_policy(settings, named)


def loadable_policy(settings: PolicySettings, path: str) -> Path:
    if not settings.traits.gives_tokens:
        raise InputError(
            f"The {settings.engine} engine cannot load a policy: use vllm or embedded."
        )
    return find_policy(path)


def inherited_policy(parent: RunSource, model_revision: str | None) -> Path | None:
    """Rows that were sampled from a policy are best learnt from by that policy."""
    same_model = parent.description()["model_revision"] == model_revision
    if not isinstance(parent, RunFolder):
        return parent.starting_policy if same_model and isinstance(parent, MirroredRun) else None
    if not (same_model and (policy := parent.policy(0)).exists()):
        return None
    if link := next(filter(Path.is_symlink, [policy, *policy.iterdir()]), None):
        raise InputError(
            f"{link} is a link, which could lead to any file of yours, so it is not copied. "
            f"If you trust it, give --policy {policy}."
        )
    return policy


def copy_policy(policy: Path, target: Path) -> None:
    """Into the run, since resuming needs only the folder."""
    draft = target.with_name(f".{target.name}.draft")
    remove(draft)
    draft.mkdir(parents=True)
    for path in weight_files(policy):
        if is_whole(policy) and path.suffix == ".safetensors":
            # Gigabytes that a run saved, and never rewrites, need not take their room twice.
            with suppress(OSError):
                (draft / path.name).hardlink_to(path.resolve())
                continue
        shutil.copyfile(path, draft / path.name)
    publish(draft, target)
