"""Which GPUs are free, and which a device or an engine uses.

A GPU id is written as in CUDA_VISIBLE_DEVICES.
"""

import os
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models import gpus
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.server_args import TENSOR_PARALLEL, ServerArgs

HOST_MEMORY = "cpu"
"""Stands for a GPU id where the device is the CPU or MPS."""

_VISIBLE, _ORDER, _BY_BUS = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "PCI_BUS_ID"
_IN_USE_BYTES = 1 << 30  # a desktop takes less
_SAME_SIZE = 0.1


@dataclass(frozen=True)
class GpuInventory:
    visible: list[str]
    """By their number in torch."""
    free: list[str] = field(default_factory=list)
    """Those that a plan may use. They are of about one size."""
    memory: int = 0
    """The least of a free one."""
    description: str = ""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each of the others is not free."""


def take_inventory(*, may_renumber: bool) -> GpuInventory | None:
    """None without GPUs, or where their memory is not known, as of MIG instances."""
    gpus.ask_again()
    found = gpus.find_gpus()
    names = _names(os.environ.get(_VISIBLE, ",".join(gpu.index for gpu in found)))
    named = {n: gpu for n in names for gpu in found if n == gpu.index or gpu.uuid.startswith(n)}
    if not names or len(named) < len(names) or not all(gpu.memory for gpu in named.values()):
        return None
    # CUDA numbers unlike GPUs by their speed, and the driver by their slots.
    are_unlike = len({gpu.name for gpu in found}) > 1
    if are_unlike and os.environ.get(_ORDER) != _BY_BUS and any(map(str.isdecimal, names)):
        if not may_renumber or {_VISIBLE, _ORDER} & os.environ.keys() or _may_have_begun_cuda():
            why = f"Not planned, as the GPUs differ and {_ORDER} is not {_BY_BUS}"
            return GpuInventory(names, left_out=dict.fromkeys(names, why)) if names[1:] else None
        os.environ[_ORDER] = _BY_BUS
    idle = {name: gpu for name, gpu in named.items() if gpu.used <= _IN_USE_BYTES}

    def like(one: gpus.Gpu) -> dict[str, gpus.Gpu]:
        return {n: gpu for n, gpu in idle.items() if 0 <= gpu.memory / one.memory - 1 < _SAME_SIZE}

    free = max(
        map(like, idle.values()), key=lambda own: sum(g.memory for g in own.values()), default={}
    )
    memory = min((gpu.memory for gpu in free.values()), default=0)
    left_out = {
        name: "Of another size" if name in idle else "In use by other processes"
        for name in names
        if name not in free
    }
    kinds = ", ".join(dict.fromkeys(gpu.name for gpu in free.values()))
    return GpuInventory(names, list(free), memory, f"{kinds}, {gpus.gib(memory)}", left_out)


def is_placed(settings: EngineSettings) -> bool:
    """Whether the recipe says where the model goes."""
    if settings.traits.in_process:
        return settings.device != "auto"
    return bool(settings.server.gpus) or _VISIBLE in settings.server.env


def gpu_id_of_device(device: str) -> str:
    kind, _, index = device.partition(":")
    if kind not in ("auto", "cuda") or not has_cuda():
        return HOST_MEMORY
    return _visible_gpu_id(int(index) if index.isdecimal() else 0)


def gpu_ids_of_server(settings: EngineSettings, entry: str | None) -> list[str]:
    """`entry` is one of `server.gpus`."""
    args = ServerArgs(settings.server.args)
    count = args.gpu_count()
    named = _names(settings.server.env.get(_VISIBLE, entry) or "")
    if entry is not None and TENSOR_PARALLEL not in args.names:
        count *= max(1, len(named) // count)  # tensor parallelism takes the rest
    return named[:count] or [_visible_gpu_id(index) for index in range(count)]


def refuse_too_few_gpus(role: str, settings: EngineSettings) -> None:
    count = ServerArgs(settings.server.args).gpu_count()
    visible = _names(os.environ.get(_VISIBLE, "")) or [gpu.index for gpu in gpus.find_gpus()]
    for entry in gpu_sets(settings):
        named = _names(settings.server.env.get(_VISIBLE, entry) or "")
        if 0 < len(found := named or visible) < count:
            together = ",".join(map(str, range(count)))
            raise InputError(
                f"{role}.server.args asks for a server on {count} GPUs, and it has "
                f"{len(found)} ({','.join(found)}). Lower the parallel size there, or name "
                f'enough GPUs in one entry of {role}.server.gpus, as in ["{together}"].'
            )


def gpu_ids_of_engine(settings: EngineSettings) -> list[str]:
    """Once for each copy of the model that rollmill itself puts there."""
    return [gpu_id for copy in gpu_ids_by_copy(settings) for gpu_id in copy]


def gpu_ids_by_copy(settings: EngineSettings) -> list[list[str]]:
    if settings.traits.in_process:
        return [[gpu_id_of_device(settings.device)]]
    if settings.starts_vllm:
        return [gpu_ids_of_server(settings, entry) for entry in gpu_sets(settings)]
    return []


def gpu_sets(settings: EngineSettings) -> list[str | None]:
    """The entries of `server.gpus`: one for each server to start."""
    return [*settings.server.gpus] or [None]


def has_cuda() -> bool:
    if find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.device_count() > 0  # asks NVML, where is_available would initialise CUDA


def has_gpu() -> bool:
    return bool(gpus.find_gpus()) or has_cuda()


def _may_have_begun_cuda() -> bool:
    """It reads its variables only once."""
    return "torch" in sys.modules


def _visible_gpu_id(index: int) -> str:
    visible = _names(os.environ.get(_VISIBLE, ""))
    return visible[index] if index < len(visible) else str(index)


def _names(listed: str) -> list[str]:
    return listed.replace(",", " ").split()
