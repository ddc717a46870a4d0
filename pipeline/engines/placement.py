"""Which roles use one vLLM, how each GPU's memory is divided, and whether the models fit."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rollmill.pipeline.engines import devices
from rollmill.pipeline.engines.base import Engine, LaunchPlan
from rollmill.pipeline.engines.token_engine import TokenEngine
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models import gpus
from rollmill.pipeline.models.gpus import gib
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.models.memory import ServingMemory, serving_memory
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.server_args import (
    CONTEXT,
    MEMORY_SHARE,
    PIPELINE_PARALLEL,
    TENSOR_PARALLEL,
    ServerArgs,
)

_SHARED_GPU_UTILIZATION = 0.9
_IDLE_TRAINER_SHARE = 0.05  # its CUDA context
_DEFAULT_UTILIZATION = 0.92  # vLLM's default
# Roles may differ in these and still use one server, as they do not change what a model answers.
_CAPACITY_FLAGS = {
    *(CONTEXT, MEMORY_SHARE, "--max-num-seqs", "--max-num-batched-tokens", "--enforce-eager"),
    *("--enable-chunked-prefill", "--enable-prefix-caching", "--enable-sleep-mode"),
    *("--enable-lora", "--max-loras", "--max-lora-rank", "--max-cpu-loras"),
}
# With one of these, a model may take less of its share than its config says.
_MEMORY_SAVING_FLAGS = (
    *("--quantization", "--cpu-offload", "--offload", "--kv-cache", "--hf-", "--load-format"),
    *("--num-gpu-blocks", "--language-model-only", "--enable-expert-parallel", "-ep"),
    *("--prefill-context",),
)


@dataclass
class _Replica:
    """One role's model, or its shard, on one GPU."""

    role: str
    model: str
    is_server: bool
    memory: ServingMemory | None
    requested_share: float | None
    share: float = 0

    def __str__(self) -> str:
        assert self.memory is not None
        return (
            f"the {self.role} ({self.model}) needs {gib(self.memory.weights)} for its weights"
            + f" and {gib(self.memory.cache)} for its longest sequence" * self.is_server
        )


class Placement:
    """Places the models that run on this machine. A role's host is the role whose vLLM it uses."""

    def __init__(
        self,
        engines: Mapping[str, Engine],
        policy_plan: LaunchPlan,
        trainer_gpu_ids: Collection[str],
        *,
        takes_turns: bool,
    ) -> None:
        self._engines = {
            role: engine for role, engine in engines.items() if isinstance(engine, TokenEngine)
        }
        self._policy_plan, self._trainer_gpu_ids, self._takes_turns = (
            policy_plan,
            trainer_gpu_ids,
            takes_turns,
        )
        self.hosts: dict[str, str] = {}
        """For each role that needs a vLLM of ours, the role whose servers it uses."""
        self.server_args: dict[str, list[str]] = {}
        """By host."""
        self.shares: dict[str, dict[str, float]] = defaultdict(dict)
        """By host, its part of each GPU that it does not have to itself."""
        self._replicas: dict[str, list[_Replica]] = defaultdict(list)
        for role in sorted(self._engines, key=lambda role: (role != "policy", role)):
            if self._engines[role].settings.starts_vllm:
                self._find_host(role)
        for role, engine in self._engines.items():
            if self.hosts.get(role, role) == role:
                for gpu_id in devices.gpu_ids_of_engine(engine.settings):
                    self._replicas[gpu_id].append(self._replica(role, gpu_id))
        for gpu_id in self._replicas:
            self._divide(gpu_id)

    def refuse_what_does_not_fit(self) -> None:
        for role in self.hosts:
            devices.refuse_too_few_gpus(role, self._engines[role].settings)
        for gpu_id, replicas in self._replicas.items():
            requesting = [replica for replica in replicas if replica.requested_share]
            if sum(r.share for r in requesting) > 1 or any(r.share <= 0 for r in replicas):
                names = " and ".join(f"{replica.role}.server.args" for replica in requesting)
                raise InputError(
                    f"{MEMORY_SHARE} in {names} leaves too little of GPU {gpu_id} for the "
                    f"{' and the '.join(replica.role for replica in replicas)} together. "
                    "Lower it, or leave it out, and rollmill divides the memory."
                )
            if gpu := gpus.gpu_named(gpu_id):
                for replica in replicas:
                    if replica.memory and replica.memory.total > replica.share * gpu.memory:
                        raise self._too_large(gpu_id, gpu, replica)

    def _find_host(self, role: str) -> None:
        args = ServerArgs(self._engines[role].settings.server.args)
        host = next((host for host in self.server_args if self._can_share(host, role)), role)
        self.hosts[role] = host
        shared = ServerArgs(self.server_args.get(host, args.words()))
        words = shared.added_to(args.words())
        if host != role:
            longest = max(shared, args, key=_length_rank)
            words = ServerArgs(words).words(without=[CONTEXT])
            words += [CONTEXT, length] if (length := longest.value(CONTEXT)) else []
        self.server_args[host] = words

    def _can_share(self, host: str, role: str) -> bool:
        is_same = self._identity(host) == self._identity(role)
        return is_same and may_share(host, role, self._policy_plan)

    def _identity(self, role: str) -> object:
        engine = self._engines[role]
        return server_identity(engine.settings, engine.base), devices.gpu_ids_by_copy(
            engine.settings
        )

    def _replica(self, role: str, gpu_id: str) -> _Replica:
        engine, is_server = self._engines[role], role in self.server_args
        settings, args = engine.settings, ServerArgs(self.server_args.get(role, []))
        memory = None
        if gpus.gpu_named(gpu_id) and not saves_memory(args):
            each = devices.gpu_ids_by_copy(settings)
            count = max((len(ids) for ids in each if gpu_id in ids), default=1) if is_server else 1
            data_parallel = (
                args.gpu_count() // args.size(TENSOR_PARALLEL) // args.size(PIPELINE_PARALLEL)
            )
            takes_what_fits = CONTEXT in args.names or not is_server
            memory = serving_memory(
                engine.base,
                dtype=args.value("--dtype") or settings.dtype,
                tokens=args.context() or (1 if takes_what_fits else None),
                tensor_parallel=max(1, count // data_parallel),
            )
        return _Replica(role, engine.base.name, is_server, memory, args.memory_share())

    def _divide(self, gpu_id: str) -> None:
        """Each model gets what it needs, and an even part of the rest."""
        replicas, trains = self._replicas[gpu_id], gpu_id in self._trainer_gpu_ids
        if len(replicas) == 1 and not trains:
            replicas[0].share = replicas[0].requested_share or _DEFAULT_UTILIZATION
            return
        left = _SHARED_GPU_UTILIZATION
        if trains:
            left -= _IDLE_TRAINER_SHARE if self._takes_turns else left / (len(replicas) + 1)
        left -= sum(replica.requested_share or 0 for replica in replicas)
        rest, gpu = (
            [replica for replica in replicas if not replica.requested_share],
            gpus.gpu_named(gpu_id),
        )
        needs = [replica.memory.total / gpu.memory for replica in rest if replica.memory and gpu]
        if len(needs) < len(rest) or sum(needs) > left:
            needs = [0] * len(rest)
        for replica, need in zip(rest, needs, strict=True):
            replica.share = need + (left - sum(needs)) / len(rest)
        for replica in replicas:
            replica.share = self.shares[replica.role][gpu_id] = (
                replica.requested_share or replica.share
            )

    def _too_large(self, gpu_id: str, gpu: gpus.Gpu, replica: _Replica) -> InputError:
        assert replica.memory is not None
        replicas, role = self._replicas[gpu_id], replica.role
        is_by_need = not any(r.requested_share or not r.memory for r in replicas)
        counted = replicas if is_by_need else [replica]
        room = sum(r.share for r in counted) * gpu.memory
        remedies = [] if is_by_need else [f"give it more with {MEMORY_SHARE} in server.args"]
        if replica.is_server and sum(r.memory.weights for r in counted if r.memory) < room:
            remedies.append(f"lower {CONTEXT} in {role}.server.args")
        if gpu_id in self._trainer_gpu_ids and not self._takes_turns:
            remedies.append("set take_turns to true")
        place = f"{role}.server.gpus" if replica.is_server else f"{role}.device"
        remedies.append(
            f"give the {role} {'other' if len(replicas) > 1 else 'more'} GPUs with {place}"
        )
        return InputError(
            f"GPU {gpu_id} ({gpu.name}, {gib(gpu.memory)}) has {gib(room)} for the "
            f"{' and the '.join(r.role for r in counted)}, and {'; '.join(map(str, counted))}. "
            f"To make it fit, {', '.join(remedies)}, or choose a smaller {role}.model."
        )


def server_identity(settings: EngineSettings, model: PinnedModel) -> object:
    """What roles must agree in to use one server, besides its GPUs."""
    args = ServerArgs(settings.server.args)
    names = args.names - _CAPACITY_FLAGS - {TENSOR_PARALLEL}  # the GPUs tell that one
    flags = {name: args.value(name) for name in names}
    return model, settings.dtype, settings.server.python, settings.server.env, flags


def may_share(host: str, role: str, policy_plan: LaunchPlan) -> bool:
    if role == "teacher" and policy_plan.teacher_rank:  # its adapter needs a slot
        return False
    if host != "policy":
        return True
    if policy_plan.whole_weights:  # they replace the base model's
        return False
    # In a batch with adapters, vLLM on a CPU can give the base's requests one of them.
    return not policy_plan.adapter_rank or devices.has_gpu()


def saves_memory(args: ServerArgs) -> bool:
    return any(name.startswith(_MEMORY_SAVING_FLAGS) for name in args.names)


def _length_rank(args: ServerArgs) -> tuple[int, int]:
    """Without the flag a server has the model's whole context, and with `auto` what fits."""
    if (length := args.context()) is not None:
        return 0, length
    return (1 if CONTEXT in args.names else 2), 0
