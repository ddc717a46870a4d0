"""rollmill: sample once, keep everything, train many times.

The names in `__all__` are the whole public Python API. The subpackages are private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from rollmill.pipeline.version import __version__

if TYPE_CHECKING:
    from rollmill.flows.api import (
        Result,
        chain,
        command,
        compare,
        curate,
        evaluate,
        export,
        generate,
        init,
        publish,
        query,
        recipe,
        report,
        run,
        runs,
        show,
        train,
    )
    from rollmill.pipeline.envs.base import Environment
    from rollmill.pipeline.envs.episode import Episode
    from rollmill.pipeline.envs.splits import split_of
    from rollmill.pipeline.envs.task import Task, TaskKey
    from rollmill.pipeline.errors import InputError, RollmillError, StoppedShortError
    from rollmill.pipeline.recipe.section import EnvSettings
    from rollmill.pipeline.scoring.verdict import Reply, Verdict

__all__ = [
    "EnvSettings",
    "Environment",
    "Episode",
    "InputError",
    "Reply",
    "Result",
    "RollmillError",
    "StoppedShortError",
    "Task",
    "TaskKey",
    "Verdict",
    "__version__",
    "chain",
    "command",
    "compare",
    "curate",
    "evaluate",
    "export",
    "generate",
    "init",
    "publish",
    "query",
    "recipe",
    "report",
    "run",
    "runs",
    "show",
    "split_of",
    "train",
]

# Imported on first use, so that `rollmill --help` does not wait for pydantic and Arrow.
_NAMES_IN = {
    "pipeline.recipe.section": ["EnvSettings"],
    "pipeline.envs.base": ["Environment"],
    "pipeline.envs.episode": ["Episode"],
    "pipeline.envs.task": ["Task", "TaskKey"],
    "pipeline.envs.splits": ["split_of"],
    "pipeline.scoring.verdict": ["Reply", "Verdict"],
    "pipeline.errors": ["InputError", "RollmillError", "StoppedShortError"],
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'rollmill' has no attribute '{name}'")
    module = next((key for key, names in _NAMES_IN.items() if name in names), "flows.api")
    return getattr(_import_module(f"rollmill.{module}"), name)


def __dir__() -> list[str]:
    return __all__
