"""The requests and responses of vLLM's /completions and /models."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field

from rollmill.pipeline.engines.base import SampleRequest
from rollmill.pipeline.engines.http.client import Server
from rollmill.pipeline.engines.replies import Choice
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.token_sequence import TokenSequence
from rollmill.pipeline.recipe.engine import SamplingSettings

# Under top-k 1 the chosen token has probability 1 after processing, and less before it.
PROBE = SampleRequest([], SamplingSettings(temperature=1.0, top_k=1, max_tokens=4), 1, 0)
# Nonsense, since a model can be quite sure of how a chat reply begins.
PROBE_PROMPT = [71, 200, 33, 154, 90, 121]
_MOST_ROUNDING = 1e-3


def sampling_fields(request: SampleRequest) -> dict[str, Any]:
    sampling = request.sampling
    return {
        "n": request.count,
        "seed": request.seed,
        "logprobs": request.top_tokens,
        # As text, two tokens that read alike would be one entry.
        **({"return_tokens_as_token_ids": True} if request.top_tokens else {}),
        "return_token_ids": True,
        # All are given, or the model's generation config would fill them in unseen.
        "temperature": sampling.exact_temperature,
        "top_p": sampling.exact_top_p,
        "top_k": sampling.top_k or -1,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
    }


class _Logprobs(BaseModel, strict=True):
    token_logprobs: list[float | None] | None = None
    top_logprobs: Any = None  # unchecked: a long reply has one for each token, and none is read


class _Choice(BaseModel, strict=True):
    index: int
    finish_reason: str | None
    token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] | None = None
    logprobs: _Logprobs | None = None


def read_choices(reply: Any, *, has_top_tokens: bool = False) -> list[Choice]:
    choices = []
    for choice in sorted(map(_Choice.model_validate, reply["choices"]), key=lambda c: c.index):
        if choice.finish_reason not in ("stop", "length"):
            raise ValueError(f"the server gave up on a reply: {choice.finish_reason}")
        if choice.token_ids is None:
            raise InputError(
                "The server returns no token ids, so it is not vLLM or is too old. "
                "--engine openai works with any compatible server."
            )
        if not choice.token_ids:
            raise ValueError("a reply with no token, not even one that ends it")
        logprobs: Any = choice.logprobs and choice.logprobs.token_logprobs
        if logprobs is None or None in logprobs or len(choice.token_ids) != len(logprobs):
            raise ValueError("not one log-probability for each token")
        top = _top_tokens(choice) if has_top_tokens else []
        choices.append((choice.token_ids, logprobs, choice.finish_reason, top))
    if not choices:
        raise ValueError("no choices")
    return choices


def cached_tokens(reply: Any) -> int | None:
    """Of the prompt. None without --enable-prompt-tokens-details."""
    match reply:
        case {"usage": {"prompt_tokens_details": {"cached_tokens": int(count)}}}:
            return count
    return None


def _top_tokens(choice: _Choice) -> list[tuple[int, float]]:
    if not choice.logprobs or not choice.logprobs.top_logprobs:
        raise ValueError("no top_logprobs")
    listed = choice.logprobs.top_logprobs[0].items()
    return [(int(name.removeprefix("token_id:")), float(value)) for name, value in listed]


def scoring_fields(given: Sequence[TokenSequence]) -> dict[str, Any]:
    """`prompt_logprobs` ignore all sampling settings. vLLM must sample a token all the same."""
    prompts = [own.prompt + own.completion for own in given]
    return {"prompt": prompts, "prompt_logprobs": 0, "max_tokens": 1}


def read_scores(reply: Any, given: Sequence[TokenSequence]) -> list[list[float]]:
    scores = []
    for choice, own in zip(sorted(reply["choices"], key=lambda c: c["index"]), given, strict=True):
        if (listed := choice.get("prompt_logprobs")) is None:
            raise InputError("The server returns no prompt_logprobs, so it cannot be a teacher.")
        places = list(zip(own.completion, listed[len(own.prompt) :], strict=True))
        scores.append([float(place[str(token)]["logprob"]) for token, place in own.trained(places)])
        if max(scores[-1], default=0) > _MOST_ROUNDING:
            raise InputError("The teacher's server returns logits: change its --logprobs-mode.")
    return scores


def logprobs_mode_of(logprobs: list[float]) -> str:
    # Tokens that tie for first place share the mass evenly.
    certain = all(abs(math.exp(-value) - round(math.exp(-value))) < 1e-5 for value in logprobs)
    return "processed" if certain else "raw"


async def served_models(server: Server) -> dict[str, Any]:
    return await server.fetch_json(
        "/models", None, lambda reply: {c["id"]: c for c in reply["data"]}
    )


async def model_info(server: Server, model: str) -> Any:
    models = await served_models(server)
    for info in models.values():
        if not info.get("parent") and model in (info["id"], info.get("root")):
            return info
    raise InputError(
        f"{server.url} does not serve {model}; it has: {', '.join(models)}. "
        "Give --model the name or folder that the server was started with."
    )
