"""run.json: written when a run starts, and checked and brought up to date when it resumes."""

import logging
import platform
import uuid
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from rollmill.pipeline.recipe.fields import Recipe
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.recipe.secrets import without_secrets
from rollmill.pipeline.store.run_settings import Invocation, another_run, differences
from rollmill.schemas import FORMAT_VERSION

log = logging.getLogger(__name__)

_PACKAGES = ("rollmill", "transformers", "torch", "peft", "vllm", "pyarrow", "prefect")
_IDENTITIES = {
    "model_revision": "model",
    "tokenizer_hash": "tokenizer",
    "template_hash": "chat template",
    "adapter_hash": "starting policy",
    "parent_ids": "list of runs",
    "code_hashes": "environment or reward function",
    "tasks_hash": "task file",
}


def describe(
    invocation: Invocation, recipe: Recipe, identities: dict[str, Any], stored: Tree | None
) -> Tree:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    current = {
        "recipe_name": invocation.recipe,
        "recipe": recipe.model_dump(mode="json"),
        "flags": {"small": invocation.small, "fields": invocation.fields},
    }
    if stored is None:
        parents = [
            {"run_id": parent.description()["run_id"], "path": str(parent.path)}
            for parent in invocation.parents
        ]
        return {
            "format_version": FORMAT_VERSION,
            "run_id": uuid.uuid4().hex[:16],
            "command": invocation.command,
            "created_at": now,
            **identities,
            "parents": parents,
            "packages": _package_versions(),
            **current,
            "changes": [],
        }

    for key, value in identities.items():
        if stored.get(key, value) != value:
            raise another_run(f"it was made with another {_IDENTITIES[key]}")
    stored, changes = Tree(without_secrets(stored)), []
    for name, old, new in differences(stored["recipe"], current["recipe"]):
        log.info("%s changes from %s to %s", name, old, new)
        changes.append({"at": now, "field": name, "from": old, "to": new})
    return stored | current | {"changes": stored["changes"] + changes}


def _package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions
