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
from rollmill.pipeline.models.memory import ServingMemory, serving_memory
from rollmill.pipeline.recipe.server_args import (
    CONTEXT,
    MEMORY_SHARE,
    PIPELINE_PARALLEL,
    TENSOR_PARALLEL,
    ServerArgs,
)

_TO_SHARE = 0.9
_KEPT_BY_AN_IDLE_TRAINER = 0.05  # its CUDA context
_OF_A_LONE_SERVER = 0.92  # vLLM's default
# Roles may differ in these and still use one server, as they do not change what a model answers.
_ABOUT_CAPACITY = {
    *(CONTEXT, MEMORY_SHARE, "--max-num-seqs", "--max-num-batched-tokens", "--enforce-eager"),
    *("--enable-chunked-prefill", "--enable-prefix-caching", "--enable-sleep-mode"),
    *("--enable-lora", "--max-loras", "--max-lora-rank", "--max-cpu-loras"),
}
# With one of these, a model may take less of its share than its config says.
_SAVES_MEMORY = (
    *("--quantization", "--cpu-offload", "--offload", "--kv-cache", "--hf-", "--load-format"),
    *("--num-gpu-blocks", "--language-model-only", "--enable-expert-parallel", "-ep"),
    *("--prefill-context",),
)


@dataclass
class _Copy:
    """Of one role's model, on one GPU."""

    role: str
    model: str
    is_server: bool
    memory: ServingMemory | None
    asked_share: float | None
    share: float = 0

    def __str__(self) -> str:
        assert self.memory is not None
        return (
            f"the {self.role} ({self.model}) needs {gib(self.memory.weights)} for its weights"
            + f" and {gib(self.memory.cache)} for its longest sequence" * self.is_server
        )


class Placement:
    """`needs` is the policy's plan."""

    def __init__(
        self,
        engines: Mapping[str, Engine],
        needs: LaunchPlan,
        trainer_cards: Collection[str],
        *,
        takes_turns: bool,
    ) -> None:
        self._engines = {role: own for role, own in engines.items() if isinstance(own, TokenEngine)}
        self._needs, self._trainer_cards, self._takes_turns = needs, trainer_cards, takes_turns
        self.hosts: dict[str, str] = {}
        """For each role that needs a vLLM of ours, the role whose servers it uses."""
        self.server_args: dict[str, list[str]] = {}
        """By host."""
        self.shares: dict[str, dict[str, float]] = defaultdict(dict)
        """By host, its part of each GPU that it does not have to itself."""
        self._copies: dict[str, list[_Copy]] = defaultdict(list)
        for role in sorted(self._engines, key=lambda role: (role != "policy", role)):
            if devices.starts_vllm(self._engines[role].settings):
                self._find_host(role)
        for role, engine in self._engines.items():
            if self.hosts.get(role, role) == role:
                for card in devices.gpu_ids_of_engine(engine.settings):
                    self._copies[card].append(self._copy(role, card))
        for card in self._copies:
            self._divide(card)

    def refuse_what_does_not_fit(self) -> None:
        for role in self.hosts:
            devices.refuse_too_few_gpus(role, self._engines[role].settings)
        for card, copies in self._copies.items():
            asking = [copy for copy in copies if copy.asked_share]
            if sum(copy.share for copy in asking) > 1 or any(own.share <= 0 for own in copies):
                names = " and ".join(f"{copy.role}.server.args" for copy in asking)
                raise InputError(
                    f"{MEMORY_SHARE} in {names} leaves too little of GPU {card} for the "
                    f"{' and the '.join(copy.role for copy in copies)} together. "
                    "Lower it, or leave it out, and rollmill divides the memory."
                )
            if gpu := gpus.gpu_named(card):
                for copy in copies:
                    if copy.memory and copy.memory.total > copy.share * gpu.memory:
                        raise self._too_large(card, gpu, copy)

    def _find_host(self, role: str) -> None:
        own = ServerArgs(self._engines[role].settings.server.args)
        host = next((host for host in self.server_args if self._can_share(host, role)), role)
        self.hosts[role] = host
        shared = ServerArgs(self.server_args.get(host, own.words()))
        words = shared.added_to(own.words())
        if host != role:
            longest = max(shared, own, key=_length_rank)
            words = ServerArgs(words).words(without=[CONTEXT])
            words += [CONTEXT, length] if (length := longest.value(CONTEXT)) else []
        self.server_args[host] = words

    def _can_share(self, host: str, role: str) -> bool:
        if host == "policy":
            if self._needs.whole_weights:  # they replace the base model's
                return False
            # In a batch with adapters, vLLM on a CPU can give the base's requests one of them.
            if self._needs.adapter_rank and not (gpus.find_gpus() or devices.has_cuda()):
                return False
        return self._identity(host) == self._identity(role)

    def _identity(self, role: str) -> object:
        engine = self._engines[role]
        settings, args = engine.settings, ServerArgs(engine.settings.server.args)
        names = args.names - _ABOUT_CAPACITY - {TENSOR_PARALLEL}  # the GPUs tell that one
        return (
            *(engine.base, settings.dtype, settings.server.python, settings.server.env),
            [devices.gpu_ids_of_server(settings, entry) for entry in devices.gpu_sets(settings)],
            {name: args.value(name) for name in names},
        )

    def _copy(self, role: str, card: str) -> _Copy:
        engine, is_server = self._engines[role], role in self.server_args
        settings, args = engine.settings, ServerArgs(self.server_args.get(role, []))
        memory = None
        if gpus.gpu_named(card) and not any(name.startswith(_SAVES_MEMORY) for name in args.names):
            each = [
                devices.gpu_ids_of_server(settings, entry) for entry in devices.gpu_sets(settings)
            ]
            count = max((len(own) for own in each if card in own), default=1) if is_server else 1
            replicas = (
                args.gpu_count() // args.size(TENSOR_PARALLEL) // args.size(PIPELINE_PARALLEL)
            )
            takes_what_fits = CONTEXT in args.names or not is_server
            memory = serving_memory(
                engine.base,
                dtype=args.value("--dtype") or settings.dtype,
                tokens=args.context() or (1 if takes_what_fits else None),
                tensor_parallel=max(1, count // replicas),
            )
        return _Copy(role, engine.base.name, is_server, memory, args.memory_share())

    def _divide(self, card: str) -> None:
        """Each model gets what it needs, and an even part of the rest."""
        copies, trains = self._copies[card], card in self._trainer_cards
        if len(copies) == 1 and not trains:
            copies[0].share = copies[0].asked_share or _OF_A_LONE_SERVER
            return
        left = _TO_SHARE
        if trains:
            left -= _KEPT_BY_AN_IDLE_TRAINER if self._takes_turns else left / (len(copies) + 1)
        left -= sum(copy.asked_share or 0 for copy in copies)
        rest, gpu = [copy for copy in copies if not copy.asked_share], gpus.gpu_named(card)
        needs = [copy.memory.total / gpu.memory for copy in rest if copy.memory and gpu]
        if len(needs) < len(rest) or sum(needs) > left:
            needs = [0] * len(rest)
        for copy, need in zip(rest, needs, strict=True):
            copy.share = need + (left - sum(needs)) / len(rest)
        for copy in copies:
            copy.share = self.shares[copy.role][card] = copy.asked_share or copy.share

    def _too_large(self, card: str, gpu: gpus.Gpu, copy: _Copy) -> InputError:
        assert copy.memory is not None
        copies, role = self._copies[card], copy.role
        is_by_need = not any(own.asked_share or not own.memory for own in copies)
        counted = copies if is_by_need else [copy]
        room = sum(own.share for own in counted) * gpu.memory
        ways = [] if is_by_need else [f"give it more with {MEMORY_SHARE} in server.args"]
        if copy.is_server and sum(own.memory.weights for own in counted if own.memory) < room:
            ways.append(f"lower {CONTEXT} in {role}.server.args")
        if card in self._trainer_cards and not self._takes_turns:
            ways.append("set take_turns to true")
        place = f"{role}.server.gpus" if copy.is_server else f"{role}.device"
        ways.append(f"give the {role} {'other' if len(copies) > 1 else 'more'} GPUs with {place}")
        return InputError(
            f"GPU {card} ({gpu.name}, {gib(gpu.memory)}) has {gib(room)} for the "
            f"{' and the '.join(own.role for own in counted)}, and {'; '.join(map(str, counted))}. "
            f"To make it fit, {', '.join(ways)}, or choose a smaller {role}.model."
        )


def _length_rank(args: ServerArgs) -> tuple[int, int]:
    """Without the flag a server has the model's whole context, and with `auto` what fits."""
    if (length := args.context()) is not None:
        return 0, length
    return (1 if CONTEXT in args.names else 2), 0
