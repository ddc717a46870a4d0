"""What a curated run says of itself, and takes over from its first parent."""

import logging
import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from rollmill.pipeline.datasets.curate.parents import Parent
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.inputs.rows import fingerprint
from rollmill.pipeline.models.policy import weights_hash
from rollmill.pipeline.recipe.files import Tree, lookup
from rollmill.pipeline.recipe.schema import CurateSettings
from rollmill.pipeline.recipe.secrets import without_secrets
from rollmill.pipeline.store.policies import inherited_policy
from rollmill.pipeline.version import __version__
from rollmill.schemas import FORMAT_VERSION

log = logging.getLogger(__name__)

_PACKAGES = ("duckdb", "polars", "pyarrow", "rensa")
_TAKEN_FROM_THE_FIRST = {
    "recipe.policy.model": "models. Without --model, training takes that of the first",
    "adapter_hash": "starting policies. Without --policy, training takes that of the first",
    "recipe.env.name": "environments. The new run's recipe names that of the first",
}


def run_id_of(parents: Sequence[Parent], settings: CurateSettings) -> str:
    """By content, so that the same curation gives the same ids wherever its files lie."""
    chosen = settings.model_dump(mode="json", exclude_defaults=True)
    chosen["overlap"] = [[fingerprint(source), source.columns] for source in settings.overlap]
    return stable_hash("curate", [parent.identity() for parent in parents], chosen)[:16]


def starting_policy(first: Parent) -> Path | None:
    """Training on the new run starts where training on its parents would."""
    return inherited_policy(first.source, first.description["model_revision"])


def warn_of_differences(parents: Sequence[Parent]) -> None:
    for field, consequence in _TAKEN_FROM_THE_FIRST.items():
        if len({lookup(parent.description, field) for parent in parents}) > 1:
            log.warning("The runs have different %s.", consequence)


def describe(run_id: str, parents: Sequence[Parent], settings: CurateSettings) -> Tree:
    first, policy = parents[0].description, starting_policy(parents[0])
    chosen = settings.model_dump(mode="json", exclude_defaults=True)
    ids = [parent.description["run_id"] for parent in parents]
    return {
        "format_version": FORMAT_VERSION,
        "run_id": run_id,
        "command": "curate",
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        **{name: first.get(name) for name in ("model_revision", "tokenizer_hash", "template_hash")},
        "adapter_hash": policy and weights_hash(policy),
        "parent_ids": sorted(ids),
        "code_hashes": first.get("code_hashes", []),
        "parents": [
            {"run_id": own, "path": str(parent.source.path)}
            for own, parent in zip(ids, parents, strict=True)
        ],
        "packages": {"python": platform.python_version(), "rollmill": __version__}
        | {name: metadata.version(name) for name in _PACKAGES},
        "recipe_name": first.get("recipe_name", ""),
        "recipe": without_secrets(first["recipe"])
        | {"curate": settings.model_dump(mode="json"), "ray": None, "mirror": None},
        "flags": {"small": False, "fields": {f"curate.{k}": v for k, v in chosen.items()}},
        "changes": [],
    }
