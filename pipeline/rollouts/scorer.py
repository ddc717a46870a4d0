"""Gets a group's verdicts from its environment, and lets no fault pass for a wrong answer."""

import asyncio
import dataclasses
import math
from functools import partial

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.envs.user_calls import UserCodeError, timeout_message
from rollmill.pipeline.envs.user_code import describe_failure, has_own
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.scoring.judges.client import JudgeClient, NoAnswerError
from rollmill.pipeline.scoring.verdict import Reply, Verdict


class Scorer:
    def __init__(self, env: Environment) -> None:
        self._env, self._shaping = env, env.shaping
        # A judge's requests have limits of their own, and may wait out an outage.
        self._is_timed = has_own(env, "score_group") and not (env.roles() or env.runs_user_code)

    async def score(
        self, task: Task, replies: list[Reply], judge_client: JudgeClient
    ) -> list[Verdict]:
        if not replies:
            return []
        try:
            verdicts = await self._verdicts(task, replies, judge_client)
            if len(verdicts) != len(replies):
                raise ValueError(f"{len(verdicts)} verdicts for {len(replies)} replies")
        except Exception as error:
            cause = first_cause(error)
            if isinstance(cause, RollmillError):  # such as the judge's key: no row could do better
                raise cause from None
            if isinstance(cause, NoAnswerError):
                return [Verdict.failed(cause.status, str(cause))] * len(replies)
            return [Verdict.failed("scorer_error", describe_failure(cause))] * len(replies)
        distinct = {id(verdict): verdict for verdict in verdicts}
        checked = {key: _checked(verdict) for key, verdict in distinct.items()}
        verdicts = [checked[id(verdict)] for verdict in verdicts]
        if self._shaping:
            return await asyncio.gather(*map(partial(self._shaped, task), replies, verdicts))
        return verdicts

    async def _verdicts(
        self, task: Task, replies: list[Reply], judge_client: JudgeClient
    ) -> list[Verdict]:
        limit_s = self._env.settings.score_timeout_s * len(replies)
        try:
            async with asyncio.timeout(limit_s if self._is_timed else None) as limit:
                return list(await self._env.score_group(task, replies, judge_client))
        except TimeoutError:
            if not limit.expired():
                raise
            return [Verdict.failed("scorer_error", timeout_message(limit_s))] * len(replies)
        except SystemExit as error:
            return [Verdict.failed("scorer_error", describe_failure(error))] * len(replies)

    async def _shaped(self, task: Task, reply: Reply, verdict: Verdict) -> Verdict:
        if verdict.score is None:
            return verdict
        own = verdict.score if verdict.reward is None else verdict.reward
        try:
            extra = await self._env.user_calls.run(
                lambda: {f.name: f.weight * f(task, reply) for f in self._shaping}, task
            )
        except UserCodeError as error:
            return Verdict.failed("scorer_error", str(error))
        parts = (verdict.reward_parts or {"verdict": own}) | extra
        return dataclasses.replace(verdict, reward=own + sum(extra.values()), reward_parts=parts)


def first_cause(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def _checked(verdict: object) -> Verdict:
    """A user's environment may return anything, and one bad value would break a whole file."""
    if not isinstance(verdict, Verdict):
        return Verdict.failed("scorer_error", f"score gave {verdict!r:.40}, not a Verdict")
    if verdict.status != "ok":
        return Verdict.failed(str(verdict.status), str(verdict.error or ""))
    try:
        score = float(verdict.score)  # type: ignore[arg-type]
        reward = score if verdict.reward is None else float(verdict.reward)
        parts = verdict.reward_parts and {str(k): float(v) for k, v in verdict.reward_parts.items()}
    except (TypeError, ValueError, AttributeError):
        score = reward = math.nan
    if not math.isfinite(score + reward):
        return Verdict.failed("scorer_error", "the verdict's score or reward is not a number")
    given, fault = verdict.given_answer, verdict.format_error
    return Verdict(
        score,
        None if verdict.correct is None else bool(verdict.correct),
        reward,
        parts,
        None if given is None else str(given),
        None if fault is None else str(fault),
    )
