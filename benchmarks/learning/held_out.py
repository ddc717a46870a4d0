"""The held-out tasks of a task and seed: baselines, a policy's scores, and their intervals."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

import polars as pl

from rollmill.pipeline.durable import read_json, remove, write_json
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.guess_number import GuessNumber
from rollmill.pipeline.envs.registry import environment_class
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.evaluation.held_out import EvaluationSet
from rollmill.pipeline.evaluation.results import evaluation_rows
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.run.evaluate import evaluate
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.statistics import paired_interval, task_interval
from rollmill.pipeline.store.folder import RunFolder

from .arms import Job
from .curves import HeldOut, Scores, exclusively


def held_out_of(job: Job) -> HeldOut:
    """By the task's settings alone, so that they are the same for all its arms."""
    recipe = job.recipe({})
    with closing(environment_class(recipe.env.name)(recipe.env)) as env:
        held_out = EvaluationSet(recipe, env)
        tasks = list(held_out.tasks)
        baseline, scores = max(blind_policies(env, tasks), key=lambda own: sum(own[1]))
    numbers: dict[str, int] = {}
    prompts = [numbers.setdefault(task.prompt_hash, len(numbers)) for task in tasks]
    return HeldOut(name=held_out.name, prompts=prompts, baseline=baseline, baseline_scores=scores)


def blind_policies(env: Environment, tasks: Sequence[Task]) -> Iterator[tuple[str, Scores]]:
    """Those that solve nothing. Each is fitted to these very tasks, which favours it."""
    [(commonest, _)] = Counter(task.answer for task in tasks).most_common(1)
    yield (
        f"always {commonest}",
        [float(commonest is not None and task.answer == commonest) for task in tasks],
    )

    if isinstance(env, GuessNumber):
        secrets = defaultdict[str, Counter[str | None]](Counter)
        for task in tasks:
            secrets[task.prompt_hash][task.answer] += 1
        turns = env.settings.max_turns
        yield (
            f"{turns} fixed guesses a list",
            [float(t.answer in dict(secrets[t.prompt_hash].most_common(turns))) for t in tasks],
        )

    listed = [re.findall(r"\d+", task.prompt[-1]["content"] or "") for task in tasks]
    for place in range(max(map(len, listed))):
        for step, side in ((1, "left"), (-1, "right")):
            given = (numbers[::step][place : place + 1] for numbers in listed)
            yield (
                f"number {place + 1} from the {side}",
                [float(own == [task.answer]) for own, task in zip(given, tasks, strict=True)],
            )


def start_scores(job: Job, held_out: HeldOut) -> Scores:
    """The first arm to need them evaluates the model, and the others wait for it."""
    recipe = job.recipe({})
    replies = recipe.sampling.model_dump(exclude={"group_size", "temperature"})
    key = stable_hash(
        held_out.name,
        replies,
        *(own.model_dump(mode="json") for own in (recipe.env, recipe.policy)),
    )
    folder = job.out / job.task_name / ".start" / f"seed-{job.seed}-{key[:8]}"
    with exclusively(folder):
        if not (saved := folder.with_suffix(".json")).exists():
            write_json(saved, {"scores": policy_scores(job, held_out, None, folder)})
        return read_json(saved)["scores"]


def policy_scores(job: Job, held_out: HeldOut, policy: Path | None, folder: Path) -> Scores:
    """By `rollmill evaluate`, whichever trainer made the policy."""
    fields: dict[str, Any] = {"policy.adapter": str(policy)} if policy else {}
    if share := getattr(job.recipe({}).env, "eval_share", None):
        fields["env.eval_share"] = share  # or all of a task file would be evaluated
    remove(folder)
    with open_run(job.invocation("evaluate", fields), RunFolder(folder)) as context:
        assert context.held_out is not None
        if context.held_out.name != held_out.name:
            raise RollmillError(
                "The held-out tasks have changed since it was trained: add --again."
            )
        result = evaluate(context, context.held_out, 0)
        if result.errors:
            raise RollmillError(f"{result.errors} held-out tasks got no verdict: see {folder}.")
        rows = evaluation_rows(context.folder, context.held_out, result.version)
        # A graded score gives part marks, and accuracy does not.
        is_right = pl.coalesce(pl.col("correct").cast(pl.Float64), "score").alias("score")
        by_task = rows.filter(status="ok").select("task_index", is_right).group_by("task_index")
        return by_task.mean().sort("task_index").collect()["score"].to_list()


def by_prompt(scores: Scores, held_out: HeldOut) -> Scores:
    """The units of an interval, as games with one prompt begin alike. The mean stays the same."""
    totals = [0.0] * (max(held_out.prompts) + 1)
    for prompt, score in zip(held_out.prompts, scores, strict=True):
        totals[prompt] += score
    return [total * len(totals) / len(scores) for total in totals]


def accuracy_interval(units: Scores) -> tuple[float, float]:
    return task_interval(units, samples=1 if set(units) <= {0, 1} else 2)


def paired_gain(before: Scores, after: Scores) -> tuple[float, tuple[float, float]]:
    changes = [new - old for old, new in zip(before, after, strict=True)]
    return fmean(changes), paired_interval(changes)[0]
