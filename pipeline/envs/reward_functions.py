"""Plain functions as rewards, combined by weight."""

import inspect
import math
from collections.abc import Sequence

from rollmill.pipeline.envs import user_code
from rollmill.pipeline.envs.task import Reply, Task
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import RewardTerm

_ARGUMENTS = ("completion", "answer", "prompt", "metadata", "cut_off")


class RewardFunction:
    """It is given, by name, those of the arguments that it takes."""

    def __init__(self, term: RewardTerm) -> None:
        self.name, self.weight = user_code.short_name(term.function), term.weight
        self._function = user_code.load(term.function)
        if not callable(self._function) or inspect.iscoroutinefunction(self._function):
            raise InputError(f"{term.function} is no plain function; write it as FILE.py:NAME.")
        parameters = inspect.signature(self._function).parameters.values()
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._wanted = _ARGUMENTS if takes_all else [p.name for p in parameters]
        for p in parameters:
            if p.name not in _ARGUMENTS and p.default is p.empty and p.kind is not p.VAR_KEYWORD:
                raise InputError(
                    f"The reward function {self.name} takes '{p.name}'. Its parameters may be "
                    f"named {', '.join(_ARGUMENTS)}."
                )

    def __call__(self, task: Task, reply: Reply) -> float:
        values = (reply.text, task.answer, task.prompt, task.metadata, reply.cut_off)
        given = {n: v for n, v in zip(_ARGUMENTS, values, strict=True) if n in self._wanted}
        result = self._function(**given)
        if result is None or isinstance(result, str) or not math.isfinite(result):
            raise ValueError(f"{self.name} returned {result!r:.40}, which is not a number")
        return float(result)


def load_all(terms: Sequence[RewardTerm]) -> list[RewardFunction]:
    functions = [RewardFunction(term) for term in terms]
    if len({function.name for function in functions}) < len(functions):
        raise InputError("Two reward functions have the same name, so their parts would be mixed.")
    return functions
