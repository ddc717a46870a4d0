"""Gets a group's verdicts from its environment, and lets no fault pass for a wrong answer."""

import asyncio
import dataclasses
import math
from collections.abc import Sequence

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.panel import NoAnswerError, Panel
from rollmill.pipeline.envs.reward_functions import load_all
from rollmill.pipeline.envs.task import Reply, Task, Verdict
from rollmill.pipeline.envs.user_code import describe_failure
from rollmill.pipeline.errors import RollmillError


class Scorer:
    def __init__(self, env: Environment) -> None:
        self._env, self._shaping = env, load_all(env.settings.shaping)

    async def score(self, task: Task, replies: list[Reply], panel: Panel) -> list[Verdict]:
        if not replies:
            return []
        try:
            verdicts = list(await self._env.score_group(task, replies, panel))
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
            return await asyncio.to_thread(self._shaped, task, replies, verdicts)
        return verdicts

    def _shaped(
        self, task: Task, replies: Sequence[Reply], verdicts: Sequence[Verdict]
    ) -> list[Verdict]:
        shaped = []
        for reply, verdict in zip(replies, verdicts, strict=True):
            if verdict.score is not None:
                own = verdict.score if verdict.reward is None else verdict.reward
                try:
                    extra = {f.name: f.weight * f(task, reply) for f in self._shaping}
                except Exception as error:
                    verdict = Verdict.failed("scorer_error", describe_failure(error))
                else:
                    parts = (verdict.reward_parts or {"verdict": own}) | extra
                    reward = own + sum(extra.values())
                    verdict = dataclasses.replace(verdict, reward=reward, reward_parts=parts)
            shaped.append(verdict)
        return shaped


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
