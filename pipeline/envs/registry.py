"""Finds an environment by its name in a recipe. Only the one that is asked for is imported."""

import difflib
import importlib

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.errors import InputError

_BUILT_IN = {
    "letter-counting": ("letter_counting.environment", "LetterCounting"),
    "infinite-math": ("infinite_math.environment", "InfiniteMath"),
    "math": ("math_code.environments", "Math"),
    "code": ("math_code.environments", "Code"),
    "math-code": ("math_code.environments", "MathCode"),
    "philosophy": ("philosophy.environment", "Philosophy"),
    "humor": ("humor.environment", "Humor"),
}


def environment_class(name: str) -> type[Environment]:
    if name not in _BUILT_IN:
        nearest = difflib.get_close_matches(name, _BUILT_IN, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise InputError(f"There is no environment '{name}'.{hint} Known: {', '.join(_BUILT_IN)}.")
    module, attribute = _BUILT_IN[name]
    found: type[Environment] = getattr(
        importlib.import_module(f"rollmill.pipeline.envs.{module}"), attribute
    )
    return found
