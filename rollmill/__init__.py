"""rollmill: sample once, keep everything, train many times.

The names in `__all__` are the whole public Python API. The subpackages are private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollmill.pipeline.envs.base import Environment
    from rollmill.pipeline.envs.splits import split_of
    from rollmill.pipeline.envs.task import Reply, Task, TaskKey, Verdict
    from rollmill.pipeline.recipe.section import EnvSettings

__version__ = "0.1.0"

__all__ = [
    "EnvSettings",
    "Environment",
    "Reply",
    "Task",
    "TaskKey",
    "Verdict",
    "__version__",
    "split_of",
]

# Imported on first use, so that `rollmill --help` does not wait for pydantic and Arrow.
_MODULE_OF = {
    "EnvSettings": "recipe.section",
    "Environment": "envs.base",
    "split_of": "envs.splits",
    **dict.fromkeys(["Reply", "Task", "TaskKey", "Verdict"], "envs.task"),
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'rollmill' has no attribute '{name}'")
    return getattr(_import_module(f"rollmill.pipeline.{_MODULE_OF[name]}"), name)
