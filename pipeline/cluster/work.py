"""The two kinds of work that a worker does."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rollmill.pipeline.cluster.outpost import Outpost
from rollmill.pipeline.sampling.engine import Engine, Request, RequestError, Sample
from rollmill.pipeline.stages.groups import Draft, Group, GroupMaker
from rollmill.pipeline.stages.panel import Replies


@dataclass(frozen=True)
class FinishGroup:
    maker: GroupMaker
    draft: Draft
    replies: Replies
    """Those of judges and rewriters that are paid for already."""

    @classmethod
    def of(cls, maker: GroupMaker, draft: Draft, replies: Replies) -> "FinishGroup":
        staying: dict[str, Any] = dict.fromkeys(("site", "engine", "task_for"))
        owners = replies.keys() & {draft.group_id, draft.preparer}
        own = {owner: dict(replies[owner]) for owner in owners}
        return cls(dataclasses.replace(maker, **staying), draft, own)

    async def do(
        self, site: Outpost, engines: Mapping[str, Engine], on_sampled: Callable[[], None]
    ) -> Group:
        site.helpers.replies.update(self.replies)
        maker = dataclasses.replace(self.maker, site=site, engine=engines["policy"])
        try:
            return await maker.finish(self.draft, on_sampled)
        finally:
            site.helpers.replies.pop(self.draft.group_id, None)


@dataclass(frozen=True)
class AskHelper:
    """A request that the driver makes, and counts, itself: to judge a demonstration."""

    role: str
    request: Request

    async def do(
        self, site: Outpost, engines: Mapping[str, Engine], on_sampled: Callable[[], None]
    ) -> list[Sample]:
        try:
            return await engines[self.role].sample(self.request)
        except RequestError as error:
            return [Sample(status=error.status, error=str(error))]


Work = FinishGroup | AskHelper
