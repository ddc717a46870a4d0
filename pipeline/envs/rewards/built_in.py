"""The terms that need no code: comparisons with the task's answer, and a judge with a rubric."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import replace

from rollmill.pipeline.envs.columns.cells import nested
from rollmill.pipeline.envs.columns.template import Template
from rollmill.pipeline.envs.rewards.functions import verl_ground_truth
from rollmill.pipeline.envs.rewards.term import (
    NOT_APPLICABLE,
    Replies,
    Term,
    columns_of,
    reaches,
)
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.recipe.section import RewardTerm
from rollmill.pipeline.scoring.judges.client import JudgeClient
from rollmill.pipeline.scoring.judges.prompts import request_text
from rollmill.pipeline.scoring.judges.rubric_text import (
    completion_in_rubric,
    gives_expected_value,
    judge_by_text,
)
from rollmill.pipeline.scoring.match import exact_match, normalized_match
from rollmill.pipeline.scoring.verdict import Reply, Verdict

_FROM_THE_TASK = ("answer", "prompt", "completion")


class _Verifier(Term):
    needs_answer = True

    async def values(
        self, task: Task, replies: Replies, judge_client: JudgeClient | None
    ) -> dict[int, Verdict]:
        values = await asyncio.gather(*(self._value(task, reply) for reply in replies.values()))
        return dict(zip(replies, values, strict=True))

    async def _value(self, task: Task, reply: Reply) -> Verdict:
        if (answer := _answer_of(task)) is None:
            return Verdict.failed("verifier_error", f"{self.name} needs the task's answer")
        if reply.cut_off:
            return Verdict(0.0, correct=False, format_error="cut_off")
        return await self._check(task, reply.text, _golds(answer))

    async def _check(self, task: Task, text: str, golds: list[str]) -> Verdict:
        raise NotImplementedError


class _TextMatch(_Verifier):
    def __init__(self, settings: RewardTerm, compare: Callable[[str, list[str]], Verdict]) -> None:
        super().__init__(settings)
        self._compare = compare

    async def _check(self, task: Task, text: str, golds: list[str]) -> Verdict:
        return self._compare(text, golds)


class _MathMatch(_Verifier):
    def __init__(self, settings: RewardTerm) -> None:
        from rollmill.pipeline.scoring.math.verifier import MathVerifier

        super().__init__(settings)
        self._verifier = MathVerifier()

    async def _check(self, task: Task, text: str, golds: list[str]) -> Verdict:
        question = task.prompt[-1]["content"]
        return await asyncio.to_thread(self._verifier.check, text, golds, question=question)

    def close(self) -> None:
        self._verifier.close()


BUILT_IN: dict[str, Callable[[RewardTerm], Term]] = {
    "exact_match": lambda settings: _TextMatch(settings, exact_match),
    "normalized_match": lambda settings: _TextMatch(settings, normalized_match),
    "math": _MathMatch,
}


def _answer_of(task: Task) -> str | None:
    """A run that had no such reward, and is scored again, has verl's only in its columns."""
    if task.answer is not None:
        return task.answer
    truth = verl_ground_truth(columns_of(task).get("reward_model"))
    return truth if truth is None or isinstance(truth, str) else json.dumps(truth)


def _golds(answer: str) -> list[str]:
    """Texts in a list are alternatives, as in the math environment."""
    try:
        items = nested(answer)
    except BadRowError:
        return [answer]
    is_texts = isinstance(items, list) and all(isinstance(item, str) for item in items)
    return items if is_texts and items else [answer]


class Rubric(Term):
    asks_judge = True

    def __init__(self, settings: RewardTerm) -> None:
        super().__init__(settings)
        assert settings.rubric is not None
        self._template = Template(settings.rubric, f"The rubric of the reward {self.name}")
        self._top = settings.top
        self.full_mark = 1.0
        self.columns = {name: True for name in self._template.names if name not in _FROM_THE_TASK}
        self.needs_answer = "answer" in self._template.names

    def unknown_column(self, name: str) -> str:
        return (
            f"The rubric of the reward {self.name} names the column '{name}', which the tasks "
            "lack. For a brace that is text, write {{ or }}."
        )

    async def values(
        self, task: Task, replies: Replies, judge_client: JudgeClient | None
    ) -> dict[int, Verdict]:
        if judge_client is None:  # `validate` asks no model
            return dict.fromkeys(replies, NOT_APPLICABLE)
        columns, answer = columns_of(task), _answer_of(task)
        missing = [name for name in self.columns if name not in columns]
        if missing := missing + ["answer"] * (self.needs_answer and answer is None):
            failure = Verdict.failed("scorer_error", self.unknown_column(missing[0]))
            return dict.fromkeys(replies, failure)
        completion = completion_in_rubric(self._top, judge_client)
        own = {"answer": answer, "prompt": request_text(task.prompt), "completion": completion}
        rubric = self._template.render(Row(columns | own, "the task"))
        values = await judge_by_text(rubric, self._top, task.prompt, replies, judge_client)
        if self._top and gives_expected_value(self._top, judge_client):
            return {place: self._by_nearest_mark(own, self._top) for place, own in values.items()}
        return values

    def _by_nearest_mark(self, value: Verdict, top: int) -> Verdict:
        """An expected 3.9 of 5 passes where a written 4 does."""
        if value.score is None:
            return value
        return replace(value, correct=reaches(round(value.score * top) / top, self.least_passing))
