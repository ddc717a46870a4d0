"""What one process's devices are doing at this moment. `run/time_tracker.py` adds that up."""

import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rollmill.pipeline.engines import devices
from rollmill.pipeline.engines.base import Engine, EngineLoad
from rollmill.pipeline.models.gpus import find_gpus
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.training import TrainSettings

TRAINER = "trainer"
"""Its role, beside those of the engines."""
TICK_S = 0.05


class DeviceUse(NamedTuple):
    roles: tuple[str, ...] = ()
    replies: int = 0
    """In flight, of all its roles."""
    is_loading: bool = False
    is_training: bool = False


@dataclass(frozen=True)
class ActivitySnapshot:
    process: str
    devices: Mapping[str, DeviceUse] = field(default_factory=dict)
    loads: Mapping[str, EngineLoad] = field(default_factory=dict)
    """By role."""
    doing: Mapping[str, int] = field(default_factory=dict)
    counts: Mapping[str, float] = field(default_factory=dict)
    """The policy's `Engine.counts`."""

    def of_worker(self, number: int, *, is_loading: bool) -> "ActivitySnapshot":
        named = {
            f"worker {number} {name}": use._replace(is_loading=is_loading)
            for name, use in self.devices.items()
        }
        return replace(self, devices=named)


class Activity:
    """Work only counts itself in and out, and reads no clock. Any thread may take a snapshot."""

    def __init__(self) -> None:
        self._process, self._doing = uuid.uuid4().hex, Counter[str]()
        self._engines: Mapping[str, Engine] = {}
        self._places: dict[str, list[list[str]]] = {}
        """By role, the devices of each of its servers."""

    def place(self, engines: Mapping[str, Engine], train: TrainSettings | None = None) -> None:
        """Before the first of them loads. It may import torch."""
        if self._places:
            return
        servers: dict[str, str] = {}
        places = {
            role: _places_of(role, engine.settings, servers)
            for role, engine in engines.items()
            if engine.load()
        }
        if train:
            places[TRAINER] = [_trainer_devices(train)]
        self._engines, self._places = engines, places

    @contextmanager
    def doing(self, work: str, replies: int = 1) -> Iterator[None]:
        """`scoring`, `environment`, `evaluation`, `training`, or `loading` and a role."""
        self._doing[work] += replies
        try:
            yield
        finally:
            self._doing[work] -= replies

    def snapshot(self) -> ActivitySnapshot:
        places, doing = self._places, dict(self._doing)
        loads = {role: load for role, own in self._engines.items() if (load := own.load())}
        uses: dict[str, DeviceUse] = {}
        for role, servers in places.items():
            in_flight = role in loads and loads[role].in_flight
            for number, names in enumerate(servers):
                for name in names:
                    use = uses.get(name, DeviceUse())
                    uses[name] = DeviceUse(
                        use.roles if role in use.roles else (*use.roles, role),
                        use.replies + (in_flight[number] if in_flight else 0),
                        use.is_loading or bool(doing.get(f"loading {role}")),
                        role == TRAINER and bool(doing.get("training")),
                    )
        counts = dict(self._engines["policy"].counts) if "policy" in loads else {}
        return ActivitySnapshot(self._process, uses, loads, doing, counts)


def _places_of(role: str, settings: EngineSettings, servers: dict[str, str]) -> list[list[str]]:
    """A server is named after its first role. Its address would be published with the metrics."""
    if settings.traits.in_process:
        return [[_name(devices.gpu_id_of_device(settings.device))]]
    if settings.starts_vllm:
        return [
            list(map(_name, devices.gpu_ids_of_server(settings, entry)))
            if entry or find_gpus()
            else ["CPU"]
            for entry in devices.gpu_sets(settings)
        ]
    urls = settings.base_url or [""]
    return [
        [servers.setdefault(url, f"{role} server" + f" {number}" * (len(urls) > 1))]
        for number, url in enumerate(urls, 1)
    ]


def _trainer_devices(train: TrainSettings) -> list[str]:
    if not train.nodes:
        return [_name(devices.gpu_id_of_device(own)) for own in train.all_devices]
    names = [own.replace("cuda:", "GPU ").replace("cpu", "CPU") for own in train.all_devices]
    return [f"node {node + 1} {name}" for node in range(train.nodes) for name in names]


def _name(gpu_id: str) -> str:
    return "CPU" if gpu_id == devices.HOST_MEMORY else f"GPU {gpu_id[:12]}"  # a UUID's start
