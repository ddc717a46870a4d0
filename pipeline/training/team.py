"""The processes that train together. Each sees the whole update, and computes a part of it."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import gather_object

from rollmill.pipeline.models.devices import choose_device
from rollmill.pipeline.training.examples import Unit
from rollmill.pipeline.training.logprobs import Scorer
from rollmill.pipeline.training.micro_batches import in_tree_order

_T = TypeVar("_T")

# The others wait while the first writes a large model. A dead one is noticed by their parent.
_PATIENCE = timedelta(hours=12)

Spread = Callable[..., tuple[torch.Tensor, torch.Tensor]]


class Team:
    """A team of one."""

    rank, size = 0, 1

    def __init__(self, device_name: str) -> None:
        self.device = self.loading_device = choose_device(device_name, "train.device")

    def spread(self, scorer: Scorer) -> Spread:
        return scorer

    def accumulating(self, spread: Spread) -> AbstractContextManager[Any]:
        """Around every backward pass of an update but the first and the last.

        DDP makes a new gradient a view of its buckets only when it averages it. If the first pass
        did not, the gradients would lie beside the buckets until the last.
        """
        return nullcontext()

    def gather(self, value: _T) -> list[_T]:
        """Every process's, by rank. It is also a barrier."""
        return [value]

    def own_units(self, units: Sequence[Unit]) -> list[Unit]:
        """Neighbours in a tree stay together, and each process gets about as many tokens."""
        ordered = in_tree_order(units)
        sizes = [sum(map(len, unit)) for unit in ordered]
        total, ends = sum(sizes), itertools.accumulate(sizes)
        return [
            unit
            for unit, size, end in zip(ordered, sizes, ends, strict=True)
            if (2 * end - size) * self.size // (2 * total) == self.rank
        ]


class ProcessTeam(Team):
    """DDP or FSDP. Both average gradients over the processes."""

    def __init__(self, devices: list[str], rank: int, parallel: str, meeting: Path) -> None:
        super().__init__(devices[rank])
        self.rank, self.size, self._shards = rank, len(devices), parallel == "fsdp"
        on_cpu = self.device.type == "cpu"
        if not on_cpu:
            torch.cuda.set_device(self.device)
        # Through a file, since the usual TCP store listens on every interface.
        torch.distributed.init_process_group(
            "gloo" if on_cpu else "nccl", meeting.as_uri(), _PATIENCE, self.size, rank
        )
        # An update may leave some of a model's experts unused.
        options = DistributedDataParallelKwargs(
            find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
        )
        self._accelerator = Accelerator(cpu=on_cpu, mixed_precision="no", kwargs_handlers=[options])
        if self._shards:  # the whole model may fit no card
            self.loading_device = torch.device("cpu")

    def spread(self, scorer: Scorer) -> Spread:
        if self._shards:
            return self._sharded(scorer)
        if not any(parameter.requires_grad for parameter in scorer.parameters()):
            return scorer
        wrapped: Spread = self._accelerator.prepare_model(scorer)
        return wrapped

    def accumulating(self, spread: Spread) -> AbstractContextManager[Any]:
        # FSDP would have to keep whole gradients meanwhile.
        return nullcontext() if self._shards else self._accelerator.no_sync(spread)

    def gather(self, value: _T) -> list[_T]:
        values: list[_T] = gather_object([value])
        return values

    def _sharded(self, scorer: Scorer) -> Spread:
        """The FSDP2 that accelerate uses. It turns that on for GPUs alone, so we apply it."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.size,))
        layer_kinds = scorer.network._no_split_modules or ()
        for module in reversed(list(scorer.modules())):
            if module is scorer or type(module).__name__ in layer_kinds:
                fully_shard(module, mesh=mesh, reshard_after_forward=True)
        return scorer


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Of a sharded tensor, every process must ask for this at the same time."""
    tensor = tensor.detach()
    gathered: torch.Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered


def placed_like(tensor: torch.Tensor, parameter: Any) -> torch.Tensor:
    """This process's shard of a whole tensor, if the parameter is sharded."""
    tensor = tensor.to(parameter.device, copy=True)
    if not hasattr(parameter, "device_mesh"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)
