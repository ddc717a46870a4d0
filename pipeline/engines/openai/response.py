"""Reads a chat endpoint's reply: each choice's text or failure, and the tokens billed."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

from rollmill.pipeline import limits
from rollmill.pipeline.engines.base import Sample
from rollmill.pipeline.engines.http.errors import error_message
from rollmill.pipeline.models.tool_formats import arguments_of, tool_call
from rollmill.pipeline.text import storable
from rollmill.schemas.records import ToolCall

_ABORTED = ("abort", "error", "insufficient_system_resource")
_REASONING_FIELDS = ("reasoning", "reasoning_content")
# Signed or encrypted reasoning: OpenRouter's, LiteLLM's and Gemini's.
_OPAQUE_FIELDS = ("reasoning_details", "thinking_blocks", "extra_content")
RETURNED_FIELDS = (*_REASONING_FIELDS, *_OPAQUE_FIELDS)


def read_samples(
    reply: dict[str, Any],
    prefill: str,
    redact: Callable[[str], str],
    max_tokens: int = 2**31 - 1,
    *,
    has_tools: bool = False,
) -> list[Sample]:
    """Those that the server failed to finish have the status `request_failed`."""
    choices = reply["choices"]
    if not choices:
        raise ValueError("no choices")
    samples = [_sample(choice, prefill, has_tools) for choice in choices]
    prompt_tokens, total = _billed_tokens(reply.get("usage") or {})

    empty = [index for index, sample in enumerate(samples) if _is_empty(sample, prefill)]
    # A model may end its turn at once, which takes a token. Only a count can show that it did.
    if len(empty) < len(samples) or (total or 0) < len(samples):
        for index in empty:
            why = "an empty reply, with no sign that a token was sampled"
            samples[index] = Sample(status="request_failed", error=why, finish_reason="stop")

    lengths = [len(sample.completion or "") + 1 for sample in samples]
    counts: list[int | None] = [None] * len(samples)
    if total is not None and (reply.get("timings") or {}).get("predicted_n") == total:
        # llama.cpp counts only its first choice: the others go by that one's tokens a character.
        counts = [total]
        for sample, length in zip(samples[1:], lengths[1:], strict=True):
            is_cut = sample.finish_reason == "length"
            counts.append(max_tokens if is_cut else min(max_tokens, total * length // lengths[0]))
    elif total is not None:
        counts = list(_apportion(total, lengths))
    for sample, count in zip(samples, counts, strict=True):
        sample.prompt_tokens, sample.completion_tokens = prompt_tokens, count
        sample.error = sample.error and redact(sample.error)
    return samples


def _apportion(total: int, lengths: list[int]) -> Iterator[int]:
    """An endpoint counts a request's choices together."""
    rest = sum(lengths)
    for length in lengths:
        yield (share := total * length // rest)
        total, rest = total - share, rest - length


def _billed_tokens(usage: dict[str, Any]) -> tuple[int | None, int | None]:
    """The prompt's and the replies', with the reasoning that some providers count apart."""
    prompt, replies, total = (
        _count(usage.get(f"{part}_tokens")) for part in ("prompt", "completion", "total")
    )
    if prompt is not None and total is not None and total - prompt > (replies or 0):
        return prompt, total - prompt
    details = usage.get("completion_tokens_details") or usage
    reasoning = _count(details.get("reasoning_tokens")) or 0
    if reasoning > (replies or 0):  # so it cannot be a part of them
        return prompt, _count((replies or 0) + reasoning)
    return prompt, replies


def _count(stated: object) -> int | None:
    return stated if type(stated) is int and 0 <= stated < 2**31 else None


def _is_empty(sample: Sample, prefill: str) -> bool:
    return sample.completion == prefill and sample.finish_reason != "length"


def _sample(choice: dict[str, Any], prefill: str, has_tools: bool) -> Sample:
    finish_reason = storable(str(choice.get("finish_reason") or "stop"))
    if finish_reason in _ABORTED or choice.get("error"):
        why = (
            f"the server gave up on a reply: {error_message(choice.get('error')) or finish_reason}"
        )
        return Sample(status="request_failed", error=why, finish_reason=finish_reason)
    message = choice["message"]
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content)
    calls = [_call(call) for call in message.get("tool_calls") or ()] if has_tools else []
    is_missing = content is None and not calls and finish_reason != "length"
    if finish_reason == "content_filter" or is_missing:
        why = str(message.get("refusal") or f"no content; finish_reason {finish_reason}")
        return Sample(status="no_content", error=why, finish_reason=finish_reason)

    text = content or ""
    returned = {name: message[name] for name in _OPAQUE_FIELDS if message.get(name)}
    if field := next((name for name in _REASONING_FIELDS if message.get(name)), None):
        reasoning, returned["reasoning_in"] = message[field], field
        still_thinking = finish_reason == "length" and not text and not calls
        thinks_first = prefill.lower().startswith("<think>")
        start, resume = (prefill, "") if thinks_first else ("<think>", prefill)
        text = start + reasoning + ("" if still_thinking else f"</think>{resume}{text}")
    else:
        text = prefill + text
        lowered = text.lower()
        if "</think>" in lowered and "<think>" not in lowered:  # the template opened it
            text = "<think>" + text
    completion = "\n".join(filter(None, [text, *map(_call_text, calls)]))
    if fault := limits.reply_fault(completion):
        return Sample(status="reply_too_long", error=fault, finish_reason=finish_reason)
    prefill = prefill if text.startswith(prefill) else ""
    sample = Sample(completion=storable(completion), prefill=prefill, finish_reason=finish_reason)
    sample.provider_fields = _storable(returned) if returned else None
    sample.top_logprobs = _top_logprobs(choice)
    if calls and finish_reason != "length":
        sample.content, sample.tool_calls, sample.finish_reason = storable(text), calls, "stop"
    return sample


def _top_logprobs(choice: dict[str, Any]) -> list[tuple[str, float]]:
    """Of the first token. llama.cpp writes null for one that cannot come."""
    first = ((choice.get("logprobs") or {}).get("content") or [{}])[0]
    return [
        (storable(str(own["token"])), float(own["logprob"]))
        for own in first.get("top_logprobs") or ()
        if own["logprob"] is not None and math.isfinite(own["logprob"])
    ]


def _call(given: dict[str, Any]) -> ToolCall:
    """Its other fields are kept: Gemini, for one, wants a signature back."""
    function = given.get("function") or {}
    name, arguments = str(function.get("name") or ""), function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    call = tool_call(name, arguments)
    if arguments_of(call) is None:
        call = tool_call("", _call_text(call) if name else arguments)
    return _storable({key: own for key, own in given.items() if own and key != "index"}) | call


def _storable(fields: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(storable(json.dumps(fields, ensure_ascii=False))))


def _call_text(call: ToolCall) -> str:
    """An endpoint does not say how the model wrote it."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return f"{name}({arguments})" if name else str(arguments)
