"""Asks a judge many questions at once, and checks beforehand that it can be asked."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.scoring.judges.client import JudgeClient, JudgeRequest, NoAnswerError
from rollmill.pipeline.scoring.verdict import Reply

if TYPE_CHECKING:
    from rollmill.pipeline.recipe.fields import Recipe

_T = TypeVar("_T")


async def together(work: Iterable[Awaitable[_T]]) -> list[_T]:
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
