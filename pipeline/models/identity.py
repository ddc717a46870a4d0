"""Pins a model name to the exact weights that it means now."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash

_SAMPLES_PER_FILE, _SAMPLE_BYTES = 256, 16_384


@dataclass(frozen=True)
class PinnedModel:
    name: str
    revision: str
    """A Hub commit, or a fingerprint of a local folder."""

    @property
    def hub_revision(self) -> str | None:
        return None if Path(self.name).is_dir() else self.revision

    @property
    def loading_options(self) -> dict[str, Any]:
        """A stranger's run may name the model, so transformers must not offer to run its code."""
        return {"revision": self.hub_revision, "trust_remote_code": False}


def resolve_model(name: str, revision: str | None) -> PinnedModel:
    if (folder := Path(name)).is_dir():
        if not (folder / "config.json").is_file():
            is_adapter = (folder / "adapter_config.json").is_file()
            hint = " It is an adapter, which goes in --policy." if is_adapter else ""
            raise InputError(f"The model folder {name} has no config.json.{hint}")
        return PinnedModel(name, _fingerprint(folder))
    if name.startswith(("/", ".", "~")):
        raise InputError(f"There is no model folder {name}.")

    from huggingface_hub import hf_hub_download

    try:
        config = hf_hub_download(name, "config.json", revision=revision)
    except Exception as error:  # the client has many kinds, from several HTTP libraries
        at = f" at revision {revision}" if revision else ""
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The model '{name}'{at} is not a folder here, and the Hugging Face Hub did not give "
            f"it. Check the name, the network and, for a private model, HF_TOKEN. If an API "
            f"serves it, give --engine openai, or for a judge --judge-url. ({cause})"
        ) from error
    return PinnedModel(name, Path(config).parent.name)  # the cache is snapshots/COMMIT/config.json


def files_of(model: PinnedModel) -> Path:
    """The folder of a model that has been loaded."""
    if model.hub_revision is None:
        return Path(model.name)

    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model.name, "config.json", revision=model.revision)).parent


def _fingerprint(folder: Path) -> str:
    """Reads a few MB of each weights file, as hashing a large model whole takes minutes."""
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    sizes = []
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        sizes.append(size := path.stat().st_size)
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return "local-" + stable_hash(digest.hexdigest(), sizes)
