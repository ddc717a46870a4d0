"""Shows what the model will be asked, before anything is paid for."""

import logging
import textwrap

from rollmill.pipeline.curriculum.ladder import reachable_levels
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.recipe.fields import Recipe
from rollmill.pipeline.text import shortened

log = logging.getLogger(__name__)

_CHARS_AT_EACH_END = 500
_LONGEST_ANSWER = 200


def show_first_task(recipe: Recipe, env: Environment) -> None:
    levels = reachable_levels(recipe.curriculum, env.levels)
    show_task(env.task(TaskKey(recipe.seed, "train", 0, next(iter(levels), None))))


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
