"""What one worker asks Ray for, and how assigned engines use the GPUs that it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.schema import RaySettings
from rollmill.pipeline.recipe.server_args import ServerArgs

Roles = Mapping[str, EngineSettings]
Node = Mapping[str, float]


@dataclass(frozen=True)
class WorkerResources:
    cpus: float
    gpus: int

    @classmethod
    def of(cls, settings: RaySettings, roles: Roles, nodes: Sequence[Node]) -> "WorkerResources":
        gpus = settings.gpus
        if gpus is None:
            has_gpus = any(node.get("GPU") for node in nodes)
            needs_one = any(_needs_a_gpu(engine, has_gpus=has_gpus) for engine in roles.values())
            gpus = max(len(_named_gpus(roles)), int(needs_one))
        smallest = min((node["CPU"] for node in nodes if node.get("CPU")), default=1)
        return cls(settings.cpus or (1 if gpus else smallest), gpus)

    def workers_fitting(self, nodes: Sequence[Node]) -> int:
        needs = {name: n for name, n in (("CPU", self.cpus), ("GPU", self.gpus)) if n}
        return sum(int(min(node.get(n, 0) / need for n, need in needs.items())) for node in nodes)

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU and {self.gpus} GPU"


def uses_shared_server(settings: EngineSettings) -> bool:
    """All workers use the same servers. Otherwise each has a copy of the model."""
    return settings.traits.is_api or bool(settings.base_url)


def assign_gpus(roles: Roles, gpus: Sequence[str]) -> dict[str, EngineSettings]:
    """Roles that share a GPU on one machine share one here, and the others keep theirs."""
    named = _named_gpus(roles)
    given = {name: gpus[index % len(gpus)] for index, name in enumerate(named) if gpus}
    placed = {}
    for role, engine in roles.items():
        if engine.traits.in_process and engine.device.startswith("cuda"):
            engine = engine.model_copy(update={"device": "cuda"})
        elif engine.starts_vllm:
            assigned = (
                dict.fromkeys(given[name] for name in _gpus_of_first_server(engine) if given)
                or gpus
            )
            env = {k: v for k, v in engine.server.env.items() if k != "CUDA_VISIBLE_DEVICES"}
            changes = {"gpus": [",".join(assigned)] if assigned else [], "env": env}
            engine = engine.model_copy(update={"server": engine.server.model_copy(update=changes)})
        placed[role] = engine
    return placed


def _needs_a_gpu(settings: EngineSettings, *, has_gpus: bool) -> bool:
    if settings.traits.in_process:
        return settings.device.startswith("cuda") or (settings.device == "auto" and has_gpus)
    return settings.starts_vllm


def _gpus_of_first_server(settings: EngineSettings) -> list[str]:
    if named := "".join(settings.server.gpus[:1]).replace(",", " ").split():
        return named
    count = ServerArgs(settings.server.args).gpu_count()
    return list(map(str, range(count))) if count > 1 else []


def _named_gpus(roles: Roles) -> list[str]:
    servers = [engine for engine in roles.values() if engine.starts_vllm]
    return list(dict.fromkeys(name for engine in servers for name in _gpus_of_first_server(engine)))
