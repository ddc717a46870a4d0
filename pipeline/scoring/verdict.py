"""What a scorer is shown (a reply, and its answer after the thinking), and its verdict."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rollmill.pipeline.text import storable
from rollmill.schemas.records import Message

_TAG = re.compile(r"<(/?)think>", re.IGNORECASE)


@dataclass(frozen=True)
class Reply:
    text: str
    """With any prefill, and any reasoning as `<think>…</think>`."""
    cut_off: bool = False
    share_of_limit: float = 0.0
    """The reply's length over the token limit."""
    prefill: str = ""
    """The start of `text` that the model was given."""
    messages: Sequence[Message] = field(default=(), hash=False, repr=False)
    """The whole conversation so far: the prompt, the earlier turns and this reply."""
    fields: dict[str, Any] | None = field(default=None, hash=False, repr=False)
    """The object that it gave for `env.schema`, validated."""
    token_ids: Sequence[int] | None = field(default=None, hash=False, repr=False)
    """Of all that follows the prompt, where the engine gives them."""
    token_count: int | None = field(default=None, compare=False, repr=False)
    rounds: tuple[int, int] = field(default=(0, 1), compare=False, repr=False)
    """The round that sampled it, from 0, and how many the run is to have."""


@dataclass(frozen=True)
class Verdict:
    score: float | None
    """The verdict before shaping. None with a failed `status`, or where nothing scores."""
    correct: bool | None = None
    reward: float | None = None
    """What the trainer maximises. Default: the score."""
    reward_parts: dict[str, float] | None = None
    given_answer: str | None = None
    format_error: str | None = None
    status: str = "ok"
    error: str | None = None

    def __post_init__(self) -> None:
        for name in ("given_answer", "format_error", "error"):
            if isinstance(text := getattr(self, name), str):
                object.__setattr__(self, name, storable(text))

    @classmethod
    def failed(cls, status: str, error: str) -> "Verdict":
        """No verdict was reached, which is not the same as a wrong answer."""
        return cls(score=None, status=status, error=error)


def after_thinking(text: str) -> str | None:
    """What follows the last `</think>`: all of a text with no tag, None if a block is left open."""
    start: int | None = 0
    for tag in _TAG.finditer(text):
        start = tag.end() if tag[1] else None
    return None if start is None else text[start:]
