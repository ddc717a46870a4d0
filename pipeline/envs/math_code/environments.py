"""The math, code and math-code environments, which differ only in the rows that they take."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field, PositiveFloat

from rollmill.pipeline.envs.columns.prompts import PROMPT_COLUMNS
from rollmill.pipeline.envs.math_code.code_tasks import CODE_COLUMNS, code_task, fenced, is_code
from rollmill.pipeline.envs.math_code.math_tasks import MATH_COLUMNS, math_task
from rollmill.pipeline.envs.rewards.built_in import Rubric
from rollmill.pipeline.envs.rewards.combined import Rewards, load_terms, name_apart
from rollmill.pipeline.envs.rewards.term import Term
from rollmill.pipeline.envs.row_environment import RowEnvironment, RowSettings
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.dataset_splits import Purpose
from rollmill.pipeline.inputs.decimal_marks import with_pointed_numbers
from rollmill.pipeline.inputs.rows import BadRowError, Row, read_rows
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.recipe.section import RewardTerm, Share
from rollmill.pipeline.scoring import multiple_choice
from rollmill.pipeline.scoring.code.suites import suite_from
from rollmill.pipeline.scoring.code.verifier import CodeVerifier
from rollmill.pipeline.scoring.judges.client import JudgeClient
from rollmill.pipeline.scoring.math.verifier import MathVerifier
from rollmill.pipeline.scoring.verdict import Reply, Verdict, after_thinking
from rollmill.schemas.records import Message, Rollout

if TYPE_CHECKING:
    from rollmill.pipeline.recipe.schema import Recipe


class MathCodeSettings(RowSettings):
    reward_bias: float = 0.0
    """See `reward_scaling`."""
    reward_scaling: PositiveFloat = 1.0
    """The reward is ((1 if right else -1) - `reward_bias`) * `reward_scaling`."""
    math_instruction: str = "Put your final answer in \\boxed{}."
    """Appended to a math prompt that does not say how to answer. It may be empty."""
    require_box: bool = False
    """Only a boxed answer counts, and not one that is merely stated."""
    math_timeout_s: PositiveFloat = 5
    """CPU time for one comparison of two expressions."""
    code_instruction: str = "Give your code in one ```python block."
    """Appended to a code prompt that does not say how to answer."""
    float_tolerance: float = Field(default=1e-6, ge=0)
    """The absolute or relative tolerance for a program's decimal numbers."""
    rewards: list[RewardTerm] = []
    """Rewards that decide the score beside the verifier, whose weight is 1 (`--reward`)."""
    pass_score: Share | None = None
    """With `rewards`, a completion is `correct` from this score up. Default: when the verifier and
    each reward pass."""
    fallback: str | None = Field(default=None, pattern=r"\S")
    """For math: a rubric for the completions that the verifier does not pass. One that the judge
    passes is right."""


class MathCode(RowEnvironment):
    Settings = MathCodeSettings
    settings: MathCodeSettings
    columns: ClassVar[tuple[str, ...]] = (*PROMPT_COLUMNS, *MATH_COLUMNS, *CODE_COLUMNS)
    own_tasks = "math_code.jsonl"
    kinds: ClassVar[tuple[str, ...]] = ("math", "code")

    def __init__(self, settings: MathCodeSettings) -> None:
        super().__init__(settings)
        self._math = MathVerifier(timeout_s=settings.math_timeout_s)
        self._code = CodeVerifier(
            settings.limits,
            packages=settings.packages,
            float_tolerance=settings.float_tolerance,
            unsafe_no_sandbox=settings.unsafe_no_sandbox,
        )
        terms = load_terms(settings.rewards, self.user_calls, is_single_turn=self.is_single_turn)
        self._rewards, self._fallback = Rewards(terms, settings.pass_score), None
        if settings.fallback is not None:
            if "code" in self.kinds:
                raise InputError("env.fallback is for math: no judge overrules a program's tests.")
            self._fallback = Rubric(RewardTerm(rubric=settings.fallback, name="fallback"))
        name_apart([own for own in self.reward_terms() if own not in self.shaping], self.shaping)
        if terms:
            self.score_kind = "graded"

    def task_from(self, row: Row) -> Task:
        kind = "code" if is_code(row) else "math"
        if kind not in self.kinds and (kind == "code" or row.get(*MATH_COLUMNS) is not None):
            raise BadRowError(f"it is a {kind} task, which needs the recipe {kind} or math-code")
        if kind == "math" and kind in self.kinds:
            task = math_task(row, self.settings.math_instruction)
        else:
            task, kind = code_task(row, self.settings.code_instruction), "code"
        return dataclasses.replace(task, metadata={"verifier": kind})

    def check(self, recipe: Recipe) -> None:
        if "code" not in self.kinds or not (problem := self._code.problem()):
            return
        if "math" in self.kinds:  # Only the rows can tell whether a sandbox is needed.
            in_tasks = self._has_code(self.source(), "train")
            if not (in_tasks or self._has_code(recipe.evaluation.file, "evaluate")):
                return
        raise self._code.launcher.refusal("Code tasks need", problem)

    def _has_code(self, source: Source | None, purpose: Purpose) -> bool:
        """Bad rows and unused columns are reported later, by the command that reads the tasks."""
        if source is None:
            return False
        tasks = read_rows(
            source, self._task_of, expected=self.columns, purpose=purpose, on_skip=lambda _: None
        )
        return any(task.metadata["verifier"] == "code" for task in tasks)

    def score(self, task: Task, reply: Reply) -> Verdict:
        payload = task.payload or {}
        if reply.cut_off:
            verdict = Verdict(0.0, correct=False, format_error="cut_off")
        elif "tests" in payload:
            # Earlier turns may be other problems, given as examples.
            asked = [*(turn for turn in task.prompt if turn["role"] == "system"), task.prompt[-1]]
            statement = "\n\n".join(turn["content"] for turn in asked)
            verdict = self._code.check(reply.text, suite_from(payload["tests"]), statement)
        elif picked := self._multiple_choice(task, reply):
            verdict = picked
        else:
            golds = payload.get("golds") or [task.answer or ""]
            question, boxed = self._question(task), self.settings.require_box
            verdict = self._math.check(reply.text, golds, question=question, require_box=boxed)
            if payload.get("decimal") == "," and verdict.correct is False:
                pointed = with_pointed_numbers(reply.text)  # it may write numbers as its task does
                verdict = self._math.check(pointed, golds, question=question, require_box=boxed)
        if verdict.status != "ok":
            return verdict
        return dataclasses.replace(verdict, reward=self._reward(is_right=bool(verdict.correct)))

    def _reward(self, *, is_right: bool) -> float:
        return ((1 if is_right else -1) - self.settings.reward_bias) * self.settings.reward_scaling

    def reward_terms(self) -> list[Term]:
        return [*filter(None, [self._fallback]), *self._rewards.with_fallbacks(), *self.shaping]

    async def with_rewards(
        self,
        task: Task,
        replies: list[Reply],
        verdicts: list[Verdict],
        judge_client: JudgeClient | None,
    ) -> list[Verdict]:
        if self._fallback:
            wrong = {at: replies[at] for at, own in enumerate(verdicts) if own.correct is False}
            judged = await self._fallback.values(task, wrong, judge_client)
            verdicts = [
                self._judged(own, judged[at]) if at in judged else own
                for at, own in enumerate(verdicts)
            ]
        if self._rewards.terms:
            verdicts = await self._rewards.score(task, replies, judge_client, verdicts)
        return await super().with_rewards(task, replies, verdicts, judge_client)

    def _judged(self, wrong: Verdict, judged: Verdict) -> Verdict:
        if judged.score is None:
            return wrong if judged.status == "ok" else judged
        before, after = (self._reward(is_right=own) for own in (False, judged.score == 1))
        return dataclasses.replace(
            wrong,
            score=judged.score,
            correct=judged.score == 1,
            reward=after,
            reward_parts={"verdict": before, "fallback": after - before},
        )

    def check_rows(self, rows: Sequence[Rollout]) -> None:
        if self._rewards.terms:
            self._rewards.check_rows(rows)

    def _question(self, task: Task) -> str:
        """Earlier turns may be other problems, given as examples."""
        text = task.prompt[-1]["content"] if task.prompt else ""
        text = text.removesuffix(self.settings.math_instruction)
        return with_pointed_numbers(text) if (task.payload or {}).get("decimal") == "," else text

    def _multiple_choice(self, task: Task, reply: Reply) -> Verdict | None:
        """None unless the prompt lists options, and the gold is one of them."""
        options = (
            multiple_choice.options_in_prompt(task.prompt[-1]["content"]) if task.prompt else {}
        )
        golds = (task.payload or {}).get("golds") or [task.answer or ""]
        right = [
            letter for gold in golds for letter in multiple_choice.right_letters(gold, options)
        ]
        if not right:
            return None
        failures = []

        def same(option: str, answer: str) -> bool:
            verdict = self._math.check(
                f"\\boxed{{{answer}}}", [option], question=self._question(task)
            )
            if verdict.status != "ok":
                failures.append(verdict)
            return bool(verdict.correct)

        boxed = self.settings.require_box
        verdict = multiple_choice.check(reply.text, options, right, same, require_box=boxed)
        return failures[0] if failures and not verdict.correct else verdict

    def demonstration(self, task: Task, prefill: str) -> str | Sequence[str | Message]:
        payload = task.payload or {}
        if "solution" not in payload:
            raise InputError(
                f"The task {task.id or task.prompt_hash} has no worked solution for a warm start: "
                "give it a `solution`, or set warm_start.demonstrations to 0."
            )
        reply = fenced(payload["solution"]) if "tests" in payload else str(payload["solution"])
        if reply.startswith(prefill):
            return reply
        if prefill.endswith("\\boxed{") and task.answer:
            return f"{prefill}{task.answer}}}"
        if after_thinking(prefill) is not None:
            return f"{prefill}\n{reply}"
        if "tests" in payload:
            return f"{prefill}</think>\n{reply}"
        return f"{prefill}{reply}</think>\n\\boxed{{{task.answer}}}"

    def close(self) -> None:
        self._math.close()
        self._code.close()
        self._rewards.close()
        super().close()


class Math(MathCode):
    columns: ClassVar[tuple[str, ...]] = (*PROMPT_COLUMNS, *MATH_COLUMNS)
    own_tasks = "math.jsonl"
    kinds = ("math",)


class Code(MathCode):
    columns = (*PROMPT_COLUMNS, *CODE_COLUMNS)
    own_tasks = "code.jsonl"
    kinds = ("code",)
