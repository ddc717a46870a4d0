"""The trainer's workers on the nodes of a Ray cluster, which must all see the run folder.

Ray reserves the GPUs, and an actor on each node starts that node's workers.
"""

import ipaddress
import logging
import secrets
import socket
from collections.abc import Mapping
from concurrent.futures import wait
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.models import gpus
from rollmill.pipeline.models.identity import PinnedModel, resolve_model
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.training.job import TrainingJob
from rollmill.pipeline.training.launch import TrainerWorkers
from rollmill.pipeline.training.workers import NodePlace, NodeWorkers
from rollmill.pipeline.version import __version__

log = logging.getLogger(__name__)

# Ray would kill the workers' watchdogs outright, and so leave the workers running.
_ENVIRONMENT = {"RAY_kill_child_processes_on_worker_exit": "false"}
_NEXT_TO_NOTHING = {"memory": 1 << 20}  # processes on the CPU share its cores, as on one machine
_CLOSE_TIMEOUT_S = 6
_SHARED = "Every node that trains must see the run folder and the data at the same paths."


class _NodeFacts(NamedTuple):
    node_id: str
    address: str
    gpu: gpus.Gpu | None


class _TrainerNode:
    """The actor."""

    def check(self, version: str, marker: Path, model: str, revision: str | None) -> _NodeFacts:
        """`revision` is given for a model that is a folder."""
        self._address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        if version != __version__:
            raise InputError(f"{self._address} has rollmill {__version__}, and not {version}.")
        if marker not in marker.parent.glob(".*"):  # NFS answers a listing from no stale cache
            raise InputError(f"{self._address} does not see {marker.parents[1]}. {_SHARED}")
        if revision and not (
            Path(model).is_dir() and resolve_model(model, None).revision == revision
        ):
            raise InputError(f"{self._address} lacks the model {model}, or has another one there.")
        node_id = ray.get_runtime_context().get_node_id()
        return _NodeFacts(node_id, self._address, gpus.gpu_of_device("cuda"))

    def check_files(self, sizes: Mapping[Path, int]) -> None:
        for path, size in sizes.items():
            if not path.is_file() or path.stat().st_size != size:
                raise InputError(f"{self._address} lacks {path}, or has another. {_SHARED}")

    def open(self, logs: Path, number: int, nodes: int) -> None:
        interface = _interface_of(self._address) if nodes > 1 else NodePlace().interface
        self._workers = NodeWorkers(logs, NodePlace(number, self._address, interface))

    def call(self, method: str, *arguments: object) -> object:
        return getattr(self._workers, method)(*arguments)


class RayTrainerWorkers(TrainerWorkers):
    """Ray must be connected."""

    def __init__(self, logs: Path) -> None:
        super().__init__(logs)
        self._group: PlacementGroup | None = None
        self._actors: list[Any] = []
        self.addresses: list[str] = []

    def reserve(self, settings: TrainSettings, model: PinnedModel, wait_s: float) -> TrainSettings:
        """Returns the settings with the number of nodes, and the devices of each."""
        nodes, devices = _shape(settings)
        count = len(devices) * (devices[0] != "cpu")
        bundle: Mapping[str, float] = {"GPU": count} if count else _NEXT_TO_NOTHING
        self._group = placement_group([dict(bundle)] * nodes, "STRICT_SPREAD")
        wanted = f"{nodes} node{'s' * (nodes > 1)}" + f" with {count} free GPUs each" * bool(count)
        ready = self._group.ready().future()
        if not wait([ready], min(wait_s, 5)).done:
            log.warning("Waiting for %s, to train on.", wanted)
        if not wait([ready], wait_s).done:
            raise RollmillError(
                f"Ray has not had {wanted} in {wait_s:g} s (ray.wait_s). Add nodes, or lower "
                "train.nodes or the number of train.devices."
            )
        for index in range(nodes):
            placement = PlacementGroupSchedulingStrategy(self._group, index)
            options = {"num_cpus": 0, "num_gpus": count, "runtime_env": {"env_vars": _ENVIRONMENT}}
            actor = ray.remote(_TrainerNode).options(scheduling_strategy=placement, **options)
            self._actors.append(actor.remote())
        self._meet_nodes(model, has_gpus=bool(count))
        return settings.model_copy(update={"nodes": nodes, "devices": devices})

    def close(self) -> None:
        super().close()
        if self._group is not None:
            remove_placement_group(self._group)  # which ends its actors

    def _meet_nodes(self, model: PinnedModel, *, has_gpus: bool) -> None:
        self._logs.mkdir(exist_ok=True)
        (marker := self._logs / f".{secrets.token_hex(8)}").touch()
        revision = None if model.hub_revision else model.revision
        self.addresses = ["one of its nodes"] * len(self._actors)
        try:
            facts: list[_NodeFacts] = self._results(
                [
                    own.check.remote(__version__, marker, model.name, revision)
                    for own in self._actors
                ]
            )
        finally:
            marker.unlink()
        # Rank 0 writes the policies, and best where they are read.
        here = ray.get_runtime_context().get_node_id()
        order = sorted(range(len(facts)), key=lambda index: facts[index].node_id != here)
        self._actors = [self._actors[index] for index in order]
        self.addresses = [facts[index].address for index in order]
        known = [own.gpu for own in facts if own.gpu and has_gpus]
        self.remote_gpu = min(known, key=lambda gpu: gpu.memory, default=None)

    def _open(self) -> None:
        actors, logs = self._actors, self._logs
        self._results([own.open.remote(logs, n, len(actors)) for n, own in enumerate(actors)])

    def _submit(self, job: TrainingJob) -> None:
        paths = filter(Path.is_file, (Path(file.location) for file in job.files))
        sizes = {path: path.stat().st_size for path in paths}
        self._results([actor.check_files.remote(sizes) for actor in self._actors])
        super()._submit(job)

    def _call(self, method: str, *arguments: object) -> list[Any]:
        calls = [actor.call.remote(method, *arguments) for actor in self._actors]
        if method != "close":
            return self._results(calls)
        wait([call.future() for call in calls], _CLOSE_TIMEOUT_S)  # a lost node has nothing to end
        return []

    def _results(self, calls: list[Any]) -> list[Any]:
        """Through futures, as `ray.get` would replace the error that a signal's handler raises."""
        results = []
        for address, call in zip(self.addresses, calls, strict=True):
            try:
                results.append(call.future().result())
            except RayTaskError as error:
                if isinstance(error.cause, RollmillError):
                    raise error.cause from None
                raise RollmillError(f"The trainer failed on {address}: {error.cause}") from error
            except RayError as error:
                cause = str(error).strip().rpartition("\n")[2]
                raise RollmillError(
                    f"The trainer lost {address}. The same command resumes from the last "
                    f"checkpoint, also with other train.nodes, or with --ray off. Ray says: {cause}"
                ) from error
        return results


def gpus_by_node() -> list[int]:
    """From the most to the fewest."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return sorted((int(n["Resources"].get("GPU", 0)) for n in nodes if n["Alive"]), reverse=True)


def _shape(settings: TrainSettings) -> tuple[int, list[str]]:
    """The nodes, and the devices of each. Ray chooses a node's GPUs, and numbers them from 0."""
    names, counts = settings.all_devices, gpus_by_node()
    if names[0] == "cpu":
        return settings.nodes or len(counts), names
    counts = [count for count in counts if count >= len(names)]
    if names != ["auto"]:
        each = len(names)
    elif counts:
        each = counts[: settings.nodes][-1]
    else:
        raise InputError(
            "The Ray cluster has no GPU to train on. Set train.device to cpu; or for nodes that "
            "are yet to start, train.nodes and train.devices."
        )
    return settings.nodes or len(counts) or 1, [f"cuda:{index}" for index in range(each)]


def _interface_of(address: str) -> str:
    """The workers talk where Ray does. Gloo and NCCL would guess, as from the host's name."""
    own = ipaddress.ip_address(socket.getaddrinfo(address, None)[0][4][0])
    for name, entries in psutil.net_if_addrs().items():
        found = (e.address for e in entries if e.family in (socket.AF_INET, socket.AF_INET6))
        if str(own) in found:
            return str(name)
    if own.is_loopback:
        return NodePlace().interface
    raise InputError(f"No network interface has {address}, the address that Ray gives its node.")
