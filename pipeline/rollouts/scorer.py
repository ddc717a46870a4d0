"""Gets a group's verdicts from its environment, and lets no fault pass for a wrong answer."""

import asyncio
import copy
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.rewards.combined import shaped
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.envs.user_calls import timeout_message
from rollmill.pipeline.envs.user_code import describe_failure, has_own
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.rollouts.context import RolloutContext
from rollmill.pipeline.rollouts.group import Group
from rollmill.pipeline.rollouts.judge_client import GroupJudgeClient
from rollmill.pipeline.rollouts.structured import verdicts_without_fields
from rollmill.pipeline.rollouts.teacher import TEACHER_ERROR
from rollmill.pipeline.scoring.judges.client import JudgeClient, NoAnswerError, gather_or_cancel
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.pipeline.text import json_column, storable
from rollmill.schemas.records import Message, Rollout, plain_messages


async def score_rollouts(
    context: RolloutContext, group: Group, rollouts: list[Rollout], given: Mapping[str, Verdict]
) -> None:
    """Fills in the verdicts of those of the rollouts that have a reply.

    `given` has, by `rollout_id`, those that their episodes gave.
    """
    request, evaluation = group.request, group.request.evaluation
    for rollout in rollouts:
        rollout.score_kind = context.env.score_kind
    rollouts = [own for own in rollouts if own.status != TEACHER_ERROR]  # no verdict mends that
    given = {**await verdicts_without_fields(context.env, group, rollouts), **given}
    if judged := [own for own in rollouts if own.rollout_id in given]:
        alike = _by_task(group.task, judged)
        await gather_or_cancel(_add_rewards(context, *own, given) for own in alike)
    answered = [r for r in rollouts if r.completion is not None and r.rollout_id not in given]
    if context.env.score_kind == "none":
        faults = ("cut_off" if own.finish_reason == "length" else None for own in answered)
        _set_verdicts(answered, [Verdict(None, format_error=fault) for fault in faults])
    elif evaluation and evaluation.is_judged_later:
        _set_verdicts(answered, [Verdict(0.0)] * len(answered))
    elif evaluation and evaluation.opponent_replies is not None:
        await _score_against(evaluation.opponent_replies, context, group.task, answered)
    elif request.supplied and context.env.score_kind != "relative":
        alike = _by_task(group.task, answered)
        await gather_or_cancel(_score_together(context, *own) for own in alike)
    else:
        await _score_together(context, group.task, answered)


async def score_replies(
    env: Environment, task: Task, replies: list[Reply], judge_client: JudgeClient
) -> list[Verdict]:
    """The environment's verdicts, checked and shaped."""
    try:
        verdicts = await _verdicts_in_time(env, task, replies, judge_client)
        if len(verdicts) != len(replies):
            raise ValueError(f"{len(verdicts)} verdicts for {len(replies)} replies")
    except Exception as error:
        cause = first_cause(error)
        if isinstance(cause, RollmillError):  # such as the judge's key: no row could do better
            raise cause from None
        if isinstance(cause, NoAnswerError):
            return [Verdict.failed(cause.status, str(cause))] * len(replies)
        return [Verdict.failed("scorer_error", describe_failure(cause))] * len(replies)
    verdicts = list(map(checked_verdict, verdicts))
    if env.reward_terms():
        return await env.with_rewards(task, replies, verdicts, judge_client)
    return verdicts


def last_reply(
    messages: Sequence[Message], cut_off: bool = False, share: float = 0.0, prefill: str = ""
) -> Reply:
    """Without the answers that follow it where a limit ended the episode.

    Its messages are copies, since users' code may change them.
    """
    end = len(messages)
    while messages[end - 1]["role"] != "assistant":
        end -= 1
    # Most have only a role and a text, and deepcopy is slow.
    own = (dict(one) if len(one) == 2 else copy.deepcopy(one) for one in messages[:end])
    return Reply(messages[end - 1]["content"] or "", cut_off, share, prefill, tuple(own))


def first_cause(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def _by_task(task: Task, rollouts: list[Rollout]) -> list[tuple[Task, list[Rollout]]]:
    """A supplied rollout may bring its own metadata, and a scorer may read it."""
    alike = defaultdict(list)
    for rollout in rollouts:
        alike[rollout.metadata].append(rollout)
    return [(with_metadata(task, metadata), own) for metadata, own in alike.items()]


async def _add_rewards(
    context: RolloutContext, task: Task, rollouts: list[Rollout], given: Mapping[str, Verdict]
) -> None:
    _set_verdicts(rollouts, [given[own.rollout_id] for own in rollouts])
    if context.env.reward_terms() and (scored := [r for r in rollouts if r.score is not None]):
        names = [own.rollout_id for own in scored]
        replies, verdicts = (
            [_reply_of(context, task, own) for own in scored],
            [given[n] for n in names],
        )
        judge_client = _judge_client(context, scored[0], names)
        env = context.env
        # Under a schema these are the replies that miss it, and no judge can make them right.
        add = partial(shaped, env.shaping) if env.output_schema else env.with_rewards
        _set_verdicts(scored, await add(task, replies, verdicts, judge_client))


async def _score_together(context: RolloutContext, task: Task, rollouts: list[Rollout]) -> None:
    if rollouts:
        replies = [_reply_of(context, task, rollout) for rollout in rollouts]
        judge_client = _judge_client(context, rollouts[0], [own.rollout_id for own in rollouts])
        _set_verdicts(rollouts, await score_replies(context.env, task, replies, judge_client))


async def _score_against(
    opponents: Mapping[int, tuple[str, Reply]],
    context: RolloutContext,
    task: Task,
    rollouts: list[Rollout],
) -> None:
    """A relative score needs a second answer: the opponent's of the same task and number."""
    # A pair that comes twice is judged, and paid for, once.
    by_pair: dict[tuple[Reply, Reply], asyncio.Task[list[Verdict]]] = {}
    by_number = {}
    async with asyncio.TaskGroup() as judging:
        for rollout in rollouts:
            if rollout.sample_index not in opponents:
                continue
            their_id, theirs = opponents[rollout.sample_index]
            pair = _reply_of(context, task, rollout), theirs
            if pair not in by_pair:
                judge_client = _judge_client(context, rollout, [rollout.rollout_id, their_id])
                verdicts = score_replies(context.env, task, list(pair), judge_client)
                by_pair[pair] = judging.create_task(verdicts)
            by_number[rollout.sample_index] = by_pair[pair]
    alone = Verdict.failed("request_failed", "the opponent gave no answer to this task")
    judged = [by_number.get(rollout.sample_index) for rollout in rollouts]
    _set_verdicts(rollouts, [own.result()[0] if own else alone for own in judged])


def with_metadata(task: Task, column: str) -> Task:
    """The task's own values, which need not be JSON's, where the column is only their copy."""
    is_same = column == json_column(task.metadata)
    return task if is_same else replace(task, metadata=json.loads(column))


def _judge_client(context: RolloutContext, of: Rollout, rollout_ids: list[str]) -> JudgeClient:
    return GroupJudgeClient(context, of.group_id, of.round, rollout_ids)


def _reply_of(context: RolloutContext, task: Task, rollout: Rollout) -> Reply:
    """The last one, in the conversation under the task's own prompt: not primed, with no schema."""
    assert rollout.messages is not None
    messages = [*task.prompt, *plain_messages(rollout.messages[len(rollout.prompt) :])]
    share_of_limit = _tokens_of_last_turn(rollout) / context.recipe.sampling.max_tokens
    reply = last_reply(messages, rollout.finish_reason == "length", share_of_limit, rollout.prefill)
    return replace(
        reply,
        fields=json.loads(rollout.fields) if rollout.fields else None,
        token_ids=rollout.completion_token_ids,
        token_count=rollout.completion_tokens,
        rounds=(rollout.round, context.recipe.rounds),
    )


def _tokens_of_last_turn(rollout: Rollout) -> int:
    """It has a segment for each policy that sampled some of it."""
    if not rollout.segments:
        return rollout.completion_tokens or 0
    last = takewhile(lambda own: own["origin"] == "sampled", reversed(rollout.segments))
    return sum(own["length"] or 0 for own in last)


def _set_verdicts(rollouts: Sequence[Rollout], verdicts: Sequence[Verdict]) -> None:
    for rollout, verdict in zip(rollouts, verdicts, strict=True):
        rollout.status, rollout.error = verdict.status, verdict.error
        rollout.correct, rollout.score = verdict.correct, verdict.score
        rollout.reward = verdict.score if verdict.reward is None else verdict.reward
        rollout.reward_parts = json_column(verdict.reward_parts) if verdict.reward_parts else None
        rollout.given_answer = verdict.given_answer
        rollout.format_error = verdict.format_error


async def _verdicts_in_time(
    env: Environment, task: Task, replies: list[Reply], judge_client: JudgeClient
) -> list[Verdict]:
    # A judge's requests have limits of their own, and may wait out an outage.
    is_timed = has_own(env, "score_group") and not (env.roles() or env.runs_user_code)
    limit_s = env.settings.score_timeout_s * len(replies)
    try:
        async with asyncio.timeout(limit_s if is_timed else None) as limit:
            return list(await env.score_group(task, replies, judge_client))
    except TimeoutError:
        if not limit.expired():
            raise
        return [Verdict.failed("scorer_error", timeout_message(limit_s))] * len(replies)
    except SystemExit as error:
        return [Verdict.failed("scorer_error", describe_failure(error))] * len(replies)


def checked_verdict(verdict: object) -> Verdict:
    """A user's environment may return anything, and one bad value would break a whole file."""
    if not isinstance(verdict, Verdict):
        return Verdict.failed("scorer_error", f"score gave {verdict!r:.40}, not a Verdict")
    try:
        return _storable_verdict(verdict)
    except Exception as error:
        return Verdict.failed("scorer_error", f"the verdict cannot be stored: {error}")


def _storable_verdict(verdict: Verdict) -> Verdict:
    if verdict.status != "ok":
        return Verdict.failed(storable(str(verdict.status)), str(verdict.error or ""))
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
