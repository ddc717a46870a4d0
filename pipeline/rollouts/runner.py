"""Runs one group: prepares its task, runs its episodes and scores them."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rollmill.pipeline.engines.base import (
    RequestError,
    Sample,
    SampledSegment,
    SampleRequest,
    estimated_tokens,
)
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.rollouts.context import RolloutContext
from rollmill.pipeline.rollouts.episode import Conversation, EpisodeRunner, ReplayDivergedError
from rollmill.pipeline.rollouts.group import (
    UNANSWERED,
    Group,
    GroupRequest,
    rollout_id,
    task_columns,
)
from rollmill.pipeline.rollouts.judge_client import GroupJudgeClient, episode_judge_client
from rollmill.pipeline.rollouts.replay import replay_group
from rollmill.pipeline.rollouts.scorer import score_rollouts
from rollmill.pipeline.rollouts.structured import (
    read_fields,
    rejected_attempts,
    wants_another_attempt,
)
from rollmill.pipeline.rollouts.teacher import add_teacher_logprobs
from rollmill.pipeline.rollouts.transcript import (
    Ending,
    EpisodeJournal,
    Transcript,
    Turn,
    read_journal,
)
from rollmill.pipeline.scoring.judges.client import NoAnswerError
from rollmill.schemas.records import EvalRollout, Message, Metric, Rollout

log = logging.getLogger(__name__)

_RESTARTS_LOGGED = 3
_OF_THE_GROUP = (
    *("task_id", "task_hash", "metadata"),
    *("group_seq", "ladder_level", "inclusion_probability"),
)


async def run_group(
    context: RolloutContext, request: GroupRequest, on_sampled: Callable[[], None]
) -> Group:
    """`on_sampled` is called when the engine has room for another group."""
    if not request.supplied:
        return await GroupRunner(context, request).run(on_sampled)
    group = Group(request, request.task, list(request.supplied))
    if not request.keeps_verdicts:
        await score_rollouts(context, group, group.rollouts, await replay_group(context, group))
    return group


def with_journalled(
    request: GroupRequest, env: Environment, note_of: Callable[[str], Any]
) -> GroupRequest:
    """With the turns that were paid for before, and at the level that they were asked at."""
    level, transcripts = request.key.level, {}
    for place in range(request.sampling.group_size):
        asked_at, transcript = read_journal(rollout_id(request.group_id, place), note_of)
        if transcript.turns or transcript.segments:
            level, transcripts[place] = asked_at, transcript
    if level != request.key.level:
        key = replace(request.key, level=level)
        request = replace(request, key=key, task=env.task(key))
    return replace(request, journalled=transcripts) if transcripts else request


class GroupRunner:
    def __init__(self, context: RolloutContext, request: GroupRequest) -> None:
        self._context, self._request = context, request
        self._engine, self._size = context.engines["policy"], request.sampling.group_size
        self._schema = context.env.output_schema
        self._asks_teacher = "teacher" in context.engines and not request.evaluation
        self._own_work = "scoring" if context.env.is_single_turn else "environment"
        """What an episode does while it is not sampled."""
        self._transcripts = dict(request.journalled)
        self._journalled = set(self._transcripts)
        # Not in the group, which a worker sends back.
        self._group = Group(
            replace(request, journalled={}) if self._journalled else request, request.task
        )
        key = request.key
        self._seed = stable_seed(request.sampling.seed, key.split, key.index, request.seed_stream)

    async def run(self, on_sampled: Callable[[], None]) -> Group:
        group, plan, key = self._group, self._request.screening, self._request.key
        await self._prepare()
        group.rollouts += (
            own.with_columns({"group_size": self._size}) for own in self._request.stored
        )
        # Screening finishes a share of the groups whatever they score, to keep pass rates unbiased.
        always_finishes = plan is not None and plan.always_finishes(key.seed, key.index)
        early_sizes = plan.looks if plan and not always_finishes else ()
        for count in (*early_sizes, self._size):
            places = range(len(group.rollouts), count)
            endings = await self._run_episodes(places)
            on_sampled()  # at the first size, as most screened groups end there
            new = self._rollouts(places)
            if self._asks_teacher:
                await add_teacher_logprobs(self._context, new)
            pairs = zip(new, endings, strict=True)
            verdicts = {own.rollout_id: ending.verdict for own, ending in pairs if ending.verdict}
            # A relative score is one against the whole group, so the stored rows get new ones.
            again = self._request.stored and self._context.env.score_kind == "relative"
            scored = [*group.rollouts, *new] if again else new
            with self._context.activity.doing("scoring", len(scored)):
                await score_rollouts(self._context, group, scored, verdicts)
            group.rollouts += new
            for place, rollout in zip(places, new, strict=True):
                group.rejected += rejected_attempts(rollout, self._transcripts[place])
            if self._is_screened_out(always_finishes=always_finishes):
                break
        for place in self._journalled:
            group.journal_keys += self._journal(place).keys(self._transcripts[place])
        return group

    async def _prepare(self) -> None:
        request, env = self._request, self._context.env
        judge_client = GroupJudgeClient(
            self._context, request.preparation_id, request.round, recurs=bool(request.evaluation)
        )
        try:
            self._group.task = await env.prepare(request.task, request.key, judge_client)
        except NoAnswerError as error:
            for place in self._journalled:
                self._group.journal_keys += self._journal(place).keys(self._transcripts[place])
            skipped = Turn(Sample(status=error.status, error=str(error)))
            failed = Transcript([skipped], ending=Ending("error"))
            self._transcripts = dict.fromkeys(range(self._size), failed)

    async def _run_episodes(self, places: range) -> list[Ending]:
        if self._context.env.is_single_turn:
            await self._sample_together(places.stop)
            if not self._context.env.enforces_schema:
                return [await self._run_episode(place) for place in places]
        # Each asks for itself, as one request for several would wait for its longest reply.
        self._journalled.update(places)
        async with asyncio.TaskGroup() as episodes:
            running = [episodes.create_task(self._run_episode(place)) for place in places]
        return [own.result() for own in running]

    async def _run_episode(self, place: int) -> Ending:
        context, request = self._context, self._request
        transcript = self._transcripts.setdefault(place, Transcript())
        name = rollout_id(request.group_id, place)
        runner = EpisodeRunner(
            context.env,
            self._group.task,
            self._prompt(place),
            transcript,
            request.sampling.max_tokens,
            episode_judge_client(context, request, name, self._sample_indices[place]),
            sample=partial(self._sample_turn, place),
            resample=partial(self._resample, place) if context.env.enforces_schema else None,
            journal=None if context.env.is_single_turn else self._journal(place),
        )
        try:
            with context.activity.doing(self._own_work):
                return await runner.run()
        except ReplayDivergedError as error:
            self._journal(place).drop(self._transcripts.pop(place))
            self._report_restart(name, str(error))
            return await self._run_episode(place)

    def _report_restart(self, name: str, cause: str) -> None:
        context, number, text = self._context, self._request.round, f"{name}: {cause}"
        note = Metric(
            run_id=context.run_id, stage="resume", round=number, name="restarted", text=text
        )
        context.journal.commit([note])
        if next(context.restarts) < _RESTARTS_LOGGED:
            log.warning(
                "Episode %s starts afresh, since its replay differs: %s. The table `metrics` lists "
                "all such episodes, as `restarted`.",
                *(name, cause),
            )

    async def _sample_turn(
        self, place: int, conversation: Conversation, transcript: Transcript, attempt: int = 0
    ) -> Sample:
        turn = conversation.turns
        seed = stable_seed(self._seed, place, turn) if turn else self._seed + place
        seed = stable_seed(seed, "attempt", attempt) if attempt else seed
        with self._context.activity.doing(self._own_work, -1):
            [sample] = await self._sample(conversation, transcript, range(place, place + 1), seed)
        if sample.prompt_token_ids:
            sample.prompt_token_ids = sample.prompt_token_ids[len(conversation.token_ids) :]
        return sample

    async def _resample(
        self, place: int, conversation: Conversation, transcript: Transcript
    ) -> None:
        env, temperature = self._context.env, self._request.sampling.temperature
        while wants_another_attempt(env, turn := transcript.turns[-1], temperature):
            rejected = [*turn.rejected, turn.sample]
            sample = await self._sample_turn(place, conversation, transcript, len(rejected))
            transcript.turns[-1] = Turn(sample, rejected=rejected)
            if sample.status not in UNANSWERED:
                self._journal(place).add_turn(transcript)

    async def _sample_together(self, count: int) -> None:
        """The replies of one-turn episodes. An engine may give fewer than it was asked for."""
        while spans := list(self._missing_spans(count)):
            if len(spans) == 1:
                await self._sample_span(spans[0])
                continue
            async with asyncio.TaskGroup() as requests:
                for span in spans:
                    requests.create_task(self._sample_span(span))

    def _missing_spans(self, count: int) -> Iterator[range]:
        """One request each: neighbouring places that have the same prompt."""
        most = self._engine.max_samples_per_request(self._request.sampling)
        primed, start = self._primed_place, len(self._request.stored)
        while start < count:
            limit = min(start + most, count, primed if primed and start < primed else count)
            end = start
            while end < limit and not (end in self._transcripts and self._transcripts[end].turns):
                end += 1
            if end > start:
                yield range(start, end)
            start = max(end, start + 1)

    async def _sample_span(self, span: range) -> None:
        opening = Conversation(self._prompt(span.start))
        samples = await self._sample(opening, Transcript(), span, self._seed + span.start)
        env = self._context.env
        is_stored_at_once = len(samples) == self._size and env.scores_at_once
        is_stored_at_once &= not (env.enforces_schema or self._asks_teacher)
        for place, sample in zip(span, samples, strict=False):
            transcript = self._transcripts.setdefault(place, Transcript())
            transcript.turns.append(Turn(sample))
            if not is_stored_at_once and sample.status not in UNANSWERED:
                self._journalled.add(place)
                self._journal(place).add_turn(transcript)

    async def _sample(
        self, conversation: Conversation, transcript: Transcript, places: range, seed: int
    ) -> list[Sample]:
        started = time.monotonic()
        try:
            asked = self._sample_request(conversation, transcript, len(places), seed)
            if self._engine.settings.traits.gives_tokens:
                asked.on_segment = lambda index, own: self._add_segment(places[index], own)
                known = ((i, self._transcripts.get(place)) for i, place in enumerate(places))
                asked.begun = {i: list(own.segments) for i, own in known if own and own.segments}
            samples = await self._context.budget.sample(self._engine, asked)
        except RequestError as error:
            samples = [Sample(status=error.status, error=str(error)) for _ in places]
            for failed in samples:
                failed.stamp(self._engine.policy)
        latency_s = time.monotonic() - started
        for sample in samples:
            sample.latency_s = latency_s
            if self._schema and not sample.tool_calls:
                await read_fields(self._context.env, self._group.task, sample)
            if self._context.env.enforces_schema and sample.logprobs_mode:
                sample.logprobs_mode = "constrained"  # so that GRPO refuses it
        return samples

    def _add_segment(self, place: int, segment: SampledSegment) -> None:
        self._journalled.add(place)
        self._journal(place).add_segment(self._transcripts.setdefault(place, Transcript()), segment)

    def _sample_request(
        self, conversation: Conversation, transcript: Transcript, count: int, seed: int
    ) -> SampleRequest:
        """For no more tokens than the episode's limits leave."""
        limits, sampling = self._context.env.settings, self._request.sampling
        most = sampling.max_tokens
        if limits.max_sampled_tokens:
            most = min(most, limits.max_sampled_tokens - conversation.sampled_tokens)
        if limits.max_episode_tokens and not self._engine.settings.traits.gives_tokens:
            most = min(most, limits.max_episode_tokens - _length(conversation, transcript))
            if most < 1:
                raise RequestError("prompt_too_long", "the prompt fills env.max_episode_tokens")
        if most < sampling.max_tokens:
            sampling = sampling.model_copy(update={"max_tokens": most})
        # Held to the schema, a reply could call no tool.
        schema = self._context.env.enforces_schema and not transcript.tools and self._schema
        return SampleRequest(
            list(conversation.messages),
            sampling,
            count,
            seed,
            tools=transcript.tools,
            history=list(conversation.token_ids),
            context_limit=limits.max_episode_tokens,
            schema=schema.asked if schema else None,
            group_id=self._request.group_id,
        )

    def _journal(self, place: int) -> EpisodeJournal:
        name, hold = rollout_id(self._request.group_id, place), self._context.journal.hold
        return EpisodeJournal(name, self._request.key.level, hold)

    def _prompt(self, place: int) -> list[Message]:
        task = self._group.task
        return self._as_asked((place == self._primed_place and task.primed_prompt) or task.prompt)

    def _as_asked(self, prompt: list[Message]) -> list[Message]:
        is_shown = self._context.env.settings.schema_in_prompt
        return self._schema.shown_in(prompt) if self._schema and is_shown else prompt

    @property
    def _sample_indices(self) -> Sequence[int]:
        evaluation = self._request.evaluation
        return evaluation.sample_indices if evaluation else range(self._size)

    def _rollouts(self, places: range) -> list[Rollout]:
        shared, rollouts = self._shared_columns(), []
        for place in places:
            prompt = self._prompt(place)
            rollouts.append(
                rollout := shared.with_columns(self._transcripts[place].columns(prompt))
            )
            rollout.rollout_id = rollout_id(self._request.group_id, place)
            rollout.sample_index = self._sample_indices[place]
            if place == self._primed_place:
                rollout.prompt, rollout.variant = prompt, "primed"
        return rollouts

    def _shared_columns(self) -> Rollout:
        """Those that the engine decides come from the transcript, the verdict's from the scorer."""
        request, task, engine = self._request, self._group.task, self._engine
        columns = task_columns(self._context.run_id, self._context.env, task)
        prompt = columns["task_prompt"] = self._as_asked(task.prompt)
        shared = Rollout(
            **columns,
            rollout_id="",
            sample_index=0,
            group_id=request.group_id,
            group_size=self._size,
            task_index=request.key.index,
            round=request.round,
            prompt=prompt,
            engine=engine.settings.engine,
            model=engine.settings.model,
            tokenizer_hash=engine.tokenizer_hash,
            temperature=request.sampling.exact_temperature,
            top_p=request.sampling.exact_top_p,
            top_k=request.sampling.top_k,
        )
        if request.stored:
            first = vars(request.stored[0])
            return shared.with_columns({name: first[name] for name in _OF_THE_GROUP})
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
        is_primed = is_primed and all(own.variant == "plain" for own in self._request.stored)
        return self._size - 1 if is_primed and self._size > 1 else None

    def _is_screened_out(self, *, always_finishes: bool) -> bool:
        """Marks the rollouts of a group that screening stops, or would have stopped."""
        plan, rollouts = self._request.screening, self._group.rollouts
        if plan is None:
            return False
        scores = [rollout.score for rollout in rollouts]
        may_stop = len(self._transcripts) == len(rollouts)  # no later sample is paid for
        stops = may_stop and not always_finishes and plan.stops_at(scores)
        is_unanswered = may_stop and not self._group.answered
        if stops or always_finishes or is_unanswered:
            for rollout in rollouts:
                rollout.group_size = len(rollouts)
                rollout.inclusion_probability = plan.inclusion_probability(scores)
                rollout.drop_reason = "screened_out" if stops else None
        return stops or is_unanswered


def _length(conversation: Conversation, transcript: Transcript) -> int:
    """On a chat endpoint: its count of the last request, and an estimate of what was added."""
    last = transcript.turns[-1] if transcript.turns else None
    if last is None or last.sample.prompt_tokens is None:
        return estimated_tokens(conversation.messages)
    return last.sample.prompt_tokens + last.sample.reply_tokens() + estimated_tokens(last.answers())
