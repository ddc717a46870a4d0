"""Which GPUs a device or an engine uses. A card is named as in CUDA_VISIBLE_DEVICES."""

import os
from importlib.util import find_spec

from rollmill.pipeline.recipe.engine import EngineSettings

HOST_MEMORY = "cpu"
"""Stands for a card where the device is the CPU or MPS."""

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def card_of_device(device: str) -> str:
    kind, _, index = device.partition(":")
    if kind not in ("auto", "cuda") or not has_cuda():
        return HOST_MEMORY
    return _visible_card(int(index) if index.isdecimal() else 0)


def cards_of_server(settings: EngineSettings, gpus: str | None) -> list[str]:
    """`gpus` is one entry of `server.gpus`."""
    named = settings.server.env.get(_VISIBLE, gpus)
    return _names(named) if named else [_visible_card(0)]


def cards_of_engine(settings: EngineSettings) -> list[str]:
    """Once for each copy of the model that rollmill itself puts there."""
    if settings.engine == "embedded":
        return [card_of_device(settings.device)]
    if settings.engine == "vllm" and not settings.base_url:
        return [card for gpus in gpu_sets(settings) for card in cards_of_server(settings, gpus)]
    return []


def gpu_sets(settings: EngineSettings) -> list[str | None]:
    """One for each server to start."""
    return [*settings.server.gpus] or [None]


def has_cuda() -> bool:
    if find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.device_count() > 0  # asks NVML, where is_available would initialise CUDA


def _visible_card(index: int) -> str:
    visible = _names(os.environ.get(_VISIBLE, ""))
    return visible[index] if index < len(visible) else str(index)


def _names(listed: str) -> list[str]:
    return listed.replace(",", " ").split()
