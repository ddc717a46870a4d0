"""Finds the policy that a run starts from, and keeps a copy in the run."""

import shutil
from contextlib import suppress
from pathlib import Path

from rollmill.pipeline.durable import publish, remove
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.policy import is_whole, weight_files
from rollmill.pipeline.recipe.engine import PolicySettings
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.store import policies
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.sources import MirroredRun, RunSource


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
    if not settings.traits.loads_policies:
        raise InputError(
            f"The {settings.engine} engine cannot load a policy: use vllm or embedded."
        )
    return policies.find_policy(path)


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
