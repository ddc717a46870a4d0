"""Runs one group: prepares its task, samples its rollouts and scores them."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from rollmill.pipeline.engines.base import RequestError, Sample, SampleRequest
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.rollouts.context import RolloutContext
from rollmill.pipeline.rollouts.group import (
    UNANSWERED,
    Group,
    GroupRequest,
    rollout_id,
    task_columns,
)
from rollmill.pipeline.rollouts.judge_client import GroupJudgeClient
from rollmill.pipeline.rollouts.scorer import score_rollouts
from rollmill.pipeline.scoring.judges.client import NoAnswerError
from rollmill.schemas.records import EvalRollout, Rollout


async def run_group(
    context: RolloutContext, request: GroupRequest, on_sampled: Callable[[], None]
) -> Group:
    """`on_sampled` is called when the engine has room for another group."""
    if not request.supplied:
        return await GroupRunner(context, request).run(on_sampled)
    group = Group(request, request.task, list(request.supplied))
    if not request.keeps_verdicts:
        await score_rollouts(context, group, group.rollouts)
    return group


def with_journalled(
    request: GroupRequest, env: Environment, note_of: Callable[[str], Any]
) -> GroupRequest:
    """With the samples that were paid for before, and at the level that they were asked at."""
    level, samples = request.key.level, {}
    for place in range(request.sampling.group_size):
        if note := note_of(rollout_id(request.group_id, place)):
            level, samples[place] = note["level"], Sample(**note["sample"])
    if level != request.key.level:
        key = replace(request.key, level=level)
        request = replace(request, key=key, task=env.task(key))
    return replace(request, journalled=samples) if samples else request


class GroupRunner:
    def __init__(self, context: RolloutContext, request: GroupRequest) -> None:
        self._context, self._request = context, request
        self._engine, self._size = context.engines["policy"], request.sampling.group_size
        self._samples = dict(request.journalled)
        keys = [rollout_id(request.group_id, place) for place in self._samples]
        self._group = Group(request, request.task, journal_keys=keys)

    async def run(self, on_sampled: Callable[[], None]) -> Group:
        group, plan, key = self._group, self._request.screening, self._request.key
        await self._prepare()
        # Screening finishes a share of the groups whatever they score, to keep pass rates unbiased.
        always_finishes = plan is not None and plan.always_finishes(key.seed, key.index)
        early_sizes = plan.looks if plan and not always_finishes else ()
        for count in (*early_sizes, self._size):
            await self._sample_up_to(count)
            on_sampled()  # at the first size, as most screened groups end there
            new = self._rollouts(range(len(group.rollouts), count))
            await score_rollouts(self._context, group, new)
            group.rollouts += new
            if self._is_screened_out(always_finishes=always_finishes):
                break
        return group

    async def _prepare(self) -> None:
        request, env = self._request, self._context.env
        judge_client = GroupJudgeClient(
            self._context, request.preparation_id, request.round, recurs=bool(request.evaluation)
        )
        try:
            self._group.task = await env.prepare(request.task, request.key, judge_client)
        except NoAnswerError as error:
            skipped = Sample(status=error.status, error=str(error))
            self._samples = dict.fromkeys(range(self._size), skipped)

    async def _sample_up_to(self, count: int) -> None:
        """An engine may give fewer samples than it was asked for."""
        while spans := list(self._missing_spans(count)):
            if len(spans) == 1:
                await self._sample(spans[0])
                continue
            async with asyncio.TaskGroup() as requests:
                for span in spans:
                    requests.create_task(self._sample(span))

    def _missing_spans(self, count: int) -> Iterator[range]:
        """One request each: neighbouring places that have the same prompt."""
        most = self._engine.max_samples_per_request(self._request.sampling)
        primed, start = self._primed_place, 0
        while start < count:
            limit = min(start + most, count, primed if primed and start < primed else count)
            end = start
            while end < limit and end not in self._samples:
                end += 1
            if end > start:
                yield range(start, end)
            start = max(end, start + 1)

    async def _sample(self, span: range) -> None:
        context, request, task = self._context, self._request, self._group.task
        key, sampling = request.key, request.sampling
        seed = stable_seed(sampling.seed, key.split, key.index, request.seed_stream) + span.start
        primed_prompt = task.primed_prompt if span.start == self._primed_place else None
        started = time.monotonic()
        try:
            asked = SampleRequest(primed_prompt or task.prompt, sampling, len(span), seed)
            samples = await context.budget.sample(self._engine, asked)
        except RequestError as error:
            samples = [Sample(status=error.status, error=str(error)) for _ in span]
            for failed in samples:
                failed.stamp(self._engine.policy)
        latency_s = time.monotonic() - started
        is_stored_at_once = len(samples) == self._size and context.env.scores_at_once
        for place, sample in zip(span, samples, strict=False):
            sample.latency_s = latency_s
            self._samples[place] = sample
            if not is_stored_at_once and sample.status not in UNANSWERED:
                self._group.journal_keys.append(name := rollout_id(request.group_id, place))
                context.journal.hold(name, {"level": key.level, "sample": vars(sample)})

    def _rollouts(self, places: range) -> list[Rollout]:
        request, task = self._request, self._group.task
        numbers = request.evaluation.sample_indices if request.evaluation else range(self._size)
        shared, rollouts = self._shared_columns(), []
        for place in places:
            rollouts.append(rollout := shared.with_columns(self._samples[place].columns()))
            rollout.rollout_id = rollout_id(request.group_id, place)
            rollout.sample_index = numbers[place]
        if task.primed_prompt and self._primed_place in places:
            rollouts[-1].prompt, rollouts[-1].variant = task.primed_prompt, "primed"
        return rollouts

    def _shared_columns(self) -> Rollout:
        """Those that the engine decides come from `Sample`, and the verdict's from the scorer."""
        request, task, engine = self._request, self._group.task, self._engine
        shared = Rollout(
            **task_columns(self._context.run_id, self._context.env, task),
            rollout_id="",
            sample_index=0,
            group_id=request.group_id,
            group_size=self._size,
            task_index=request.key.index,
            round=request.round,
            prompt=task.prompt,
            engine=engine.settings.engine,
            model=engine.settings.model,
            tokenizer_hash=engine.tokenizer_hash,
            temperature=request.sampling.exact_temperature,
            top_p=request.sampling.exact_top_p,
            top_k=request.sampling.top_k,
        )
        if (evaluation := request.evaluation) is None:
            return shared
        return EvalRollout(
            **vars(shared),
            eval_id=evaluation.eval_id,
            eval_set=evaluation.eval_set,
            opponent_policy_id=evaluation.opponent_policy_id,
        )

    @property
    def _primed_place(self) -> int | None:
        """That of the answer to the task's `primed_prompt`, which would bias an evaluation."""
        is_primed = self._group.task.primed_prompt and not self._request.evaluation
        return self._size - 1 if is_primed and self._size > 1 else None

    def _is_screened_out(self, *, always_finishes: bool) -> bool:
        """Marks the rollouts of a group that screening stops, or would have stopped."""
        plan, rollouts = self._request.screening, self._group.rollouts
        if plan is None:
            return False
        scores = [rollout.score for rollout in rollouts]
        may_stop = len(self._samples) == len(rollouts)  # no later sample is paid for
        stops = may_stop and not always_finishes and plan.stops_at(scores)
        is_unanswered = may_stop and not self._group.answered
        if stops or always_finishes or is_unanswered:
            for rollout in rollouts:
                rollout.group_size = len(rollouts)
                rollout.inclusion_probability = plan.inclusion_probability(scores)
                rollout.drop_reason = "screened_out" if stops else None
        return stops or is_unanswered
