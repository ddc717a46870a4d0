"""Changes the adapter of a loaded network, which is much faster than loading it again."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.identity import PinnedModel, files_of
from rollmill.pipeline.models.loading import Network, attach_adapter
from rollmill.pipeline.models.policy import ADAPTER_FILES, adapter_config

_PREFIX = "base_model.model."
# Any other field may make an adapter more than two matrices beside a linear layer.
_PLAIN_LORA_FIELDS = {
    *("r", "lora_alpha", "lora_dropout", "target_modules", "task_type", "inference_mode"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
}

_Factors = dict[str, tuple[torch.Tensor, torch.Tensor, float]]
"""B, A and their scale, by the name of the weight that they add to."""


class LoraSwitcher:
    """The base model, with one plain LoRA adapter or none."""

    def __init__(self, network: Network, base: PinnedModel) -> None:
        self._network, self._base = network, base
        self._linear = {
            f"{name}.weight": module.weight
            for name, module in network.named_modules()
            if type(module) is torch.nn.Linear
        }
        self._merged: set[str] = set()
        self._attached: PeftModel | None = None

    @torch.no_grad()
    def switch_to(self, adapter: Path | None) -> bool:
        """False, with nothing changed, where that takes PEFT and a network of its own."""
        factors = self._factors_of(adapter) if adapter else {}
        if factors is None:
            return False
        if merges_exactly(self._network):
            return self._merge(factors)
        if self._attached is not None:
            self._attached.unload()
        self._attached = (
            attach_adapter(self._network, adapter, trainable=False) if adapter else None
        )
        self._network.eval()
        return True

    def _merge(self, factors: _Factors) -> bool:
        """From the base model's files, as taking an adapter off again would leave its rounding."""
        if not (names := self._merged | factors.keys()):
            return True
        with ExitStack() as cleanup:
            file_of: dict[str, Any] = {}
            for path in files_of(self._base).glob("*.safetensors"):
                file = cleanup.enter_context(safe_open(path, "pt"))
                file_of |= dict.fromkeys(file.keys(), file)

            def is_as_stored(name: str) -> bool:
                weight = self._linear[name]
                return name in file_of and weight.equal(file_of[name].get_tensor(name).to(weight))

            if not all(map(is_as_stored, names - self._merged)):
                return False
            for name in names:
                weight = self._linear[name].copy_(file_of[name].get_tensor(name))
                if name in factors:
                    up, down, scale = factors[name]
                    weight.addmm_(up.to(weight), down.to(weight), alpha=scale)
        self._merged = set(factors)
        return True

    def _factors_of(self, adapter: Path) -> _Factors | None:
        try:
            config, tensors = adapter_config(adapter), load_file(adapter / ADAPTER_FILES[1])
        except (InputError, OSError, SafetensorError):
            return None
        if not _is_plain(config):
            return None
        factors, rank = {}, config["r"]
        for name, weight in self._linear.items():
            stem = _PREFIX + name.removesuffix("weight")
            up, down = (tensors.pop(f"{stem}lora_{part}.weight", None) for part in "BA")
            if up is None and down is None:
                continue
            shapes = (len(weight), rank), (rank, weight.shape[1])
            if up is None or down is None or (up.shape, down.shape) != shapes:
                return None
            factors[name] = up, down, config["lora_alpha"] / rank
        return factors if factors and not tensors else None


def merges_exactly(network: Network) -> bool:
    """Merging is faster, but in 16 bits it would round a small update away."""
    return bool(network.dtype == torch.float32)


def _is_plain(config: dict[str, Any]) -> bool:
    usual = LoraConfig().to_dict()
    unusual = {name for name, value in config.items() if value != usual.get(name)}
    if config.get("init_lora_weights") is False:  # other ways to start may change the base model
        unusual.discard("init_lora_weights")
    return {"r", "lora_alpha", "peft_type"} <= config.keys() and unusual <= _PLAIN_LORA_FIELDS
