"""All that a group may use while it runs, in the run's own process or on a Ray worker."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from rollmill.pipeline.engines.base import Engine
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.rollouts.activity import Activity
from rollmill.pipeline.rollouts.budget import Budget
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.schemas.records import Record

JudgeReplies = dict[str, dict[str, Reply]]
"""By the group or task that asked, and then by `judgement_id`."""

# An episode asks for one reply at a time, and none while its tools run or once it has ended.
_EPISODES_A_REQUEST = 4


class Journal(Protocol):
    """The run's writer, or on a worker the way to it."""

    def hold(self, key: str, note: object) -> None: ...
    def commit(self, records: Iterable[Record]) -> None: ...


@dataclass(frozen=True)
class RolloutContext:
    run_id: str
    recipe: Recipe
    env: Environment
    engines: Mapping[str, Engine]
    """By role, such as `policy`, `judge` or `teacher`, as far as the command needs them."""
    budget: Budget
    journal: Journal
    judge_replies: JudgeReplies
    """Those of judges and rewriters that are paid for, and may be needed again."""
    restarts: Iterator[int] = field(default_factory=itertools.count)
    """Counts the episodes that could not be resumed."""
    activity: Activity = field(default_factory=Activity)

    def groups_to_fill(self, requests: int) -> int:
        """How many groups it takes to keep so many requests in flight."""
        if self.env.is_single_turn:
            return requests
        size = self.recipe.sampling.group_size
        return max(_EPISODES_A_REQUEST, -(-_EPISODES_A_REQUEST * requests // size))
