"""Plain functions as rewards, combined by weight."""

import copy
import inspect
import math
from collections.abc import Sequence
from typing import Any

from rollmill.pipeline.envs import user_code
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.envs.user_calls import awaited
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import RewardTerm
from rollmill.pipeline.scoring.verdict import Reply, after_thinking

_ARGUMENTS = ("completion", "final_text", "answer", "prompt", "metadata", "cut_off")
_CONVERSATION = "messages"


class RewardFunction:
    """It is given, by name, those of the arguments and of the task's columns that it takes."""

    def __init__(self, term: RewardTerm, *, is_single_turn: bool) -> None:
        self._is_single_turn = is_single_turn
        self.name, self.weight = user_code.short_name(term.function), term.weight
        self.full_mark = term.full_mark
        self._function = user_code.load(term.function)
        if not callable(self._function):
            raise InputError(f"{term.function} is no function; write it as FILE.py:NAME.")
        parameters = inspect.signature(self._function).parameters.values()
        rest = [p.name for p in parameters if p.kind is p.VAR_KEYWORD]
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._named, self._takes_all = {p.name for p in named}, bool(rest)
        self.columns = {p.name: p.default is p.empty for p in named if p.name not in _ARGUMENTS}
        """Those that it names, and whether it needs them."""
        # Many files have a column of this name, and one reply needs no conversation.
        if self.columns.pop(_CONVERSATION, None) is not None and is_single_turn:
            self.columns[_CONVERSATION] = False
        self.wants_all_columns = rest not in ([], ["_"])

    def __call__(self, task: Task, reply: Reply) -> float:
        final_text = (after_thinking(reply.text) or "").strip()
        values = (reply.text, final_text, task.answer, task.prompt, task.metadata, reply.cut_off)
        given: dict[str, Any] = task.metadata | dict(zip(_ARGUMENTS, values, strict=True))
        wants_it = self._takes_all or _CONVERSATION in self._named
        if wants_it and not (self._is_single_turn and _CONVERSATION in given):
            given[_CONVERSATION] = copy.deepcopy(list(reply.messages))
        if not self._takes_all:
            given = {name: given[name] for name in self._named & given.keys()}
        result = awaited(self._function(**given))
        if not hasattr(result, "__float__") or not math.isfinite(result):
            raise ValueError(f"{self.name} returned {result!r:.40}, which is not a number")
        return float(result)


def load_all(terms: Sequence[RewardTerm], *, is_single_turn: bool) -> list[RewardFunction]:
    functions = [RewardFunction(term, is_single_turn=is_single_turn) for term in terms]
    if len({function.name for function in functions}) < len(functions):
        raise InputError("Two reward functions have the same name, so their parts would be mixed.")
    return functions


def refuse_unknown_parameters(functions: Sequence[RewardFunction], columns: set[str]) -> None:
    for function in functions:
        for name, is_needed in function.columns.items():
            if is_needed and name not in columns:
                raise InputError(
                    f"The reward function {function.name} takes '{name}'. Its parameters may be "
                    f"named {', '.join(_ARGUMENTS)}, messages, or after a column of the tasks."
                )
