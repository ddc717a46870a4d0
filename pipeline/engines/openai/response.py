"""Reads a chat endpoint's reply: each choice's text or failure, and the tokens billed."""

from collections.abc import Callable, Iterator
from typing import Any

from rollmill.pipeline import limits
from rollmill.pipeline.engines.base import Sample
from rollmill.pipeline.engines.http.errors import error_message
from rollmill.pipeline.text import storable

_ABORTED = ("abort", "error", "insufficient_system_resource")


def read_samples(
    reply: dict[str, Any],
    prefill: str,
    redact: Callable[[str], str],
    max_tokens: int = 2**31 - 1,
) -> list[Sample]:
    """Those that the server failed to finish have the status `request_failed`."""
    choices = reply["choices"]
    if not choices:
        raise ValueError("no choices")
    samples = [_sample(choice, prefill) for choice in choices]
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


def _sample(choice: dict[str, Any], prefill: str) -> Sample:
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
    if finish_reason == "content_filter" or (content is None and finish_reason != "length"):
        why = str(message.get("refusal") or f"no content; finish_reason {finish_reason}")
        return Sample(status="no_content", error=why, finish_reason=finish_reason)

    text = content or ""
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        still_thinking = finish_reason == "length" and not text
        thinks_first = prefill.lower().startswith("<think>")
        start, resume = (prefill, "") if thinks_first else ("<think>", prefill)
        text = start + reasoning + ("" if still_thinking else f"</think>{resume}{text}")
    else:
        text = prefill + text
        lowered = text.lower()
        if "</think>" in lowered and "<think>" not in lowered:  # the template opened it
            text = "<think>" + text
    if fault := limits.reply_fault(text):
        return Sample(status="reply_too_long", error=fault, finish_reason=finish_reason)
    prefill = prefill if text.startswith(prefill) else ""
    return Sample(completion=storable(text), prefill=prefill, finish_reason=finish_reason)
