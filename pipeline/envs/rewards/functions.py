"""Users' reward functions. Their parameters tell the signature: ours, TRL's or verl's."""

import asyncio
import copy
import dis
import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, NoReturn

from rollmill.pipeline.envs import user_code
from rollmill.pipeline.envs.columns.cells import nested
from rollmill.pipeline.envs.columns.conversations import turns_in
from rollmill.pipeline.envs.rewards.term import NOT_APPLICABLE, Replies, Term, columns_of
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.envs.user_calls import UserCalls, UserCodeError, awaited
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import column_key
from rollmill.pipeline.recipe.section import RewardTerm
from rollmill.pipeline.scoring.judges.client import JudgeClient
from rollmill.pipeline.scoring.verdict import Reply, Verdict, after_thinking
from rollmill.pipeline.text import shortened
from rollmill.schemas.records import Message

_CONVERSATION = "messages"
_PROMPT_COLUMNS = ("prompt", "messages", "conversation", "conversations")
# What Python says when text is used as a list of messages.
_WANTS_MESSAGES = ("string indices must be integers", "'str' object has no attribute 'get'")
_LONGEST_SHOWN = 200


def load_function(settings: RewardTerm, calls: UserCalls, *, is_single_turn: bool) -> Term:
    assert settings.function is not None
    function = user_code.load(settings.function)
    if not callable(function):
        raise InputError(f"{settings.function} is no function; write it as FILE.py:NAME.")
    names = inspect.signature(function).parameters.keys()
    kind: type[_Function] = PlainFunction
    # Ours may take a column named `completions`, but then takes a completion too.
    if not names & {"completion", "final_text"}:
        if names & {"prompts", "completions", "completion_ids"}:
            kind = TrlFunction
        elif "solution_str" in names:
            kind = VerlFunction
    return kind(settings, function, calls, is_single_turn=is_single_turn)


class _Function(Term):
    """It is given, by name, those of the arguments and of the task's columns that it takes."""

    arguments: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        settings: RewardTerm,
        function: Callable[..., Any],
        calls: UserCalls,
        *,
        is_single_turn: bool,
    ) -> None:
        super().__init__(settings)
        self._settings, self._function, self._calls = settings, function, calls
        self._is_single_turn = is_single_turn
        parameters = inspect.signature(function).parameters.values()
        self._rest = [p.name for p in parameters if p.kind is p.VAR_KEYWORD]
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._named = {p.name for p in named}
        self._read = _names_read(function, {*self._named, *self._rest})
        if not self._rest and (unknown := settings.kwargs.keys() - self._named):
            raise InputError(f"{self.name} has no parameter '{min(unknown)}', which `kwargs` sets.")
        given = {*self.arguments, *settings.kwargs}
        self.columns = {p.name: p.default is p.empty for p in named if p.name not in given}
        if settings.conversational is not None and not isinstance(self, TrlFunction):
            raise InputError(f"`conversational` is for TRL's signature, which {self.name} lacks.")

    def unknown_column(self, name: str) -> str:
        return (
            f"The reward function {self.name} takes '{name}'. Its parameters may be named "
            f"{', '.join(self.arguments)}, or after a column of the tasks. For a column of another "
            f"name, set env.tasks.columns.{name}; for a constant, the reward's `kwargs`."
        )

    def _call(self, given: dict[str, Any]) -> Any:
        if not self._rest:
            given = {name: given[name] for name in self._named & given.keys()}
        return awaited(self._function(**given | self._settings.kwargs))

    def _number(self, result: Any) -> float:
        if not hasattr(result, "__float__") or not math.isfinite(result):
            raise ValueError(f"{self.name} returned {result!r:.40}, which is not a number")
        return float(result)


class _FunctionOfOneReply(_Function):
    async def values(
        self, task: Task, replies: Replies, judge_client: JudgeClient | None
    ) -> dict[int, Verdict]:
        distinct = list(dict.fromkeys(replies.values()))
        values = await asyncio.gather(*(self._guarded(task, reply) for reply in distinct))
        by_reply = dict(zip(distinct, values, strict=True))
        return {place: by_reply[reply] for place, reply in replies.items()}

    async def _guarded(self, task: Task, reply: Reply) -> Verdict:
        try:
            return await self._calls.run(partial(self._value, task, reply), task)
        except UserCodeError as error:
            return Verdict.failed("scorer_error", str(error))

    def _value(self, task: Task, reply: Reply) -> Verdict:
        raise NotImplementedError


class PlainFunction(_FunctionOfOneReply):
    arguments = (
        *("completion", "final_text", "answer", "prompt", "metadata", "cut_off"),
        *(_CONVERSATION, "fields"),
    )

    def __init__(self, *given: Any, is_single_turn: bool) -> None:
        super().__init__(*given, is_single_turn=is_single_turn)
        # Many files have a column of this name, and one reply needs no conversation.
        if _CONVERSATION in self._named and is_single_turn:
            self.columns[_CONVERSATION] = False
        self._needs_fields = False
        if fields := inspect.signature(self._function).parameters.get("fields"):
            self.columns["fields"], self._needs_fields = False, fields.default is fields.empty
        self.wants_all_columns = self._rest not in ([], ["_"])

    def cells_read(self, metadata: dict[str, Any], columns: dict[str, Any]) -> object:
        takes_all = self.wants_all_columns or "metadata" in self._read
        return metadata if takes_all else super().cells_read(metadata, columns)

    def _value(self, task: Task, reply: Reply) -> Verdict:
        # `rescore` may bring a function that names other columns than the run's did.
        stored = task.columns or {}
        named = {
            name: stored[name] for name in self.columns if self.columns[name] and name in stored
        }
        given: dict[str, Any] = (
            named
            | task.metadata
            | {
                "completion": reply.text,
                "final_text": (after_thinking(reply.text) or "").strip(),
                "answer": task.answer,
                "prompt": task.prompt,
                "metadata": task.metadata,
                "cut_off": reply.cut_off,
            }
        )
        if reply.fields is not None or (self._needs_fields and "fields" not in given):
            given["fields"] = copy.deepcopy(reply.fields)
        wants_it = self._rest or _CONVERSATION in self._named
        if wants_it and not (self._is_single_turn and _CONVERSATION in given):
            given[_CONVERSATION] = copy.deepcopy(list(reply.messages))
        return Verdict(self._number(self._call(given)))


class VerlFunction(_FunctionOfOneReply):
    arguments = ("data_source", "solution_str", "ground_truth", "extra_info")

    def cells_read(self, metadata: dict[str, Any], columns: dict[str, Any]) -> object:
        names = {*self.arguments} if self._read & {*self._rest} else self._read
        names = names | {"reward_model"} if "ground_truth" in names else names
        return [super().cells_read(metadata, columns), *map(columns.get, sorted(names))]

    def _value(self, task: Task, reply: Reply) -> Verdict:
        columns = copy.deepcopy(columns_of(task))
        truth = verl_ground_truth(columns.get("reward_model"))
        given = {name: columns[name] for name in self.columns.keys() & columns.keys()} | {
            "data_source": columns.get("data_source"),
            "solution_str": "\n".join(map(_as_written, _completion(task, reply))),
            "ground_truth": columns.get("ground_truth", task.answer) if truth is None else truth,
            "extra_info": nested(columns.get("extra_info")) or {},
        }
        if not isinstance(result := self._call(given), Mapping):
            return Verdict(self._number(result))
        if "score" not in result:
            raise ValueError(f"{self.name} returned a dict without 'score': {result!r:.60}")
        numbers = {
            name: float(value)
            for name, value in result.items()
            if name != "score" and _is_scalar(value) and math.isfinite(value)
        }
        predicted = result.get("pred")
        return Verdict(
            self._number(result["score"]),
            # verl reports `acc` as the accuracy, where a score may include a bonus or a penalty.
            bool(numbers["acc"]) if numbers.get("acc") in (0, 1) else None,
            reward_parts=numbers,
            given_answer=None if predicted is None else shortened(str(predicted), _LONGEST_SHOWN),
        )


class TrlFunction(_Function):
    """It is called once for a group, so it may compare the completions."""

    arguments = (
        *("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"),
        "fields",
    )

    def cells_read(self, metadata: dict[str, Any], columns: dict[str, Any]) -> object:
        return columns if self._read & {*self._rest} else super().cells_read(metadata, columns)

    async def values(
        self, task: Task, replies: Replies, judge_client: JudgeClient | None
    ) -> dict[int, Verdict]:
        call = partial(self._values, task, list(replies.values()))
        try:
            values = await self._calls.run(call, task, replies=len(replies))
        except UserCodeError as error:
            values = [Verdict.failed("scorer_error", str(error))] * len(replies)
        return dict(zip(replies, values, strict=True))

    def _values(self, task: Task, replies: list[Reply]) -> list[Verdict]:
        chosen = self._settings.conversational
        as_messages = (not self._is_single_turn or _has_turns(task)) if chosen is None else chosen
        try:
            results = self._call(_trl_arguments(task, replies, as_messages=as_messages))
        except (TypeError, AttributeError) as error:
            # TRL's own functions take only messages, whatever the file.
            if as_messages or chosen is not None or not str(error).startswith(_WANTS_MESSAGES):
                raise
            results = self._call(_trl_arguments(task, replies, as_messages=True))
        if isinstance(results, str | Mapping) or not hasattr(results, "__iter__"):
            raise ValueError(f"{self.name} returned {results!r:.40}, not one value a completion")
        if len(results := list(results)) != len(replies):
            raise ValueError(
                f"{self.name} returned {len(results)} values for {len(replies)} completions"
            )
        return [
            NOT_APPLICABLE
            if own is None or (_is_scalar(own) and math.isnan(own))
            else Verdict(self._number(own))
            for own in results
        ]


def verl_ground_truth(reward_model: object) -> Any:
    fields = nested(reward_model)
    return fields.get("ground_truth") if isinstance(fields, dict) else None


def _names_read(function: Callable[..., Any], parameters: set[str]) -> set[str]:
    """TRL and verl make a function take parameters that it has no use for."""
    if (code := getattr(inspect.unwrap(function), "__code__", None)) is None:
        return parameters
    operands = (own.argval for own in dis.get_instructions(code) if "CONST" not in own.opname)
    names = (name for own in operands for name in (own if isinstance(own, tuple) else [own]))
    return parameters.intersection(name for name in names if isinstance(name, str))


def _is_scalar(value: object) -> bool:
    return hasattr(value, "__float__") and not getattr(value, "ndim", 0)


def _trl_arguments(task: Task, replies: list[Reply], *, as_messages: bool) -> dict[str, Any]:
    columns = columns_of(task)
    if columns.get("answer") is None:
        columns["answer"] = task.answer
    given: dict[str, Any] = {
        name: [copy.deepcopy(value) for _ in replies]
        for name, value in columns.items()
        if name not in ("prompt", "completion")
    }
    prompt = task.prompt if as_messages else task.prompt[-1]["content"]
    if "fields" not in given or any(own.fields is not None for own in replies):
        given["fields"] = [copy.deepcopy(own.fields) for own in replies]
    done, planned = replies[0].rounds
    return given | {
        "prompts": [copy.deepcopy(prompt) for _ in replies],
        "completions": [_completion(task, own) if as_messages else own.text for own in replies],
        "completion_ids": [
            _UnknownIds(own.token_count) if own.token_ids is None else list(own.token_ids)
            for own in replies
        ],
        "trainer_state": SimpleNamespace(global_step=done, max_steps=planned),
        "log_extra": lambda column, values: None,
        "log_metric": lambda name, value: None,
    }


def _has_turns(task: Task) -> bool:
    """Whether its file is what TRL calls conversational."""
    if task.columns is None:
        return len(task.prompt) > 1
    cells = {column_key(name): value for name, value in task.columns.items()}
    found = next((cells[name] for name in _PROMPT_COLUMNS if cells.get(name)), None)
    try:
        return turns_in(found) is not None
    except InputError:  # a column that the prompt was not made from
        return False


def _completion(task: Task, reply: Reply) -> list[Message]:
    """The messages after the prompt, as TRL has them: arguments parsed, and results named."""
    later = copy.deepcopy(list(reply.messages[len(task.prompt) :]))
    names = {}
    for message in later:
        message["content"] = message["content"] or ""
        for call in message.get("tool_calls") or ():
            names[call.get("id")] = call["function"]["name"]
            call["function"]["arguments"] = nested(call["function"]["arguments"])
        if message["role"] == "tool":
            message["name"] = names.get(message.get("tool_call_id"))
    return later or [{"role": "assistant", "content": reply.text}]


def _as_written(message: Message) -> str:
    """verl decodes all tokens after the prompt, whose tags are those of the Hermes format."""
    if message["role"] == "tool":
        return f"<tool_response>\n{message['content']}\n</tool_response>"
    calls = (json.dumps(call["function"]) for call in message.get("tool_calls") or ())
    return "\n".join([message["content"], *(f"<tool_call>\n{c}\n</tool_call>" for c in calls)])


class _UnknownIds(Sequence[int]):
    """A chat endpoint tells how many tokens a completion has, and not which."""

    def __init__(self, count: int | None) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._refuse() if self._count is None else self._count

    def __getitem__(self, index: object) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise ValueError(
            "a function reads `completion_ids`, which only the vllm and embedded engines give"
        )
