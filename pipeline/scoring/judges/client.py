"""How an environment asks an auxiliary model: a judge, a rewriter or a simulated user."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, TypeVar

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.schemas.records import Message

if TYPE_CHECKING:
    from rollmill.pipeline.recipe.schema import Recipe


_T = TypeVar("_T")

Role = Literal["judge", "rewriter", "simulated_user"]


@dataclass(frozen=True)
class JudgeRequest:
    role: Role
    kind: str
    """Stored with the reply: `pairwise`, `rubric`, `rewrite`, `solve`, `opening`, `turn`."""
    prompt: list[Message]
    about: tuple[int, ...] = ()
    """The replies that it shows, in the order shown, by their place in the scored list."""
    vote: int = 0
    """Tells apart requests with the same prompt; each gets its own seed."""
    lead_in: str | None = None
    """If set, the reply is the probabilities of the token that follows this prefill, or of the
    first token where the engine takes no prefill. `choices.read_choices` reads them."""


class UnreadableError(Exception):
    """Raised by the parser of an auxiliary model's reply, with what is wrong with it."""


class NoAnswerError(Exception):
    """The auxiliary model failed, or every one of its tries was unreadable."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status = status


class JudgeClient(Protocol):
    @property
    def reads_probabilities(self) -> bool:
        """Whether the recipe wants its judge's verdicts from probabilities, and not from text."""

    async def ask(self, question: JudgeRequest, read: Callable[[Reply], _T]) -> _T:
        """What `read` makes of the reply, which must be JSON-compatible, or NoAnswerError.

        An unreadable reply is asked for again. Every reply is stored, and a question that was
        answered before a resume is not paid for again.
        """


async def gather_or_cancel(work: Iterable[Awaitable[_T]]) -> list[_T]:
    """Unlike `gather`, leaves nothing running, and spending, once one part has raised."""
    tasks = [asyncio.ensure_future(part) for part in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def answer_or_failure(
    judge_client: JudgeClient, question: JudgeRequest, read: Callable[[Reply], _T]
) -> _T | NoAnswerError:
    try:
        return await judge_client.ask(question, read)
    except NoAnswerError as failure:
        return failure


def check_judge(recipe: Recipe, votes: int) -> None:
    if recipe.judge is None:
        raise InputError(
            f"The environment {recipe.env.name} needs a judge: give --judge-model, with "
            "--judge-url if a server runs it, or add a `judge:` section to the recipe."
        )
    if votes > 1 and recipe.judge.temperature == 0:
        raise InputError(
            f"At judge.temperature 0, all {votes} votes would be the same: "
            "raise judge.temperature, or set env.votes to 1."
        )
    if votes > 1 and recipe.judge.reads_probabilities:
        raise InputError(
            f"From probabilities, all {votes} votes would be the same: "
            "set env.votes to 1, or judge.verdict to text."
        )
