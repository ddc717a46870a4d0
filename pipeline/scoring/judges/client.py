"""How an environment asks a model other than the policy: a judge, or a rewriter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from rollmill.pipeline.scoring.verdict import Reply
from rollmill.schemas.records import Message

_T = TypeVar("_T")

Role = Literal["judge", "rewriter"]


@dataclass(frozen=True)
class JudgeRequest:
    role: Role
    kind: str
    """Stored with the reply: `pairwise`, `rubric`, `rewrite`, `solve`."""
    prompt: list[Message]
    about: tuple[int, ...] = ()
    """The replies that it shows, in the order shown, by their place in the scored list."""
    vote: int = 0
    """Tells apart askings of the same prompt; each gets its own seed."""


class UnreadableError(Exception):
    """Raised by a reader of a helper model's reply, with what is wrong with it."""


class NoAnswerError(Exception):
    """The helper model failed, or every one of its tries was unreadable."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status = status


class JudgeClient(Protocol):
    async def ask(self, question: JudgeRequest, read: Callable[[Reply], _T]) -> _T:
        """What `read` makes of the reply, which must be JSON-compatible, or NoAnswerError.

        An unreadable reply is asked for again. Every reply is stored, and a question that was
        answered before a resume is not paid for again.
        """
