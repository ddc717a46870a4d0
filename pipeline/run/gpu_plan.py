"""The plan for this machine's GPUs. It fills in the keys that the recipe leaves unset.

It is made anew at each start and never stored, so a run resumes on another machine.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from rollmill.pipeline.engines import devices
from rollmill.pipeline.engines.allocation import TRAINER, Copies, Demand, allocate
from rollmill.pipeline.engines.base import LaunchPlan
from rollmill.pipeline.engines.devices import HOST_MEMORY, GpuInventory
from rollmill.pipeline.engines.placement import may_share, server_identity
from rollmill.pipeline.models import gpus
from rollmill.pipeline.models.identity import PinnedModel, resolve_model
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.recipe.server_args import TENSOR_PARALLEL, ServerArgs
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.run.gpu_demands import ExpectedWork, model_demand, trainer_demand

Roles = Mapping[str, EngineSettings]


@dataclass(frozen=True)
class GpuPlan:
    train: TrainSettings | None = None
    placed: Mapping[str, dict[str, object]] = field(default_factory=dict)
    """By role, the settings that change."""
    text: str = ""

    def engines(self, roles: Roles) -> dict[str, EngineSettings]:
        return {role: own.model_copy(update=self.placed.get(role)) for role, own in roles.items()}

    def applied_to(self, recipe: Recipe) -> Recipe:
        roles = self.engines({role: getattr(recipe, role) for role in self.placed})
        return recipe.model_copy(update={**roles, "train": self.train or recipe.train})


def plan_gpus(
    recipe: Recipe,
    roles: Roles,
    trained: Callable[[], PinnedModel] | None,
    work: Callable[[], ExpectedWork],
    policy_plan: Callable[[], LaunchPlan],
) -> GpuPlan:
    """Of the `roles` and the `trained` model on this machine. Only a choice needs the callables."""
    roles = {role: own for role, own in roles.items() if _may_use_a_gpu(own)}
    wanted = recipe.train.all_devices if trained else []
    wanted = [name for name in wanted if name.startswith(("auto", "cuda"))]
    if not (roles or wanted):
        return GpuPlan()
    names_gpus = any(map(devices.is_placed, roles.values())) or bool({*wanted} - {"auto"})
    if (inventory := devices.take_inventory(may_renumber=not names_gpus)) is None:
        return GpuPlan()
    if not inventory.free:
        note = "What the recipe does not place goes on the first GPU."
        return GpuPlan(text=". ".join([*_left_out_lines(inventory, set()), note]))
    # Without CUDA, the device checks give the error.
    roles = {r: own for r, own in roles.items() if devices.gpu_ids_of_engine(own) != [HOST_MEMORY]}
    trained = trained if wanted and devices.has_cuda() else None
    if not (roles or trained):
        return GpuPlan()
    return _Planner(recipe, inventory, cache(work)).plan(roles, trained, cache(policy_plan))


def with_parallelism(settings: TrainSettings, shards: int) -> TrainSettings:
    if settings.parallel != "auto":
        return settings
    return settings.model_copy(update={"parallel": "fsdp" if shards > 1 else "ddp"})


def _may_use_a_gpu(settings: EngineSettings) -> bool:
    if settings.traits.in_process:
        return settings.device.startswith(("auto", "cuda"))
    return settings.starts_vllm


class _Planner:
    def __init__(
        self, recipe: Recipe, inventory: GpuInventory, work: Callable[[], ExpectedWork]
    ) -> None:
        self._recipe, self._inventory, self._work = recipe, inventory, work
        self._has_choice = len(inventory.visible) > 1
        self._model = cache(resolve_model)

    def plan(
        self,
        roles: Roles,
        trained: Callable[[], PinnedModel] | None,
        policy_plan: Callable[[], LaunchPlan],
    ) -> GpuPlan:
        recipe, groups = self._recipe, self._by_host(roles, policy_plan)
        demands = {host: self._model_demand(group) for host, group in groups.items()}
        if trained:
            demands[TRAINER] = self._trainer_demand(trained)
        take_turns = recipe.take_turns
        if take_turns is None and not recipe.max_staleness:
            take_turns = True
        elif take_turns is None and any(demand.given for demand in demands.values()):
            take_turns = False
        copies = allocate(demands, self._inventory.free, take_turns=take_turns if roles else False)
        train = self._placed_trainer(demands[TRAINER], copies[TRAINER]) if trained else recipe.train
        text = self._describe(groups, train, copies)
        if not self._has_choice:
            return GpuPlan(text=text)
        placed = {
            role: self._placed_model(settings, copies[host])
            for host, group in groups.items()
            for role, settings in group.items()
            if not devices.is_placed(settings)
        }
        return GpuPlan(train, placed, text)

    def _by_host(
        self, roles: Roles, policy_plan: Callable[[], LaunchPlan]
    ) -> dict[str, dict[str, EngineSettings]]:
        """Roles that can use the same servers are placed together."""

        def identity(own: EngineSettings) -> object:
            parallel = ServerArgs(own.server.args).value(TENSOR_PARALLEL)
            return server_identity(own, self._model(own.model, own.revision)), parallel

        def can_share(host: str, role: str) -> bool:
            first, own = roles[host], roles[role]
            return (
                (first.starts_vllm and own.starts_vllm)
                and (not devices.is_placed(own) or _given(own) == _given(first))
                and identity(first) == identity(own)
                and may_share(host, role, policy_plan())
            )

        groups: dict[str, dict[str, EngineSettings]] = {}
        for role in sorted(roles, key=lambda role: (role != "policy", role)):
            host = next((host for host in groups if can_share(host, role)), role)
            groups.setdefault(host, {})[role] = roles[role]
        return groups

    def _model_demand(self, group: dict[str, EngineSettings]) -> Demand:
        first, inventory, demand = next(iter(group.values())), self._inventory, Demand()
        if self._has_choice:
            model, available = self._model(first.model, first.revision), len(inventory.free)
            demand = model_demand(group, model, self._work(), inventory.memory, available)
        return replace(demand, given=_given(first))

    def _trainer_demand(self, model: Callable[[], PinnedModel]) -> Demand:
        names, inventory = self._recipe.train.all_devices, self._inventory
        given, memory = None, inventory.memory
        if names != ["auto"]:
            given = [[devices.gpu_id_of_device(name)] for name in names]
            known = filter(None, map(gpus.gpu_of_device, names))
            memory = min((gpu.memory for gpu in known), default=memory)
        if not self._has_choice:
            return Demand(given=given)
        available = len(given or inventory.free)
        demand = trainer_demand(self._recipe, model(), self._work(), memory, available)
        return replace(demand, given=given)

    def _device(self, gpu_id: str) -> str:
        return f"cuda:{self._inventory.visible.index(gpu_id)}"

    def _placed_model(self, settings: EngineSettings, copies: Copies) -> dict[str, object]:
        if settings.traits.in_process:
            return {"device": self._device(copies[0][0])}
        return {"server": settings.server.model_copy(update={"gpus": [*map(",".join, copies)]})}

    def _placed_trainer(self, demand: Demand, copies: Copies) -> TrainSettings:
        settings = with_parallelism(self._recipe.train, demand.least)
        if demand.given:
            return settings
        names = [self._device(gpu_id) for [gpu_id] in copies]
        return settings.model_copy(update={"devices": names} if names[1:] else {"device": names[0]})

    def _describe(
        self, groups: Mapping[str, Roles], train: TrainSettings, copies: Mapping[str, Copies]
    ) -> str:
        inventory, lines = self._inventory, []
        ids = {name: [gpu_id for copy in own for gpu_id in copy] for name, own in copies.items()}
        for host, group in groups.items():
            count, width, what = len(copies[host]), len(copies[host][0]), "embedded"
            if group[host].starts_vllm:
                what = f"{count} vLLM server{'s' * (count > 1)}"
                what += f" of {width} GPUs" * (width > 1)
            lines.append(f"{' and '.join(group)}: {what}, on {_listed(ids[host])}")
        if own := ids.get(TRAINER):
            what = train.parallel.upper() if own[1:] else "one process"
            lines.append(f"trainer: {what}, on {_listed(own)}")
            turns = self._recipe.take_turns
            if turns or (turns is None and any({*own} & {*ids[host]} for host in groups)):
                lines += ["Sampling and training take turns."] * bool(groups)
            elif groups and self._recipe.max_staleness:
                lines.append("Sampling and training overlap.")
        used = {gpu_id for own in ids.values() for gpu_id in own}
        if spare := [gpu_id for gpu_id in inventory.free if gpu_id not in used]:
            lines.append(f"Not needed: {_listed(spare)}")
        lines += _left_out_lines(inventory, used)
        return "\n  ".join([f"Plan for this machine ({inventory.description}):", *lines])


def _given(settings: EngineSettings) -> Copies | None:
    return devices.gpu_ids_by_copy(settings) if devices.is_placed(settings) else None


def _left_out_lines(inventory: GpuInventory, used: set[str]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for gpu_id, reason in inventory.left_out.items():
        if gpu_id not in used:
            by_reason.setdefault(reason, []).append(gpu_id)
    return [f"{reason}: {_listed(own)}" for reason, own in by_reason.items()]


def _listed(gpu_ids: Iterable[str]) -> str:
    names = list(dict.fromkeys(gpu_ids))
    return f"GPU{'s' * (len(names) > 1)} {', '.join(names)}"
