"""The held-out tasks: generated level by level, or read from a file."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import polars as pl

from rollmill.pipeline.curriculum.ladder import reachable_levels
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.disk_list import DiskList
from rollmill.pipeline.envs.task import Task, TaskKey, without_repeat
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.paths import split_best
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.sources import scan_table
from rollmill.pipeline.text import json_column

_DEFAULT_TASKS = 500


class EvaluationSet:
    def __init__(self, recipe: Recipe, env: Environment) -> None:
        settings = recipe.evaluation
        self.env, self.score_kind, self.samples = env, env.score_kind, settings.samples
        if self.samples > 1:
            _refuse_greedy_sampling(recipe)
        if settings.file is not None:
            tasks = iter(env.read_tasks(settings.file))
            pinned = recipe.curriculum.level
            if wanted := settings.levels or (pinned and [pinned]):
                tasks = (task for task in tasks if task.level in (*wanted, None))
            self.tasks: Sequence[Task] = DiskList(islice(tasks, settings.tasks))
            if not self.tasks:
                raise InputError(f"{settings.file.path} has no task to evaluate on at this level.")
        else:
            self.tasks = _generated(recipe, env)
        self.sampling = recipe.sampling.model_copy(
            update={"group_size": self.samples, "temperature": settings.temperature}
        )
        contents = [without_repeat(task.content_hash) for task in self.tasks]
        several = [self.samples] if self.samples > 1 else []  # stored runs keep their names
        self.name = stable_hash(contents, settings.temperature, settings.against, *several)[:8]
        """The same for two evaluations whose results can be compared task by task."""
        self.trained_on = _trained_on(env, self.tasks, recipe.policy.adapter)
        if self.trained_on and settings.file is None and getattr(recipe.env, "tasks", None):
            raise InputError(
                f"{self.trained_on:,} of the {len(self.tasks):,} tasks that env.eval_share would "
                "hold out are in this policy's training data. Give other tasks as evaluation.file; "
                "or set env.eval_share when you generate, to keep them out of training."
            )


def _trained_on(env: Environment, tasks: Sequence[Task], policy: str | None) -> int:
    """As far as the policy's run, and those that it learnt from, are still on this disk."""
    if policy is None:
        return 0
    place = Path(split_best(policy)[0])
    run = next((r for r in map(RunFolder, [place, place.parent.parent]) if r.is_run()), None)
    if run is None:
        return 0
    runs = [run, *(RunFolder(Path(parent["path"])) for parent in run.description()["parents"])]
    names, name = [task.prompt_hash for task in tasks], pl.col("prompt_hash")
    if env.split_key(tasks[0]) != tasks[0].prompt_hash:  # its prompt is not the whole task
        names = [task.content_hash + json_column(task.metadata) for task in tasks]
        name = pl.col("task_hash") + pl.col("metadata")
    rows = scan_table("rollouts", [part for own in runs for part in own.parts("rollouts")])
    shared = rows.filter(name.is_in(names), ~pl.col("removed"))
    seen = set(shared.select(name).unique().collect().to_series())
    return sum(own in seen for own in names)


def _refuse_greedy_sampling(recipe: Recipe) -> None:
    if recipe.evaluation.temperature == 0:
        cause, fix = "evaluation.temperature is 0", "evaluation.temperature=0.6"
    elif recipe.sampling.top_k == 1:
        cause, fix = "sampling.top_k is 1", "sampling.top_k=null"
    else:
        return
    raise InputError(
        f"The {recipe.evaluation.samples} answers to a task would all be the same, as {cause}. "
        f"Add --set {fix}, or set evaluation.samples to 1."
    )


def _generated(recipe: Recipe, env: Environment) -> list[Task]:
    settings = recipe.evaluation
    if settings.levels and max(settings.levels) > (env.levels or 0):
        raise InputError(
            f"evaluation.levels has {max(settings.levels)}, and this environment has "
            f"{env.levels or 'no'} levels."
        )
    levels: list[int | None] = [
        *(settings.levels or reachable_levels(recipe.curriculum, env.levels))
    ]
    levels = levels or [None]
    count = settings.tasks or _DEFAULT_TASKS
    count = min(count, env.size("eval") or count)
    return [
        env.task(TaskKey(recipe.seed, "eval", index, levels[index % len(levels)]))
        for index in range(count)
    ]
