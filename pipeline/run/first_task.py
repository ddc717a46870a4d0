"""Shows what the model will be asked, before anything is paid for."""

import logging
import textwrap

from rollmill.pipeline.curriculum.ladder import reachable_levels
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.envs.user_code import describe_failure
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.run.row_queue import file_of
from rollmill.pipeline.text import shortened

log = logging.getLogger(__name__)

_CHARS_AT_EACH_END = 500
_LONGEST_ANSWER = 200


def first_task(recipe: Recipe, env: Environment) -> Task:
    if (file := file_of(env)) is not None:
        file.read_opening()
        if not file.is_read:
            return file.tasks["train"][0]
    levels = reachable_levels(recipe.curriculum, env.levels)
    return checked_task(env, TaskKey(recipe.seed, "train", 0, next(iter(levels), None)))


def checked_task(env: Environment, key: TaskKey) -> Task:
    try:
        task = env.task(key)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Making a task failed: {describe_failure(error)}") from error
    if not isinstance(task, Task):
        raise InputError(f"`task` gave {task!r:.60}, not a rollmill.Task.")
    return task


def show_task(task: Task) -> None:
    turns = [f"[{turn['role']}] {_ends(turn['content'] or '')}" for turn in task.prompt]
    text = "The first prompt:\n" + textwrap.indent("\n".join(turns), "  ")
    if task.answer is not None:
        text += f"\nIts answer: {shortened(task.answer, _LONGEST_ANSWER)}"
    log.info("%s", text)


def _ends(text: str) -> str:
    """The question and its options come last, so it is the middle that goes."""
    if (left_out := len(text) - 2 * _CHARS_AT_EACH_END) < _CHARS_AT_EACH_END:
        return text
    return (
        f"{text[:_CHARS_AT_EACH_END]} [{left_out:,} more characters] {text[-_CHARS_AT_EACH_END:]}"
    )
