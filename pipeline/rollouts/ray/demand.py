"""What one worker asks Ray for, and how its engines use the GPUs that it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollmill.pipeline.engines.cards import starts_vllm
from rollmill.pipeline.recipe.cluster import RaySettings
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.server_args import ServerArgs

Roles = Mapping[str, EngineSettings]
Node = Mapping[str, float]


@dataclass(frozen=True)
class Demand:
    cpus: float
    gpus: int

    @classmethod
    def of(cls, settings: RaySettings, roles: Roles, nodes: Sequence[Node]) -> "Demand":
        gpus = settings.gpus
        if gpus is None:
            has_gpus = any(node.get("GPU") for node in nodes)
            needs_one = any(_needs_a_gpu(own, has_gpus=has_gpus) for own in roles.values())
            gpus = max(len(_named_cards(roles)), int(needs_one))
        smallest = min((node["CPU"] for node in nodes if node.get("CPU")), default=1)
        return cls(settings.cpus or (1 if gpus else smallest), gpus)

    def fitting(self, nodes: Sequence[Node]) -> int:
        needs = {name: own for name, own in (("CPU", self.cpus), ("GPU", self.gpus)) if own}
        return sum(int(min(node.get(n, 0) / own for n, own in needs.items())) for node in nodes)

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU and {self.gpus} GPU"


def is_shared(settings: EngineSettings) -> bool:
    """All workers use the same servers. Otherwise each has a copy of the model."""
    return settings.engine == "openai" or bool(settings.base_url)


def on_cards(roles: Roles, cards: Sequence[str]) -> dict[str, EngineSettings]:
    """Roles that share a card on one machine share one here, and those with their own keep it."""
    named = _named_cards(roles)
    given = {name: cards[place % len(cards)] for place, name in enumerate(named) if cards}
    placed = {}
    for role, own in roles.items():
        if own.engine == "embedded" and own.device.startswith("cuda"):
            own = own.model_copy(update={"device": "cuda"})
        elif starts_vllm(own):
            its = dict.fromkeys(given[name] for name in _first_server(own) if given) or cards
            env = {k: v for k, v in own.server.env.items() if k != "CUDA_VISIBLE_DEVICES"}
            changes = {"gpus": [",".join(its)] if its else [], "env": env}
            own = own.model_copy(update={"server": own.server.model_copy(update=changes)})
        placed[role] = own
    return placed


def _needs_a_gpu(settings: EngineSettings, *, has_gpus: bool) -> bool:
    if settings.engine == "embedded":
        return settings.device.startswith("cuda") or (settings.device == "auto" and has_gpus)
    return starts_vllm(settings)


def _first_server(settings: EngineSettings) -> list[str]:
    if named := "".join(settings.server.gpus[:1]).replace(",", " ").split():
        return named
    count = ServerArgs(settings.server.args).gpu_count()
    return list(map(str, range(count))) if count > 1 else []


def _named_cards(roles: Roles) -> list[str]:
    servers = [own for own in roles.values() if starts_vllm(own)]
    return list(dict.fromkeys(name for own in servers for name in _first_server(own)))
