"""The policies that a run has saved. Reading them needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import file_sha256, stable_hash
from rollmill.pipeline.store.durable import read_json
from rollmill.pipeline.store.folder import RunFolder

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
RECORD_FILE = "policy.json"


@dataclass(frozen=True)
class Policy:
    """The base model, with or without a LoRA adapter."""

    version: int
    policy_id: str
    adapter: Path | None = None

    @classmethod
    def of(cls, version: int, base_revision: str, adapter: Path | None) -> "Policy":
        weights = adapter and weights_hash(adapter)
        return cls(version, stable_hash(base_revision, weights)[:16], adapter)


def weights_hash(adapter: Path) -> str:
    return file_sha256(adapter / ADAPTER_FILES[1])


def saved_policies(folder: RunFolder) -> list[dict[str, Any]]:
    """The record of each policy that this run trained, oldest first."""
    records = [read_json(path) for path in folder.policies.glob(f"[0-9]*/{RECORD_FILE}")]
    return sorted(records, key=lambda record: record["version"])


def find_adapter(path: str | Path) -> Path:
    """The adapter in this folder; for a run folder, its newest one."""
    found = Path(path).expanduser().absolute()
    if (folder := RunFolder(found)).is_run():
        saved = saved_policies(folder)
        if not saved:
            raise InputError(f"The run {path} has not trained a policy yet.")
        found = folder.policy(saved[-1]["version"])
    if not found.is_dir():
        raise InputError(f"There is no policy folder {path}.")
    for name in ADAPTER_FILES:
        if not (found / name).is_file():
            hint = " A whole model goes in --model." if (found / "config.json").exists() else ""
            raise InputError(f"{path} is not a LoRA policy: it has no {name}.{hint}")
    return found


def adapter_config(adapter: Path) -> dict[str, Any]:
    return read_json(adapter / ADAPTER_FILES[0])
