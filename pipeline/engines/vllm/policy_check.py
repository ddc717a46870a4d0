"""Verifies from log-probabilities that a vLLM server answers with the policy that it was given.

vLLM reports success for an adapter whose module names it does not match, and samples the base.
"""

import asyncio
import logging
import math
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.pipeline.engines.base import SampleRequest
from rollmill.pipeline.engines.http.client import Server
from rollmill.pipeline.engines.vllm.protocol import sampling_fields
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.models.policy import ADAPTER_FILES, Policy
from rollmill.pipeline.models.probe import Probe, read_probe, windows
from rollmill.pipeline.recipe.engine import SamplingSettings

log = logging.getLogger(__name__)

# A server may differ from the trainer by the sum of these.
_ROUNDING_FACTOR, _CHANGE_FACTOR, _ABSOLUTE_TOLERANCE = 3, 0.1, 1e-3
_MIN_CHANGE = 1e-5  # float32 rounds less than this
_TOP_LOGPROBS = 20  # the most that vLLM gives by default


@dataclass(frozen=True)
class _Scores:
    """What a server makes of the probe text."""

    last: list[float]
    """The highest log-probabilities of what follows it."""
    tokens: list[tuple[float | None, float]]
    """Each token's, if it is among the highest, and the least of those."""

    def distance(self, trained: list[float]) -> float:
        """A root mean square, over the tokens that either side has among the highest."""
        gaps = [
            expected - (least if served is None else served)
            for (served, least), expected in zip(self.tokens, trained, strict=True)
            if served is not None or expected > least
        ]
        return math.hypot(*gaps) / math.sqrt(len(gaps) or 1)


@dataclass(frozen=True)
class _ProbeResult:
    name: str
    served: _Scores
    trained: list[float] | None = None


class PolicyCheck:
    """Compares one server's log-probabilities of a probe text with the trainer's."""

    def __init__(self, server: Server, model: str, token_ids: list[int]) -> None:
        self._server, self._model, self._tokens = server, model, token_ids
        self._base = _Scores([], [])
        self.needs_idle_server = False
        """Other requests change its last digits, so the check is to be repeated without them."""
        self._verified_while_idle = False
        self._last_whole: _ProbeResult | None = None

    @property
    def knows_base(self) -> bool:
        return bool(self._base.last)

    async def measure_base(self) -> None:
        """While the server holds the base model's weights."""
        if not self.knows_base:
            self._base = await self._score(self._model)

    async def verify_adapter(self, policy: Policy, name: str) -> None:
        assert policy.folder is not None
        probe = read_probe(policy, self._tokens)
        served = await self._score(name, each_token=probe is not None)
        fault = self._unchanged(served, probe) or (self._too_far(served, probe) if probe else None)
        if fault and (bool(probe) or await asyncio.to_thread(_changes_anything, policy.folder)):
            raise self._error(
                policy,
                fault,
                "vLLM skips modules whose names it does not match. Use a newer vLLM, or train "
                "other layers (train.lora_layers) or all weights (train.weights=all).",
            )
        if not self._verified_while_idle:
            self.needs_idle_server = await self._final_logprobs(self._model) != self._base.last

    async def verify_while_idle(self, policy: Policy, name: str) -> None:
        """Once is enough, since a run's adapters all have the same modules."""
        if self.needs_idle_server:
            self._base = await self._score(self._model)
            self.needs_idle_server, self._verified_while_idle = False, True
            await self.verify_adapter(policy, name)

    async def verify_weights(self, policy: Policy | None) -> None:
        """Of a whole model, or with None of the base model that took its place again."""
        probe, before = read_probe(policy, self._tokens) if policy else None, self._last_whole
        served = await self._score(self._model, each_token=probe is not None)
        if policy is None:
            if before and served.last == before.served.last != self._base.last:
                raise RollmillError(f"{self._server.url} still answers as {before.name}.")
            self._last_whole = None
            return
        seen = _ProbeResult(f"policy {policy.policy_id}", served, probe.logprobs if probe else None)
        fault = self._unchanged(
            served, probe, before if before and before.name != seen.name else None
        )
        if not fault and probe and (far := self._too_far(served, probe)):
            fault = far if await self._rounds_weights_to(probe.dtype) else None
        if fault:
            raise self._error(policy, fault, "Use a newer vLLM, or --engine embedded.")
        self._last_whole = seen

    def _unchanged(
        self, served: _Scores, probe: Probe | None, before: _ProbeResult | None = None
    ) -> str | None:
        """Any change to the weights moves some digit, however small it is beside rounding."""
        rounding = self._base.distance(probe.base_logprobs) if probe else 0
        base = _ProbeResult("the base model", self._base, probe.base_logprobs if probe else None)
        for other in filter(None, (base, before)):
            if served.last == other.served.last and _should_differ(probe, other, rounding):
                return f"its log-probabilities are exactly those of {other.name}"
        return None

    def _too_far(self, served: _Scores, probe: Probe) -> str | None:
        rounding = self._base.distance(probe.base_logprobs)
        change = _change(probe.base_logprobs, probe.logprobs)
        error = served.distance(probe.logprobs)
        allowed = _ROUNDING_FACTOR * rounding + _CHANGE_FACTOR * change + _ABSOLUTE_TOLERANCE
        figures = (
            f"its log-probabilities are {error:.2g} from the trainer's, where the base model's "
            f"are {rounding:.2g} from them and training moved them by {change:.2g}"
        )
        log.debug("Policy %s on %s: %s.", probe.policy_id, self._server.url, figures)
        return None if error <= allowed else figures

    async def _rounds_weights_to(self, dtype: str) -> bool:
        """Otherwise much of a small update is rounded away on one side, and not on the other."""
        info = await self._server.fetch(f"{self._server.root}/server_info")
        return f" dtype=torch.{dtype},".encode() in info and b" quantization=None," in info

    def _error(self, policy: Policy, fault: str, advice: str) -> RollmillError:
        return RollmillError(
            f"vLLM at {self._server.url} took the policy {policy.folder}, but does not answer "
            f"with it: {fault}. {advice}"
        )

    async def _score(self, model: str, *, each_token: bool = True) -> _Scores:
        prompts = [part[:end] for part in windows(self._tokens) for end in range(1, len(part))]
        last = await self._final_logprobs(model)
        tops = await self._top_logprobs(model, prompts) if each_token else []
        places = zip(tops, self._tokens[1:], strict=False)
        return _Scores(last, [(top.get(token), min(top.values())) for top, token in places])

    async def _final_logprobs(self, model: str) -> list[float]:
        """One prompt, so that an idle server computes it in the same way each time."""
        [top] = await self._top_logprobs(model, [self._tokens])
        return list(top.values())

    async def _top_logprobs(self, model: str, prompts: list[list[int]]) -> list[dict[int, float]]:
        """Not `prompt_logprobs`: beside other requests, that ends a LoRA server on a CPU."""

        def read(reply: Any) -> list[dict[int, float]]:
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            return [
                _highest(choice["logprobs"]["top_logprobs"][0])
                for choice, _ in zip(choices, prompts, strict=True)
            ]

        body = sampling_fields(SampleRequest([], SamplingSettings(), 1, 0)) | {
            "model": model,
            "prompt": prompts,
            "seed": None,
            "max_tokens": 1,
            "logprobs": _TOP_LOGPROBS,
            "return_tokens_as_token_ids": True,
            "cache_salt": uuid.uuid4().hex,  # a cached prompt would be rounded otherwise
        }
        return await self._server.fetch_json("/completions", body, read)


def _highest(named: dict[str, float]) -> dict[int, float]:
    """vLLM adds the token that it sampled, however unlikely that is."""
    return {
        int(name.removeprefix("token_id:")): logprob
        for name, logprob in Counter(named).most_common(_TOP_LOGPROBS)
    }


def _should_differ(probe: Probe | None, other: _ProbeResult, rounding: float) -> bool:
    if probe is None or other.trained is None:
        return True
    is_nearer = other.served.distance(probe.logprobs) < other.served.distance(other.trained) / 2
    change = _change(other.trained, probe.logprobs)
    return change > max(_MIN_CHANGE, rounding / 10) and not is_nearer


def _change(before: list[float], after: list[float]) -> float:
    return math.dist(before, after) / math.sqrt(len(before))


def _changes_anything(adapter: Path) -> bool:
    """PEFT starts the second matrix of each pair at zero."""
    from safetensors import SafetensorError, deserialize

    try:
        content = (adapter / ADAPTER_FILES[1]).read_bytes()
        tensors = deserialize(content)  # type: ignore[no-untyped-call]
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read the policy {adapter}: {error}") from error
    lora_b = (tensor["data"] for name, tensor in tensors if "lora_B" in name)
    return any(data.strip(b"\x00\x80") for data in lora_b)  # the bytes of 0 and of -0
