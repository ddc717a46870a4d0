"""Finds an environment by its name in a recipe. Only the one that is asked for is imported."""

import difflib
import inspect
from importlib import metadata
from types import ModuleType

from rollmill.pipeline.envs import user_code
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import EnvSettings

_ENTRY_POINTS = "rollmill.environments"
BUILT_IN = {
    "letter-counting": "letter_counting:LetterCounting",
    "smallest-number": "smallest_number:SmallestNumber",
    "running-sum": "running_sum:RunningSum",
    "guess-number": "guess_number:GuessNumber",
    "infinite-math": "infinite_math.environment:InfiniteMath",
    "math": "math_code.environments:Math",
    "code": "math_code.environments:Code",
    "math-code": "math_code.environments:MathCode",
    "math-tools": "math_tools:MathTools",
    "code-repair": "code_repair:CodeRepair",
    "philosophy": "philosophy:Philosophy",
    "humor": "humor:Humor",
    "simulated-user": "simulated_user:SimulatedUser",
    "prompts": "prompts:Prompts",
    "rewards": "rewards_only:RewardsOnly",
    "reasoning-gym": "gym:ReasoningGym",
    "textarena": "text_arena:TextArena",
}


def environment_class(name: str) -> type[Environment]:
    found = user_code.load(_reference(name))
    if isinstance(found, ModuleType):
        own = [
            value
            for value in vars(found).values()
            if _is_environment(value) and value.__module__ == found.__name__
        ]
        if len(own) != 1:
            raise InputError(
                f"{name} defines {len(own)} subclasses of rollmill.Environment; it needs one, or "
                "name one as FILE.py:CLASS. A plain reward function goes in env.rewards."
            )
        found = own[0]
    if not _is_environment(found):
        raise InputError(
            f"{name} is no subclass of rollmill.Environment. A plain reward function goes in "
            "env.rewards, with the name `rewards`."
        )
    if inspect.isabstract(found):
        raise InputError(f"{name} lacks the method {min(found.__abstractmethods__)}.")
    checked: type[Environment] = found
    return checked


def settings_class(name: str) -> type[EnvSettings]:
    return environment_class(name).Settings


def _is_environment(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Environment)


def _reference(name: str) -> str:
    if name in BUILT_IN:
        return f"rollmill.pipeline.envs.{BUILT_IN[name]}"
    if user_code.is_user_code(name):
        return name
    installed = {point.name: point.value for point in metadata.entry_points(group=_ENTRY_POINTS)}
    if name in installed:
        return installed[name]
    known = [*BUILT_IN, *installed]
    nearest = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise InputError(f"There is no environment '{name}'.{hint} Known: {', '.join(known)}.")
