"""Asks judges and rewriters. Every reply is stored, and none is paid for twice."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rollmill.pipeline.engines.base import Engine, RequestError, Sample, SampleRequest
from rollmill.pipeline.hashing import stable_hash, stable_seed
from rollmill.pipeline.recipe.engine import AuxiliarySettings, SamplingSettings
from rollmill.pipeline.rollouts.budget import Budget
from rollmill.pipeline.rollouts.context import Journal
from rollmill.pipeline.scoring.judges.client import (
    JudgeRequest,
    NoAnswerError,
    Role,
    UnreadableError,
)
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect
from rollmill.pipeline.text import storable
from rollmill.schemas.records import Judgement, Message

_T = TypeVar("_T")

_ASK_AGAIN = "That could not be read: {cause}. Reply again, in exactly the form asked for."
_QUOTED_CHARS = 600
_OF_UNFINISHED_GROUPS = """
SELECT group_id, judgement_id, reply, cut_off FROM judgements
WHERE reply IS NOT NULL
  AND group_id NOT IN (SELECT group_id FROM rollouts UNION SELECT group_id FROM evals)
"""


AUXILIARY_ROLES: tuple[Role, ...] = ("judge", "rewriter")

Replies = dict[str, dict[str, Reply]]
"""By the group or task that asked, and then by `judgement_id`."""


@dataclass(frozen=True)
class AuxiliaryModels:
    """A run's judge and rewriter, and the replies that it may need again."""

    engines: Mapping[Role, Engine]
    writer: Journal
    meter: Budget
    run_id: str
    seed: int
    replies: Replies


def unfinished_replies(folder: RunFolder) -> Replies:
    replies: Replies = {}
    with connect(folder) as database:
        for owner, key, text, cut_off in database.execute(_OF_UNFINISHED_GROUPS).fetchall():
            replies.setdefault(owner, {})[key] = Reply(text, cut_off)
    return replies


@dataclass
class GroupJudgeClient:
    helpers: AuxiliaryModels
    group_id: str
    round: int
    rollout_ids: Sequence[str] = ()
    recurs: bool = False
    """The same questions come again in this process, as for a held-out task's rewrite."""

    async def ask(self, question: JudgeRequest, read: Callable[[Reply], _T]) -> _T:
        if (engine := self.helpers.engines.get(question.role)) is None:
            raise ValueError(f"the environment asks a {question.role} that its roles() lacks")
        settings = engine.settings
        assert isinstance(settings, AuxiliarySettings)
        prompt, cause = question.prompt, ""
        for attempt in range(settings.tries):
            what = (question.role, question.kind, prompt, question.about, question.vote, attempt)
            key = stable_hash(self.group_id, *what)
            record = None
            if (reply := self.helpers.replies.get(self.group_id, {}).get(key)) is None:
                record = await self._request(engine, settings, question, prompt, key, attempt)
                if record.reply is None:
                    self.helpers.writer.commit([record])
                    raise NoAnswerError(f"{question.role}_error", record.error or record.status)
                reply = Reply(record.reply, record.cut_off)
                if self.recurs:
                    self.helpers.replies.setdefault(self.group_id, {})[key] = reply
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
                self.helpers.writer.commit([record] if record else [])
            # At temperature 0 the same prompt would only get the same reply.
            prompt = [
                *question.prompt,
                {"role": "assistant", "content": reply.text[-_QUOTED_CHARS:]},
                {"role": "user", "content": _ASK_AGAIN.format(cause=cause)},
            ]
        message = f"{settings.tries} replies of the {question.role} were unreadable: {cause}"
        raise NoAnswerError(f"{question.role}_unreadable", message)

    async def _request(
        self,
        engine: Engine,
        settings: AuxiliarySettings,
        question: JudgeRequest,
        prompt: list[Message],
        key: str,
        attempt: int,
    ) -> Judgement:
        own: dict[str, Any] = settings.model_dump(include={"temperature", "max_tokens", "prefill"})
        sampling = SamplingSettings(group_size=1, **own)
        seed = stable_seed(self.helpers.seed, prompt, question.vote, attempt)
        started = time.monotonic()
        try:
            [sample] = await self.helpers.meter.sample(
                engine, SampleRequest(prompt, sampling, 1, seed)
            )
        except RequestError as error:
            sample = Sample(status=error.status, error=str(error))
        return Judgement(
            run_id=self.helpers.run_id,
            judgement_id=key,
            group_id=self.group_id,
            round=self.round,
            role=question.role,
            kind=question.kind,
            rollout_ids=[self.rollout_ids[place] for place in question.about if self.rollout_ids],
            vote=question.vote,
            attempt=attempt,
            prompt=prompt,
            reply=sample.completion,
            cut_off=sample.finish_reason == "length",
            status=sample.status,
            error=sample.error,
            model=settings.model,
            temperature=None if "temperature" in sample.unsent else sampling.exact_temperature,
            prompt_tokens=sample.prompt_tokens,
            completion_tokens=sample.completion_tokens,
            cost_usd=sample.cost_usd,
            latency_s=time.monotonic() - started,
        )
