"""Finds the policy that a run starts from, and keeps a copy in the run."""

import shutil
from pathlib import Path

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.engine import PolicySettings
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.store import policies
from rollmill.pipeline.store.durable import publish
from rollmill.pipeline.store.folder import RunFolder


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
    if settings.engine == "openai":
        raise InputError("The openai engine cannot load a policy: use vllm or embedded.")
    return policies.find_policy(path)


def inherited_policy(parent: RunFolder, model_revision: str | None) -> Path | None:
    """Rows that were sampled from a policy are best learnt from by that policy."""
    same_model = parent.description()["model_revision"] == model_revision
    return parent.policy(0) if same_model and parent.policy(0).exists() else None


def copy_policy(policy: Path, target: Path) -> None:
    """Into the run, since resuming needs only the folder."""
    draft = target.with_name(f".{target.name}.draft")
    draft.mkdir(parents=True, exist_ok=True)
    for path in policies.weight_files(policy):
        shutil.copyfile(path, draft / path.name)
    publish(draft, target)
