"""The two kinds of work that a worker does."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rollmill.pipeline.engines.base import Engine, RequestError, Sample, SampleRequest
from rollmill.pipeline.rollouts.group import Draft, Group, GroupRunner
from rollmill.pipeline.rollouts.judge_client import Replies
from rollmill.pipeline.rollouts.ray.outpost import Outpost


@dataclass(frozen=True)
class FinishGroup:
    maker: GroupRunner
    draft: Draft
    replies: Replies
    """Those of judges and rewriters that are paid for already."""

    @classmethod
    def of(cls, maker: GroupRunner, draft: Draft, replies: Replies) -> "FinishGroup":
        staying: dict[str, Any] = dict.fromkeys(("context", "engine", "task_for"))
        owners = replies.keys() & {draft.group_id, draft.preparer}
        own = {owner: dict(replies[owner]) for owner in owners}
        return cls(dataclasses.replace(maker, **staying), draft, own)

    async def do(
        self, context: Outpost, engines: Mapping[str, Engine], on_sampled: Callable[[], None]
    ) -> Group:
        context.helpers.replies.update(self.replies)
        maker = dataclasses.replace(self.maker, context=context, engine=engines["policy"])
        try:
            return await maker.finish(self.draft, on_sampled)
        finally:
            context.helpers.replies.pop(self.draft.group_id, None)


@dataclass(frozen=True)
class AskHelper:
    """A request that the driver makes, and counts, itself: to judge a demonstration."""

    role: str
    request: SampleRequest

    async def do(
        self, context: Outpost, engines: Mapping[str, Engine], on_sampled: Callable[[], None]
    ) -> list[Sample]:
        try:
            return await engines[self.role].sample(self.request)
        except RequestError as error:
            return [Sample(status=error.status, error=str(error))]


Work = FinishGroup | AskHelper
