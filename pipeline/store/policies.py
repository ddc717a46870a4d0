"""The policies that a run has saved. Reading them needs no torch."""

from pathlib import Path
from typing import Any

from rollmill.pipeline.durable import read_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.policy import (
    ADAPTER_FILES,
    OPTIMIZER_FILE,
    RECORD_FILE,
    base_model_of,
    is_whole,
)
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.store.folder import RunFolder, refuse_half_restored


def saved_policies(folder: RunFolder) -> list[dict[str, Any]]:
    """The record of each policy that this run trained, oldest first."""
    records = [read_json(path) for path in folder.policies.glob(f"[0-9]*/{RECORD_FILE}")]
    return sorted(records, key=lambda record: record["version"])


def remove_old_weights(folder: RunFolder, keep: int) -> None:
    """Their records stay, as the run's history."""
    for record in saved_policies(folder)[:-keep]:
        for path in folder.policy(record["version"]).iterdir():
            if path.suffix == ".safetensors" or path.name == OPTIMIZER_FILE:
                path.unlink()


def remove_old_optimizer(folder: RunFolder, version: int) -> None:
    """Only the newest is read again, and a whole model's is twice the size of its weights."""
    if is_whole(before := folder.policy(version - 1)):
        (before / OPTIMIZER_FILE).unlink(missing_ok=True)


def find_policy(path: str | Path) -> Path:
    """The policy in this folder; for a run folder, its newest one."""
    found = expanded(path).absolute()
    if (folder := RunFolder(found)).is_run():
        refuse_half_restored(folder.description(), path)
        saved = saved_policies(folder)
        if not saved:
            raise InputError(f"The run {path} has not trained a policy yet.")
        found = folder.policy(saved[-1]["version"])
    if not found.is_dir():
        raise InputError(f"There is no policy folder {path}.")
    if (found / RECORD_FILE).exists() and not any(found.glob("*.safetensors")):
        raise InputError(f"The weights of {path} are gone: train.keep_policies removes older ones.")
    if is_whole(found) and base_model_of(found)[0]:
        return found
    for name in ADAPTER_FILES:
        if not (found / name).is_file():
            hint = " A whole model goes in --model." if is_whole(found) else ""
            raise InputError(f"{path} is not a LoRA policy: it has no {name}.{hint}")
    return found
