"""Which GPUs a device or an engine uses. A GPU id is written as in CUDA_VISIBLE_DEVICES."""

import os
from importlib.util import find_spec

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models import gpus
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.server_args import TENSOR_PARALLEL, ServerArgs

HOST_MEMORY = "cpu"
"""Stands for a GPU id where the device is the CPU or MPS."""

_VISIBLE = "CUDA_VISIBLE_DEVICES"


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
    if settings.traits.in_process:
        return [gpu_id_of_device(settings.device)]
    if settings.starts_vllm:
        return [
            gpu_id for entry in gpu_sets(settings) for gpu_id in gpu_ids_of_server(settings, entry)
        ]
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


def _visible_gpu_id(index: int) -> str:
    visible = _names(os.environ.get(_VISIBLE, ""))
    return visible[index] if index < len(visible) else str(index)


def _names(listed: str) -> list[str]:
    return listed.replace(",", " ").split()
