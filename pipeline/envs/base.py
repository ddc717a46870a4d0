"""The interface of an environment."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from rollmill.pipeline.envs.episode import Episode
from rollmill.pipeline.envs.rewards.combined import load_terms, refuse_shared_names, shaped
from rollmill.pipeline.envs.rewards.term import Term, names_in, refuse_unknown_columns
from rollmill.pipeline.envs.task import Split, Task, TaskKey
from rollmill.pipeline.envs.tools.toolbox import RecipeTools
from rollmill.pipeline.envs.user_calls import UserCalls, UserCodeError
from rollmill.pipeline.envs.user_code import describe_failure, has_own
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.scoring.judges.client import JudgeClient, Role
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.pipeline.text import json_column

if TYPE_CHECKING:
    import polars as pl

    from rollmill.pipeline.envs.structured.schema import OutputSchema
    from rollmill.pipeline.inputs.source import Source
    from rollmill.pipeline.recipe.schema import Recipe
    from rollmill.schemas.records import Message, Rollout


class Environment(ABC):
    Settings: ClassVar[type[EnvSettings]] = EnvSettings
    """The fields under `env:` in a recipe."""
    levels: int | None = None
    """How many levels of difficulty there are, if any."""
    score_kind: Literal["binary", "graded", "relative", "none"] = "binary"
    """`binary`: 1 or 0. `graded`: 0 to 1. `relative`: -1 to 1, against the rest of its group.
    `none`: replies are stored with no verdict."""
    scores_at_once = False
    """`score` takes microseconds and never blocks, so it needs no thread."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        if self.runs_user_code or settings.shaping:
            self.scores_at_once = False
        if any(term.full_mark or term.fallback for term in settings.shaping):
            raise InputError(
                "`full_mark` and `fallback` are for env.rewards: env.shaping gives no verdict."
            )

    @abstractmethod
    def task(self, key: TaskKey) -> Task:
        """A pure function of the key. The two splits must share no task."""

    def episode(self, task: Task) -> Episode:
        """Called once a rollout. By default `score` judges the first reply that calls no tool."""
        return Episode()

    def score(self, task: Task, reply: Reply) -> Verdict:
        """Runs in a thread, and may block. An exception is an error, not a wrong answer."""
        raise NotImplementedError("an environment defines `score` or `score_group`")

    async def score_group(
        self, task: Task, replies: list[Reply], judge_client: JudgeClient
    ) -> list[Verdict]:
        """One verdict a reply. Override it to compare replies, or to ask a judge."""
        distinct: dict[Reply, int] = {}
        places = [distinct.setdefault(reply, len(distinct)) for reply in replies]
        if self.runs_user_code:
            verdicts = await asyncio.gather(*(self._users_score(task, reply) for reply in distinct))
        elif self.scores_at_once:
            verdicts = [self._guarded_score(task, reply) for reply in distinct]
        else:
            scoring = (asyncio.to_thread(self._guarded_score, task, reply) for reply in distinct)
            verdicts = await asyncio.gather(*scoring)
        return [verdicts[place] for place in places]

    async def prepare(self, task: Task, key: TaskKey, judge_client: JudgeClient) -> Task:
        """A last change before sampling, such as another model's rewrite or a primed prompt."""
        return task

    def check(self, recipe: Recipe) -> None:  # noqa: B027
        """Raises InputError, before anything is paid for, if this recipe or machine cannot work."""

    def check_rows(self, rows: Sequence[Rollout]) -> None:  # noqa: B027
        """Sees each stored group, and raises StoppedEarlyError if its verdicts cannot be right."""

    def format_advice(self, format_error: str) -> str:
        """What to change when nearly every reply has this error."""
        if format_error == "cut_off":
            return "Raise sampling.max_tokens."
        if format_error == "invalid_output":
            return "Their `error` says how they miss env.schema. Simplify it, or change the model."
        return "Ask for the format in the prompt, set sampling.prefill, or begin with a warm start."

    def roles(self) -> set[Role]:
        """The auxiliary models that it will ask."""
        return set()

    def all_roles(self) -> set[Role]:
        """With the judge of any rubric among the recipe's rewards."""
        has_rubric = any(term.asks_judge for term in self.reward_terms())
        return self.roles() | {"judge"} if has_rubric else self.roles()

    def split_key(self, task: Task) -> str:
        """Tasks that share it must be on the same side of the split."""
        if self.has_episodes:  # games with other secrets may share their prompt
            return stable_hash(
                task.prompt_hash, json_column([task.answer, task.payload, task.metadata])
            )
        return task.prompt_hash

    def size(self, split: Split) -> int | None:
        """How many tasks there are before they repeat. None: no end."""
        return None

    def close(self) -> None:
        """Ends any worker processes."""
        for term in vars(self).get("shaping", ()):  # if they were ever loaded
            term.close()

    @cached_property
    def has_episodes(self) -> bool:
        return type(self).episode is not Environment.episode

    @cached_property
    def is_single_turn(self) -> bool:
        return not (self.has_episodes or self.settings.tools)

    @cached_property
    def has_scorer(self) -> bool:
        """One whose episodes give every verdict needs none."""
        own, base = type(self), Environment
        return own.score is not base.score or own.score_group is not base.score_group

    @cached_property
    def output_schema(self) -> OutputSchema | None:
        if self.settings.output_schema is None:
            return None
        if self.has_episodes:
            raise InputError(
                f"env.schema is for an answer that ends its episode, and {self.settings.name} has "
                "episodes of its own. Parse the replies in their `step`."
            )
        from rollmill.pipeline.envs.structured.schema import OutputSchema  # slow to import

        return OutputSchema(self.settings.output_schema)

    @cached_property
    def enforces_schema(self) -> bool:
        return bool(self.settings.output_schema and self.settings.enforce_schema)

    @cached_property
    def recipe_tools(self) -> RecipeTools:
        return RecipeTools(self.settings)

    @cached_property
    def runs_user_code(self) -> bool:
        """Then `score` has a time limit. The built-in verifiers keep their own."""
        return has_own(self, "score")

    @cached_property
    def shaping(self) -> list[Term]:
        listed = self.settings.shaping
        terms = load_terms(listed, self.user_calls, is_single_turn=self.is_single_turn)
        refuse_shared_names(terms)
        return terms

    def reward_terms(self) -> list[Term]:
        """All that the recipe names."""
        return self.shaping

    async def with_rewards(
        self,
        task: Task,
        replies: list[Reply],
        verdicts: list[Verdict],
        judge_client: JudgeClient | None,
    ) -> list[Verdict]:
        """The environment's or its episodes' verdicts, with what the recipe adds to them."""
        return await shaped(self.shaping, task, replies, verdicts, judge_client)

    def check_reward_parameters(self) -> None:
        """Generated tasks have their `metadata` for columns, which only a task can show."""
        if any(term.columns or term.needs_answer for term in self.shaping):
            first = self.task(TaskKey(0, "train", 0, self.levels and 1))
            refuse_unknown_columns(self.shaping, names_in(first))
            for term in self.shaping:
                if term.needs_answer and first.answer is None:
                    raise InputError(term.unknown_column("answer"))

    @cached_property
    def user_calls(self) -> UserCalls:
        return UserCalls(self.settings.score_timeout_s)

    async def _users_score(self, task: Task, reply: Reply) -> Verdict:
        try:
            return await self.user_calls.run(partial(self.score, task, reply), task)
        except UserCodeError as error:
            return Verdict.failed("scorer_error", str(error))

    def _guarded_score(self, task: Task, reply: Reply) -> Verdict:
        try:
            return self.score(task, reply)
        except Exception as error:
            return Verdict.failed("scorer_error", describe_failure(error))

    def demonstration(self, task: Task, prefill: str) -> str | Sequence[str | Message]:
        """A whole, right reply that starts with `prefill`, for a warm start.

        For an episode, the model's side of it: each turn's text, or a message with `tool_calls`.
        """
        raise InputError(
            f"The environment {self.settings.name} has no worked answers for a warm start: "
            "set warm_start.demonstrations to 0."
        )

    def answer_as_reply(self, answer: str) -> str:
        """A reply that gives this answer, for `validate` where there is no demonstration."""
        return answer

    def answers_as_replies(self, answer: str) -> list[str]:
        """Where the form is not known, `validate` takes the first of these that passes."""
        return [self.answer_as_reply(answer)]

    def read_tasks(self, source: Source) -> Sequence[Task]:
        """The tasks of an evaluation file."""
        raise InputError(f"The environment {self.settings.name} cannot read evaluation.file.")

    def statistics(self, groups: pl.LazyFrame) -> dict[str, float]:
        """Figures of its own, from the first stored row of each group."""
        return {}
