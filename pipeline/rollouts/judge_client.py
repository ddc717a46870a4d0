"""Asks the auxiliary models. Every reply is stored, and none is paid for twice."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rollmill.pipeline.engines.base import Engine, RequestError, Sample, SampleRequest
from rollmill.pipeline.hashing import stable_hash, stable_seed
from rollmill.pipeline.recipe.engine import AuxiliarySettings, SamplingSettings
from rollmill.pipeline.rollouts.context import JudgeReplies, RolloutContext
from rollmill.pipeline.rollouts.group import GroupRequest, group_id, rollout_id
from rollmill.pipeline.scoring.judges.choices import TOP_TOKENS, stored_reply
from rollmill.pipeline.scoring.judges.client import (
    JudgeClient,
    JudgeRequest,
    NoAnswerError,
    UnreadableError,
)
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect
from rollmill.pipeline.text import storable
from rollmill.schemas.records import Judgement, Message

_T = TypeVar("_T")

_ASK_AGAIN = "That could not be read: {cause}. Reply again, in exactly the form asked for."
_NOT_STORED = "no reply of the {role} is stored for this, and a replay asks for none"
_NO_CHOICE_ADVICE = "If it must reason first, set judge.verdict=text"
_QUOTED_CHARS = 600
_OF_UNFINISHED_GROUPS = """
SELECT group_id, judgement_id, reply, cut_off FROM judgements
WHERE reply IS NOT NULL
  AND group_id NOT IN (SELECT group_id FROM rollouts UNION SELECT group_id FROM evals)
"""


def unfinished_replies(folder: RunFolder) -> JudgeReplies:
    replies: JudgeReplies = {}
    with connect(folder) as database:
        for owner, key, text, cut_off in database.execute(_OF_UNFINISHED_GROUPS).fetchall():
            replies.setdefault(owner, {})[key] = Reply(text, cut_off)
    return replies


def copied_turn(stored: Judgement, run_id: str, group_seq: int, sample_index: int) -> Judgement:
    """A simulated user's reply as the same episode of another run would ask for it, for free."""
    name = group_id(run_id, group_seq)
    request = JudgeRequest("simulated_user", stored.kind, stored.prompt, (0,), stored.vote)
    return replace(
        stored,
        run_id=run_id,
        judgement_id=_judgement_id(name, request, stored.prompt, stored.attempt, (sample_index,)),
        group_id=name,
        rollout_ids=[rollout_id(name, sample_index)],
        prompt_tokens=None,
        completion_tokens=None,
        latency_s=None,
        cost_usd=None,
    )


def _judgement_id(
    owner: str, request: JudgeRequest, prompt: list[Message], attempt: int, episode: tuple[int, ...]
) -> str:
    what = (request.role, request.kind, prompt, request.about, request.vote, attempt)
    return stable_hash(owner, *what, *episode)


@dataclass
class GroupJudgeClient:
    context: RolloutContext
    group_id: str
    round: int
    rollout_ids: Sequence[str] = ()
    recurs: bool = False
    """The same requests come again in this process, as for a held-out task's rewrite."""
    episode: tuple[int, ...] = ()
    """The `sample_index` of the episode that asks, which gets answers of its own."""

    @property
    def reads_probabilities(self) -> bool:
        judge = self.context.recipe.judge
        return judge is not None and judge.reads_probabilities

    async def ask(self, request: JudgeRequest, read: Callable[[Reply], _T]) -> _T:
        engine = self.context.engines.get(request.role)
        if engine is None and request.role not in self.context.env.all_roles():
            raise ValueError(f"the environment asks a {request.role} that its roles() lacks")
        settings = engine.settings if engine else getattr(self.context.recipe, request.role)
        if settings is None:
            raise NoAnswerError(f"{request.role}_error", _NOT_STORED.format(role=request.role))
        assert isinstance(settings, AuxiliarySettings)
        prompt, cause = request.prompt, ""
        for attempt in range(settings.tries):
            key = _judgement_id(self.group_id, request, prompt, attempt, self.episode)
            record = None
            if (reply := self.context.judge_replies.get(self.group_id, {}).get(key)) is None:
                if engine is None:
                    message = _NOT_STORED.format(role=request.role)
                    raise NoAnswerError(f"{request.role}_error", message)
                record = await self._send(engine, settings, request, prompt, key, attempt)
                if record.reply is None:
                    self.context.journal.commit([record])
                    raise NoAnswerError(f"{request.role}_error", record.error or record.status)
                reply = Reply(record.reply, record.cut_off)
                if self.recurs:
                    self.context.judge_replies.setdefault(self.group_id, {})[key] = reply
            try:
                given = settings.prefill if reply.text.startswith(settings.prefill) else ""
                verdict = read(replace(reply, prefill=given))
                if record is not None:
                    record.verdict = json.dumps(verdict, default=str)
                return verdict
            except UnreadableError as error:
                cause = storable(str(error)).rstrip(".")
                if record is not None:
                    record.status, record.error = "unreadable", cause
            finally:
                self.context.journal.commit([record] if record else [])
            if request.lead_in is not None:  # no other try would give other probabilities
                raise NoAnswerError(f"{request.role}_unreadable", f"{cause}. {_NO_CHOICE_ADVICE}")
            # At temperature 0 the same prompt would only get the same reply.
            prompt = [
                *request.prompt,
                {"role": "assistant", "content": reply.text[-_QUOTED_CHARS:]},
                {"role": "user", "content": _ASK_AGAIN.format(cause=cause)},
            ]
        message = f"{settings.tries} replies of the {request.role} were unreadable: {cause}"
        raise NoAnswerError(f"{request.role}_unreadable", message)

    async def _send(
        self,
        engine: Engine,
        settings: AuxiliarySettings,
        request: JudgeRequest,
        prompt: list[Message],
        key: str,
        attempt: int,
    ) -> Judgement:
        sampling = _sampling(settings, request)
        top_tokens = 0 if request.lead_in is None else TOP_TOKENS
        seed = stable_seed(self.context.recipe.seed, prompt, request.vote, attempt, *self.episode)
        sent = SampleRequest(
            prompt, sampling, 1, seed, top_tokens=top_tokens, group_id=self.group_id, name=key
        )
        started = time.monotonic()
        try:
            [sample] = await self.context.budget.sample(engine, sent)
        except RequestError as error:
            sample = Sample(status=error.status, error=str(error))
        reply, cut_off = sample.completion, sample.finish_reason == "length"
        if top_tokens and reply is not None:
            reply, cut_off = stored_reply(sample.top_logprobs), False
        return Judgement(
            run_id=self.context.run_id,
            judgement_id=key,
            group_id=self.group_id,
            round=self.round,
            role=request.role,
            kind=request.kind,
            rollout_ids=[self.rollout_ids[place] for place in request.about if self.rollout_ids],
            vote=request.vote,
            attempt=attempt,
            prompt=prompt,
            reply=reply,
            cut_off=cut_off,
            status=sample.status,
            error=sample.error,
            model=settings.model,
            temperature=None if "temperature" in sample.unsent else sampling.exact_temperature,
            prompt_tokens=sample.prompt_tokens,
            completion_tokens=sample.completion_tokens,
            cost_usd=sample.cost_usd,
            latency_s=time.monotonic() - started,
        )


def _sampling(settings: AuxiliarySettings, request: JudgeRequest) -> SamplingSettings:
    if request.lead_in is None:
        own: dict[str, Any] = settings.model_dump(include={"temperature", "max_tokens", "prefill"})
        return SamplingSettings(group_size=1, **own)
    takes_prefill = settings.traits.gives_tokens or settings.continues_prefill
    prefill = settings.prefill or (request.lead_in if takes_prefill else "")
    # Some servers give probabilities after the temperature, and 1 leaves them as they are.
    return SamplingSettings(group_size=1, temperature=1.0, max_tokens=1, prefill=prefill)


@dataclass(frozen=True)
class _EpisodeJudgeClient:
    """Users' coroutines run on another event loop than the engines'."""

    client: GroupJudgeClient
    loop: asyncio.AbstractEventLoop

    @property
    def reads_probabilities(self) -> bool:
        return self.client.reads_probabilities

    async def ask(self, request: JudgeRequest, read: Callable[[Reply], _T]) -> _T:
        asking = self.client.ask(replace(request, about=(0,)), read)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asking, self.loop))


def episode_judge_client(
    context: RolloutContext, group: GroupRequest, name: str, sample_index: int
) -> JudgeClient:
    client = GroupJudgeClient(context, group.group_id, group.round, [name], episode=(sample_index,))
    return _EpisodeJudgeClient(client, asyncio.get_running_loop())
