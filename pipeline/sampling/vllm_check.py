"""Proves from log-probabilities that a vLLM server answers with the policy that it was given.

vLLM reports success for an adapter whose module names it does not match, and samples the base.
"""

import asyncio
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.sampling.server import Server
from rollmill.pipeline.store.policies import ADAPTER_FILES, Policy
from rollmill.pipeline.store.probe import Probe, read_probe

log = logging.getLogger(__name__)

# A server may differ from the trainer by the sum of these.
_TIMES_ROUNDING, _PART_OF_CHANGE, _ALWAYS = 3, 0.1, 1e-3
_LEAST_CHANGE = 1e-5  # float32 rounds less than this


@dataclass(frozen=True)
class _Seen:
    name: str
    served: list[float]
    trained: list[float] | None = None


class PolicyCheck:
    """Of one server. Distances are root mean squares over the probe text's tokens."""

    def __init__(self, server: Server, model: str, token_ids: list[int]) -> None:
        self._server, self._model, self._tokens = server, model, token_ids
        self.base: list[float] = []
        """As the server scores the base model. Empty until `measure_base`."""
        self.needs_quiet = False
        """Other requests change its last digits, so the proof is to be repeated without them."""
        self._had_quiet = False
        self._last_whole: _Seen | None = None

    async def measure_base(self) -> None:
        """While the server holds the base model's weights."""
        self.base = self.base or await self._score(self._model)

    async def prove_adapter(self, policy: Policy, name: str) -> None:
        assert policy.folder is not None
        served, probe = await self._score(name), read_probe(policy, self._tokens)
        fault = self._unchanged(served, probe) or (self._too_far(served, probe) if probe else None)
        if fault and (bool(probe) or await asyncio.to_thread(_changes_anything, policy.folder)):
            raise self._error(
                policy,
                fault,
                "vLLM skips modules whose names it does not match. Use a newer vLLM, or train "
                "other layers (train.lora_layers) or all weights (train.weights=all).",
            )
        if not self._had_quiet:
            self.needs_quiet = await self._score(self._model) != self.base

    async def prove_in_quiet(self, policy: Policy, name: str) -> None:
        """Once is enough, since a run's adapters all have the same modules."""
        if self.needs_quiet:
            self.base = await self._score(self._model)
            self.needs_quiet, self._had_quiet = False, True
            await self.prove_adapter(policy, name)

    async def prove_weights(self, policy: Policy | None) -> None:
        """Of a whole model, or with None of the base model that took its place again."""
        served, before = await self._score(self._model), self._last_whole
        if policy is None:
            if before and served == before.served != self.base:
                raise RollmillError(f"{self._server.url} still answers as {before.name}.")
            self._last_whole = None
            return
        probe = read_probe(policy, self._tokens)
        seen = _Seen(f"policy {policy.policy_id}", served, probe.logprobs if probe else None)
        fault = self._unchanged(
            served, probe, before if before and before.name != seen.name else None
        )
        if not fault and probe and (far := self._too_far(served, probe)):
            fault = far if await self._rounds_weights_to(probe.dtype) else None
        if fault:
            raise self._error(policy, fault, "Use a newer vLLM, or --engine embedded.")
        self._last_whole = seen

    def _unchanged(
        self, served: list[float], probe: Probe | None, before: _Seen | None = None
    ) -> str | None:
        """Any change to the weights moves some digit, however small it is beside rounding."""
        rounding = _distance(self.base, probe.base_logprobs) if probe else 0
        base = _Seen("the base model", self.base, probe.base_logprobs if probe else None)
        for other in filter(None, (base, before)):
            if served == other.served and _should_differ(probe, other, rounding):
                return f"its log-probabilities are exactly those of {other.name}"
        return None

    def _too_far(self, served: list[float], probe: Probe) -> str | None:
        rounding = _distance(self.base, probe.base_logprobs)
        change = _distance(probe.logprobs, probe.base_logprobs)
        error = _distance(served, probe.logprobs)
        allowed = _TIMES_ROUNDING * rounding + _PART_OF_CHANGE * change + _ALWAYS
        figures = (
            f"its log-probabilities are {error:.2g} from the trainer's, where the base model's "
            f"are {rounding:.2g} from them and training moved them by {change:.2g}"
        )
        log.debug("Policy %s on %s: %s.", probe.policy_id, self._server.url, figures)
        return None if error <= allowed else figures

    async def _rounds_weights_to(self, dtype: str) -> bool:
        """Otherwise much of a small update is rounded away on one side, and not on the other."""
        info = await self._server.call(f"{self._server.root}/server_info")
        return f" dtype=torch.{dtype},".encode() in info and b" quantization=None," in info

    def _error(self, policy: Policy, fault: str, advice: str) -> RollmillError:
        return RollmillError(
            f"vLLM at {self._server.url} took the policy {policy.folder}, but does not answer "
            f"with it: {fault}. {advice}"
        )

    async def _score(self, model: str) -> list[float]:
        body = {"model": model, "prompt": self._tokens, "prompt_logprobs": 0, "max_tokens": 1}
        return await self._server.ask("/completions", body | {"temperature": 0}, self._read)

    def _read(self, reply: Any) -> list[float]:
        places = zip(reply["choices"][0]["prompt_logprobs"][1:], self._tokens[1:], strict=True)
        return [float(place[str(token)]["logprob"]) for place, token in places]


def _should_differ(probe: Probe | None, other: _Seen, rounding: float) -> bool:
    if probe is None or other.trained is None:
        return True
    change = _distance(probe.logprobs, other.trained)
    is_nearer = _distance(other.served, probe.logprobs) < _distance(other.served, other.trained) / 2
    return change > max(_LEAST_CHANGE, rounding / 10) and not is_nearer


def _distance(some: list[float], others: list[float]) -> float:
    return math.dist(some, others) / math.sqrt(len(some))


def _changes_anything(adapter: Path) -> bool:
    """PEFT starts the second matrix of each pair at zero."""
    from safetensors import SafetensorError, deserialize

    try:
        content = (adapter / ADAPTER_FILES[1]).read_bytes()
        tensors = deserialize(content)  # type: ignore[no-untyped-call]
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read the policy {adapter}: {error}") from error
    seconds = (tensor["data"] for name, tensor in tensors if "lora_B" in name)
    return any(data.strip(b"\x00\x80") for data in seconds)  # the bytes of 0 and of -0
