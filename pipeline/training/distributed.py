"""The processes that train together. Each sees the whole update, and computes a part of it."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.distributed import Store  # type: ignore[attr-defined]
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import GradientCheckpointingLayer

from rollmill.pipeline.models.devices import choose_device
from rollmill.pipeline.models.logprobs import LogprobModel
from rollmill.pipeline.models.micro_batches import in_tree_order
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.training.examples import Unit

_T = TypeVar("_T")

# The others wait while rank 0 writes a large model. A dead one is noticed by their parent.
_TIMEOUT = timedelta(hours=12)

WrappedModel = Callable[..., tuple[torch.Tensor, torch.Tensor]]
"""A `LogprobModel`, inside DDP or FSDP if there are several processes."""


class ProcessGroup:
    """A single process."""

    rank, world_size = 0, 1
    is_first_of_node = True
    node_folder: Path | None = None
    """On any machine but that of rank 0: a folder on its own disk."""

    def __init__(self, device_name: str) -> None:
        self.device = self.loading_device = choose_device(device_name, "train.device")

    def wrap(self, model: LogprobModel) -> WrappedModel:
        return model

    def no_sync(self, wrapped: WrappedModel) -> AbstractContextManager[Any]:
        """Around every backward pass of an update but the first and the last.

        DDP makes a new gradient a view of its buckets only when it averages it. If the first pass
        did not, the gradients would lie beside the buckets until the last.
        """
        return nullcontext()

    def all_gather(self, value: _T) -> list[_T]:
        """Every process's, by rank. It is also a barrier."""
        return [value]

    def local_units(self, units: Sequence[Unit]) -> list[Unit]:
        """Neighbours in a tree stay together, and each process gets about as many tokens."""
        ordered = in_tree_order(units)
        sizes = [sum(map(len, unit)) for unit in ordered]
        total, ends = sum(sizes), itertools.accumulate(sizes)
        return [
            unit
            for unit, size, end in zip(ordered, sizes, ends, strict=True)
            if (2 * end - size) * self.world_size // (2 * total) == self.rank
        ]


class DistributedProcessGroup(ProcessGroup):
    """DDP or FSDP. Both average gradients over the processes."""

    def __init__(self, settings: TrainSettings, rank: int, store: Store, folder: Path) -> None:
        """`folder` is on this machine's own disk."""
        node, index = divmod(rank, len(settings.devices))
        super().__init__(settings.devices[index])
        self.rank, self.world_size = rank, settings.process_count
        self.is_first_of_node, self.node_folder = index == 0, folder if node else None
        self._uses_fsdp = settings.parallel == "fsdp"
        on_cpu = self.device.type == "cpu"
        if not on_cpu:
            torch.cuda.set_device(self.device)
        torch.distributed.init_process_group(
            "gloo" if on_cpu else "nccl", None, _TIMEOUT, self.world_size, rank, store
        )
        if self._uses_fsdp:  # the whole model may fit no GPU
            self.loading_device = torch.device("cpu")

    def wrap(self, model: LogprobModel) -> WrappedModel:
        if self._uses_fsdp:
            return self._sharded(model)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            return model
        # An update may leave some of a model's experts unused.
        return DistributedDataParallel(
            model,
            find_unused_parameters=True,
            forward_sync_buffers=False,
            gradient_as_bucket_view=True,
        )

    def no_sync(self, wrapped: WrappedModel) -> AbstractContextManager[Any]:
        # FSDP would have to keep whole gradients meanwhile.
        return wrapped.no_sync() if isinstance(wrapped, DistributedDataParallel) else nullcontext()

    def all_gather(self, value: _T) -> list[_T]:
        values = [value] * self.world_size
        torch.distributed.all_gather_object(values, value)
        return values

    def _sharded(self, model: LogprobModel) -> WrappedModel:
        mesh = init_device_mesh(self.device.type, (self.world_size,))
        for module in reversed(list(model.modules())):
            if module is model or isinstance(module, GradientCheckpointingLayer):
                fully_shard(module, mesh=mesh, reshard_after_forward=True)
        return model


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Of a sharded tensor, every process must ask for this at the same time."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """This process's shard of a full tensor, if the parameter is sharded."""
    tensor = tensor.to(parameter.device, copy=True)
    if not isinstance(parameter, DTensor):
        return tensor
    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)
