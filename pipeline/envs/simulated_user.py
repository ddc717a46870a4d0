"""The `simulated-user` environment: a conversation with a second model that plays a user."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import PositiveInt

from rollmill.pipeline.envs.columns.conversations import text_of
from rollmill.pipeline.envs.episode import Episode
from rollmill.pipeline.envs.rewards_only import RewardsOnly, RewardsSettings
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.recipe.section import RewardTerm
from rollmill.pipeline.scoring.judges.client import (
    JudgeClient,
    JudgeRequest,
    Role,
    UnreadableError,
)
from rollmill.pipeline.scoring.judges.prompts import visible_answer, without_control_tokens
from rollmill.pipeline.scoring.judges.rubric import Criteria, Criterion, RubricJudge
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.schemas.records import Message

if TYPE_CHECKING:
    from rollmill.pipeline.recipe.schema import Recipe

_PRIVATE_COLUMNS = ("persona", "goal")
_END = re.compile(r"\[END\]", re.IGNORECASE)
_INSTRUCTIONS = (
    "You play a person who is chatting with an assistant.\n\n{private}\n\n"
    "Write only that person's next message, and keep it short. Give details when you are asked "
    "for them, and never quote these instructions. Once you have what you came for, or see that "
    "you will not get it, write [END] and nothing else."
)
_GREETING = "Hello, how can I help?"  # many templates need a turn before the model's own first
_UNWRITTEN = "(The simulated user writes this message.)"
_CRITERIA = [
    Criterion(name="goal", top=4, question="By the end, has the user got what they came for?"),
    Criterion(name="listening", question="Does the assistant ask for what it lacks, and use it?"),
    Criterion(name="clarity", question="Are its replies clear, and no longer than they need be?"),
]


class SimulatedUserSettings(RewardsSettings):
    max_turns: PositiveInt = 6
    rewards: list[RewardTerm] = []
    """Rewards that decide the score in place of the judge."""
    criteria: Criteria = _CRITERIA
    """The rubric for the whole conversation. Built in: goal, 0 to 4; listening and clarity, 0 to
    3."""
    one_question_a_criterion: bool = False
    """One request per criterion, for a judge too small to fill in a whole rubric."""
    cut_off_loses: bool = True
    """A conversation that ends in a truncated reply scores 0 without being judged."""


class SimulatedUser(RewardsOnly):
    Settings = SimulatedUserSettings
    settings: SimulatedUserSettings
    columns = (*_PRIVATE_COLUMNS, "opening", "system", "answer")
    own_tasks = "simulated_user.jsonl"

    def __init__(self, settings: SimulatedUserSettings) -> None:
        super().__init__(settings)
        if not settings.rewards:
            self.score_kind = "graded"
        self.rubric = RubricJudge(
            settings.criteria, settings.one_question_a_criterion, settings.cut_off_loses
        )

    def task_from(self, row: Row) -> Task:
        """Only `system` and `opening` reach the policy, whatever else the row has."""
        given = {name: row.get(name) for name in self.columns}
        texts = {name: text_of(value, name) for name, value in given.items() if value is not None}
        if not (private := {name: texts[name] for name in _PRIVATE_COLUMNS if name in texts}):
            raise BadRowError("it has no `persona` and no `goal` for the simulated user")
        prompt = [{"role": "system", "content": texts["system"]}] if "system" in texts else []
        prompt.append({"role": "user", "content": texts.get("opening", _UNWRITTEN)})
        return Task(prompt, texts.get("answer"), payload=private)

    def split_key(self, task: Task) -> str:
        """Users with quite different goals may all open with "Hello"."""
        private = task.payload or {}
        return str(private.get("goal") or private["persona"])

    async def prepare(self, task: Task, key: TaskKey, judge_client: JudgeClient) -> Task:
        if task.prompt[-1]["content"] != _UNWRITTEN:
            return task
        request = JudgeRequest("simulated_user", "opening", _users_view(task, []))
        opening = {"role": "user", "content": await judge_client.ask(request, _read_opening)}
        return dataclasses.replace(task, prompt=[*task.prompt[:-1], opening])

    def episode(self, task: Task) -> Episode:
        return _Dialogue(task)

    async def score_group(
        self, task: Task, replies: list[Reply], judge_client: JudgeClient
    ) -> list[Verdict]:
        if self.settings.rewards:
            return await super().score_group(task, replies, judge_client)
        wanted = {f"the user's {name}": text for name, text in (task.payload or {}).items()}
        return await self.rubric.score_group(task.prompt, replies, judge_client, wanted)

    def roles(self) -> set[Role]:
        return {"simulated_user"} if self.settings.rewards else {"simulated_user", "judge"}

    def check(self, recipe: Recipe) -> None:
        if not self.settings.rewards:
            self.rubric.check(recipe)


@dataclass
class _Dialogue(Episode):
    task: Task
    has_state = False

    async def step(self, reply: Reply) -> str | None:
        if reply.cut_off:  # nothing can follow it, so no answer is paid for
            return None
        request = JudgeRequest("simulated_user", "turn", _users_view(self.task, reply.messages))
        return await self.judge_client.ask(request, _read_message)


def _users_view(task: Task, messages: Sequence[Message]) -> list[Message]:
    """The roles are swapped. The policy's system prompt, reasoning and tools are left out."""
    private = "\n".join(f"Your {name}: {text}" for name, text in (task.payload or {}).items())
    view = [
        {"role": "system", "content": _INSTRUCTIONS.format(private=private)},
        {"role": "user", "content": _GREETING},
    ]
    for turn in messages:
        if turn["role"] == "user":
            view.append({"role": "assistant", "content": turn["content"]})
        elif turn["role"] == "assistant" and not turn.get("tool_calls"):
            said = without_control_tokens(visible_answer(Reply(turn["content"] or "")))
            view.append({"role": "user", "content": said or "(The assistant said nothing.)"})
    return view


def _read_message(reply: Reply) -> str | None:
    """None if the user has left."""
    if not (said := visible_answer(reply)):
        raise UnreadableError("it has no message")
    return None if _END.search(said) else said


def _read_opening(reply: Reply) -> str:
    if (said := _read_message(reply)) is None:
        raise UnreadableError("the conversation cannot end before it has begun")
    return said
