"""The infinite-math environment: generated problems, and a shaped reward."""

from __future__ import annotations

import asyncio
import logging
import re
from math import fsum
from typing import TYPE_CHECKING, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.infinite_math.levels import LEVELS, draw_problem
from rollmill.pipeline.envs.infinite_math.stories import as_story
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import EnvSettings, RecipeSection
from rollmill.pipeline.scoring.judges.client import JudgeClient, NoAnswerError, Role
from rollmill.pipeline.scoring.math.extraction import last_box
from rollmill.pipeline.scoring.math.verifier import MathVerifier
from rollmill.pipeline.scoring.verdict import Reply, Verdict, after_thinking
from rollmill.pipeline.text import shortened

if TYPE_CHECKING:
    from rollmill.pipeline.recipe.schema import Recipe


_THINK_OPENS = re.compile(r"\s*<think>", re.IGNORECASE)
_THINK_CLOSES = re.compile(r"</think>", re.IGNORECASE)

log = logging.getLogger(__name__)

_RULES = r"Reason inside <think></think>, then give the fully worked-out answer in \boxed{}."
_BOX = r"\boxed{"
_LONGEST_SHOWN = 200


class RewardSettings(RecipeSection):
    """Shaping changes what the trainer maximises, never the verdict."""

    right: float = 1.0
    """The reward for a correct answer."""
    wrong: float = -0.5
    """The reward for any other. It must be below `right` minus `length_penalty`."""
    thinking: float = 0.2
    """Added for a closed think block that is not empty."""
    box: float = 0.2
    """Added for a box after the thinking."""
    length_penalty: NonNegativeFloat = 1.0
    """Subtracted from a correct answer that reaches the token limit."""
    length_penalty_from: float = Field(default=0.6, ge=0, lt=1)
    """The share of the token limit from which that penalty grows linearly."""

    @model_validator(mode="after")
    def _right_beats_wrong(self) -> Self:
        if self.right - self.length_penalty <= self.wrong:
            raise ValueError(
                "right minus length_penalty must be above wrong, or a long right answer would "
                "earn no more than a wrong one"
            )
        return self


class InfiniteMathSettings(EnvSettings):
    reward: RewardSettings = RewardSettings()
    """The parts of the reward."""
    eval_share: float = Field(default=0.05, gt=0, lt=1)
    """The share of all problems that is held out, by a hash of each one's text."""
    rewrite: bool = False
    """The `rewriter` retells each problem as a word problem."""
    rewrite_tries: PositiveInt = 3
    """Retellings tried before the plain problem is used."""
    timeout_s: PositiveFloat = 5
    """The CPU time that the verifier may take over one answer."""


class InfiniteMath(Environment):
    Settings = InfiniteMathSettings
    settings: InfiniteMathSettings
    levels = len(LEVELS)

    def __init__(self, settings: InfiniteMathSettings) -> None:
        super().__init__(settings)
        self._verifier = MathVerifier(timeout_s=settings.timeout_s)
        self._warned_of_rewriter = False

    def task(self, key: TaskKey) -> Task:
        assert key.level is not None
        rng = key.rng()
        kind = rng.choice(LEVELS[key.level])
        problem = draw_problem(kind, rng, key.split, self.settings.eval_share)
        return Task(
            prompt=[{"role": "user", "content": f"{_RULES}\n\n{problem.text}\n{problem.form}"}],
            answer=problem.answer,
            level=key.level,
            metadata={"kind": kind.__name__, "problem": problem.text},
        )

    def score(self, task: Task, reply: Reply) -> Verdict:
        assert task.answer is not None
        box = last_box(after_thinking(reply.text) or "")
        if reply.cut_off:
            correct, fault = False, "cut_off"
        else:
            verdict = self._verifier.check(
                reply.text,
                [task.answer],
                question=task.prompt[-1]["content"] if task.prompt else "",
                require_box=True,
                require_worked_out=True,
            )
            if verdict.status != "ok":
                return verdict
            correct, fault = bool(verdict.correct), verdict.format_error or ""
        parts = _reward_parts(self.settings.reward, reply, correct=correct, boxed=bool(box))
        return Verdict(
            float(correct),
            correct=correct,
            reward=fsum(parts.values()),
            reward_parts=parts,
            given_answer=shortened(box, _LONGEST_SHOWN) if box else None,
            format_error=fault or None,
        )

    async def prepare(self, task: Task, key: TaskKey, judge_client: JudgeClient) -> Task:
        if not self.settings.rewrite:
            return task

        async def is_right(box: str) -> bool:
            verdict = await asyncio.to_thread(self._guarded_score, task, Reply(f"{_BOX}{box}}}"))
            return bool(verdict.correct)

        try:
            return await as_story(task, judge_client, self.settings.rewrite_tries, is_right)
        except NoAnswerError as error:
            if not self._warned_of_rewriter:
                self._warned_of_rewriter = True
                log.warning("Plain problems are used where the rewriter gives no answer: %s", error)
            return task

    def roles(self) -> set[Role]:
        return {"rewriter"} if self.settings.rewrite else set()

    def check(self, recipe: Recipe) -> None:
        if self.settings.rewrite and recipe.rewriter is None:
            raise InputError(
                "env.rewrite needs a `rewriter:` section in the recipe, with the engine and the "
                "model that write the stories."
            )

    def close(self) -> None:
        self._verifier.close()

    def demonstration(self, task: Task, prefill: str) -> str:
        if prefill.rstrip().endswith(_BOX):
            return f"{prefill}{task.answer}}}"
        opening = prefill or "<think>"
        if after_thinking(opening) is None:
            opening += f"Working it out gives ${task.answer}$.</think>"
        return f"{opening}{_BOX}{task.answer}}}"


def _reward_parts(
    settings: RewardSettings, reply: Reply, *, correct: bool, boxed: bool
) -> dict[str, float]:
    start = settings.length_penalty_from
    overrun = min(1.0, (reply.share_of_limit - start) / (1 - start))
    return {
        "answer": settings.right if correct else settings.wrong,
        "thinking": settings.thinking if _has_thought(reply.text) else 0.0,
        "box": settings.box if boxed else 0.0,
        "length": -settings.length_penalty * overrun if correct and overrun > 0 else 0.0,
    }


def _has_thought(text: str) -> bool:
    opens, closes = _THINK_OPENS.match(text), _THINK_CLOSES.search(text)
    return bool(opens and closes and text[opens.end() : closes.start()].strip())
