"""A group's shapes: the request for it, and its rollouts. The store makes Arrow rows of those."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from rollmill.pipeline.curriculum.screening import ScreeningPlan
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.envs.user_code import short_name
from rollmill.pipeline.inputs.cell_types import with_notes
from rollmill.pipeline.recipe.engine import SamplingSettings
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.rollouts.transcript import Transcript
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.pipeline.text import json_column
from rollmill.schemas.records import Judgement, Rollout, TaskRecord

UNANSWERED = ("request_failed", "request_refused", "prompt_too_long")
INVALID = "invalid_output"


@dataclass(frozen=True, kw_only=True)
class EvalRequest:
    """What a group of an evaluation has besides. Its rollouts go to the table `evals`."""

    eval_id: str
    eval_set: str
    sample_indices: Sequence[int]
    """Those of the task's answers that the evaluation still lacks."""
    opponent_policy_id: str | None = None
    opponent_replies: Mapping[int, tuple[str, Reply]] | None = None
    """For a relative score: the `rollout_id` and reply that each `sample_index` is set against."""
    is_judged_later: bool = False
    """These are the opponent's replies for such a score."""


@dataclass(frozen=True, kw_only=True)
class GroupRequest:
    """Plain data, since it may go to another machine."""

    group_id: str
    round: int
    key: TaskKey
    task: Task
    sampling: SamplingSettings
    seed_stream: str = "sampling"
    """Two requests with different streams get different answers from one policy."""
    screening: ScreeningPlan | None = None
    evaluation: EvalRequest | None = None
    journalled: Mapping[int, Transcript] = field(default_factory=dict)
    """By their place in the group, the turns that a killed process or a lost worker paid for."""
    stored: Sequence[Rollout] = ()
    """The group as it was stored at a smaller size. Only the rest is sampled."""
    supplied: Sequence[Rollout] = ()
    """Rollouts that exist already, and are only scored."""
    keeps_verdicts: bool = False
    """The supplied ones are not even scored."""

    @classmethod
    def to_score(
        cls,
        recipe: Recipe,
        task: Task,
        rollouts: Sequence[Rollout],
        *,
        keeps_verdicts: bool = False,
    ) -> Self:
        first = rollouts[0]
        return cls(
            group_id=first.group_id,
            round=first.round,
            key=TaskKey(recipe.seed, "train", first.task_index, first.level),
            task=task,
            sampling=recipe.sampling,
            supplied=rollouts,
            keeps_verdicts=keeps_verdicts,
        )

    @property
    def preparation_id(self) -> str:
        """Every policy is evaluated on the same rewrite, so that belongs to the task."""
        return f"task-{self.task.content_hash}" if self.evaluation else self.group_id


@dataclass
class Group:
    request: GroupRequest
    task: Task
    """As the environment's `prepare` left it."""
    rollouts: list[Rollout] = field(default_factory=list)
    journal_keys: list[str] = field(default_factory=list)
    """Of its samples in the journal, which are dropped there when the rollouts are stored."""
    rejected: list[Judgement] = field(default_factory=list)
    """The replies that did not fit `env.schema`, and were sampled again."""

    @property
    def new_rollouts(self) -> list[Rollout]:
        return self.rollouts[len(self.request.stored) :]

    @property
    def answered(self) -> bool:
        return any(rollout.status not in UNANSWERED for rollout in self.rollouts)


def group_id(prefix: str, index: int, failed_tries: int = 0) -> str:
    return f"{prefix}-{index:08d}" + (f"r{failed_tries}" if failed_tries else "")


def failed_tries(group: str) -> int:
    return int(found[1]) if (found := re.search(r"-[0-9]+r([0-9]+)$", group)) else 0


def rollout_id(group: str, place: int) -> str:
    return f"{group}-{place}"


def task_columns(run_id: str, env: Environment, task: Task) -> dict[str, Any]:
    """Those that the task's own row shares with its rollouts."""
    level: object = task.level  # a user's may be pandas' NaN
    return {
        "run_id": run_id,
        "task_id": task.id or task.content_hash,
        "task_hash": task.content_hash,
        "prompt_hash": task.prompt_hash,
        "env": short_name(env.settings.name),
        "level": None if isinstance(level, float) and math.isnan(level) else level,
        "task_prompt": task.prompt,
        "answer": task.answer,
        "metadata": json_column(task.metadata),
        "row_number": task.row_number,
    }


def columns_text(task: Task) -> str | None:
    if task.columns is None:
        return None
    return json_column(task.columns and with_notes(task.columns, task.column_notes))


def task_record(columns: dict[str, Any], task: Task, split: str) -> TaskRecord:
    payload = None if task.payload is None else json_column(task.payload)
    own: dict[str, Any] = {"payload": payload, "columns": columns_text(task)}
    own["parent_rollout_id"] = task.parent_rollout_id
    return TaskRecord(**columns, **own, split=split, original_prompt=task.original_prompt)
