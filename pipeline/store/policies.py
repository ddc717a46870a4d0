"""The policies that a run has saved. Reading them needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import file_sha256, stable_hash
from rollmill.pipeline.models.identity import BaseModel
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.store.durable import read_json
from rollmill.pipeline.store.folder import RunFolder, refuse_half_restored

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
RECORD_FILE = "policy.json"
PROBE_FILE = "probe.json"
OPTIMIZER_FILE = "optimizer.pt"
TEMPLATE_FILE = "chat_template.jinja"
BASE_MODEL_KEY = "rollmill_base_model"  # in the config of a whole policy


@dataclass(frozen=True)
class Policy:
    """The base model as it is, with a LoRA adapter, or with all its weights replaced."""

    version: int
    policy_id: str
    folder: Path | None = None

    @classmethod
    def of(cls, version: int, base_revision: str, folder: Path | None) -> "Policy":
        weights = folder and weights_hash(folder)
        return cls(version, stable_hash(base_revision, weights)[:16], folder)

    @property
    def adapter(self) -> Path | None:
        return None if self.whole else self.folder

    @property
    def whole(self) -> Path | None:
        """The folder of a plain model, if all weights were trained."""
        return self.folder if is_whole(self.folder) else None

    def model_to_load(self, base: BaseModel) -> BaseModel:
        """Any adapter goes on top of it."""
        return BaseModel(str(self.whole), self.policy_id) if self.whole else base


def weights_hash(policy: Path) -> str:
    if is_whole(policy):
        return stable_hash([file_sha256(path) for path in sorted(policy.glob("*.safetensors"))])
    return file_sha256(policy / ADAPTER_FILES[1])


def weight_files(policy: Path) -> list[Path]:
    """All that is needed to load it, and to check that it was loaded."""
    if is_whole(policy):
        own = (RECORD_FILE, OPTIMIZER_FILE)
        return [path for path in policy.iterdir() if path.is_file() and path.name not in own]
    return [*(policy / name for name in ADAPTER_FILES), *policy.glob(PROBE_FILE)]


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


def base_model_of(policy: Path) -> tuple[str | None, str | None]:
    """The name and Hub revision of the model that it was trained from."""
    if is_whole(policy):
        base = read_json(policy / "config.json").get(BASE_MODEL_KEY, {})
        return base.get("name"), base.get("revision")
    config = adapter_config(policy)
    return config.get("base_model_name_or_path"), config.get("revision")


def adapter_config(adapter: Path) -> dict[str, Any]:
    return read_json(adapter / ADAPTER_FILES[0])


def is_whole(policy: Path | None) -> bool:
    if policy is None:
        return False
    return (policy / "config.json").exists() and not (policy / ADAPTER_FILES[0]).exists()
