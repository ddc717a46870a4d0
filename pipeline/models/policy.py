"""A policy: the base model, an adapter on it, or whole weights. Reading one needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.pipeline.durable import read_json
from rollmill.pipeline.hashing import file_sha256, stable_hash
from rollmill.pipeline.models.identity import PinnedModel

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
PROBE_FILE = "probe.json"
RECORD_FILE = "policy.json"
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

    def model_to_load(self, base: PinnedModel) -> PinnedModel:
        """Any adapter goes on top of it."""
        return PinnedModel(str(self.whole), self.policy_id) if self.whole else base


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
