"""What an environment makes: a task, from its key."""

import random
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, cast

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash, stable_seed
from rollmill.pipeline.inputs.cell_types import Notes
from rollmill.schemas.records import Message

Split = Literal["train", "eval"]

_MESSAGE_KEYS = ("role", "content")


@dataclass(frozen=True)
class TaskKey:
    """All that a task may depend on."""

    seed: int
    split: Split
    index: int
    level: int | None = None

    def rng(self) -> random.Random:
        return random.Random(stable_seed(self.seed, self.split, self.index, self.level))


@dataclass(frozen=True)
class Task:
    prompt: list[Message]
    answer: str | None = None
    level: int | None = None
    id: str | None = None
    """The task's id in its own file, if it has one."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """Small fields, repeated in every rollout."""
    payload: dict[str, Any] | None = None
    """Bulky data, such as tests, stored once."""
    original_prompt: list[Message] | None = None
    """What `prompt` was before `prepare` rewrote it."""
    primed_prompt: list[Message] | None = None
    """If set, the group's last answer is sampled from this, and judged under `prompt`."""
    columns: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """Its whole row in its file, stored once. No part of its hash."""
    row_number: int | None = field(default=None, compare=False)
    """That row's place in the source, from 1."""
    parent_rollout_id: str | None = field(default=None, compare=False)
    """The rollout that the row is, where the source is a run."""
    column_notes: Notes | None = field(default=None, compare=False, repr=False)
    """The types of its `columns`, where JSON does not tell them."""
    repeat: int = field(default=0, repr=False)
    """Where another row makes the same task, a number that tells the two apart."""

    def __post_init__(self) -> None:
        if isinstance(text := cast(object, self.prompt), str):  # short for one user message
            object.__setattr__(self, "prompt", [{"role": "user", "content": text}])
        for messages in (self.prompt, self.original_prompt, self.primed_prompt):
            for message in messages or ():
                _refuse_unstorable(message)
        for name in ("answer", "id"):  # a user's environment may well give numbers
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(value))

    @cached_property
    def prompt_hash(self) -> str:
        return stable_hash(self.prompt)

    @cached_property
    def content_hash(self) -> str:
        """What is stored as `task_hash`."""
        own = stable_hash(self.prompt_hash, self.answer, self.id, self.level, self.payload)
        return f"{own}-{self.repeat}" if self.repeat else own


def with_row(task: Task, **fields: object) -> Task:
    """As `dataclasses.replace` for what a row adds: unchecked, and in a tenth of the time."""
    copy = object.__new__(Task)
    vars(copy).update(vars(task), **fields)
    vars(copy).pop("content_hash", None)
    return copy


def repeat_in(task_hash: str) -> int:
    return int(task_hash.partition("-")[2] or 0)


def without_repeat(task_hash: str) -> str:
    """The same for all rows that make the same task."""
    return task_hash.partition("-")[0]


def _refuse_unstorable(message: object) -> None:
    """The model would see what the stored prompt lacks."""
    if not isinstance(message, dict) or "role" not in message or "content" not in message:
        fault = f"the message {message!r:.60}"
    elif extra := [k for k, v in message.items() if k not in _MESSAGE_KEYS and v is not None]:
        fault = f"a message with `{extra[0]}`"
    elif not isinstance(message["content"], str | None):
        fault = "a message whose content is not text"
    else:
        return
    raise InputError(
        f"A task's prompt has {fault}. Only a `role` and a text `content` can be stored, so a "
        "message must have just those."
    )
