"""The table of tasks and arms, and where each arm's files lie."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, PositiveInt, TypeAdapter, ValidationError

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.files import parse_value
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.store.run_settings import Invocation, resolve

TABLE = Path(__file__).with_name("arms.yaml")
# They decide what is measured, so all the arms of a task share them.
_OF_THE_TASK = re.compile(
    r"(seed|evaluation|sampling\.(prefill|max_tokens)|policy\.(model|revision|adapter))($|\.)"
)


class Arm(BaseModel):
    """arms.yaml describes the keys."""

    model_config = ConfigDict(extra="forbid")

    set: dict[str, Any] = {}
    evaluate: list[PositiveInt] | None = None
    trl: dict[str, Any] | None = None
    teacher: str | None = None
    train_on: str | None = None
    start_from: Literal["start", "last"] = "start"


class LearningTask(BaseModel):
    model_config = ConfigDict(extra="forbid")

    recipe: str
    small: bool = False
    set: dict[str, Any] = {}
    evaluate: list[PositiveInt] = []
    against: list[str] = []
    draw: list[str] = []
    arms: dict[str, Arm]


Table = dict[str, LearningTask]


@dataclass(frozen=True)
class Job:
    """One arm on one seed."""

    out: Path
    task_name: str
    arm_name: str
    seed: int
    task: LearningTask
    arm: Arm
    source: "Job | None"
    """The job that it needs finished: its teacher, or the one whose rollouts it trains on."""

    def __str__(self) -> str:
        return f"{self.task_name}/{self.arm_name}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        return self.out / self.task_name / self.arm_name / f"seed-{self.seed}"

    @property
    def result_file(self) -> Path:
        return self.folder.with_suffix(".json")

    def invocation(self, command: str, fields: dict[str, Any]) -> Invocation:
        fields = self.task.set | {"seed": self.seed} | fields
        return Invocation(command, self.task.recipe, self.task.small, fields)

    def recipe(self, fields: dict[str, Any]) -> Recipe:
        return resolve(self.invocation("run", fields), None)[1]

    def evaluated_rounds(self, last: int) -> list[int]:
        named = self.task.evaluate if self.arm.evaluate is None else self.arm.evaluate
        return sorted({last, *(number for number in named if number < last)})


def read_table(path: Path) -> Table:
    try:
        tree = yaml.safe_load(path.read_text(encoding="utf-8-sig"))
        return TypeAdapter(Table).validate_python(_with_numbers(tree))
    except (OSError, UnicodeError, yaml.YAMLError, ValidationError) as error:
        raise InputError(f"Cannot read the table {path}: {error}") from error


def _with_numbers(value: Any) -> Any:
    """YAML takes 2e-4 for text."""
    if isinstance(value, dict):
        return {key: _with_numbers(own) for key, own in value.items()}
    is_number = isinstance(value, str) and re.fullmatch(r"[\d.]+e[-+]?\d+", value)
    return parse_value(value) if is_number else value


def jobs_for(
    table: Table, out: Path, names: list[str], seeds: list[int], changes: dict[str, Any]
) -> list[Job]:
    """A name is TASK/ARM, or TASK for all its arms."""
    arms = []
    for name in names:
        arms += [name] if "/" in name else [f"{name}/{a}" for a in task_named(table, name).arms]
    jobs = [_changed(_job(table, out, arm, seed), changes) for seed in seeds for arm in arms]
    for job in jobs:
        _refuse_unfit(job)
    return jobs


def task_named(table: Table, name: str) -> LearningTask:
    return _found(table, name, "task")


def _job(table: Table, out: Path, name: str, seed: int, needed_by: tuple[str, ...] = ()) -> Job:
    if name in needed_by:
        raise InputError(f"The arm {name} needs its own result.")
    task_name, _, arm_name = name.partition("/")
    task = task_named(table, task_name)
    arm, source = _found(task.arms, arm_name, f"arm of {task_name}"), None
    if other := arm.teacher or arm.train_on:
        other = other if "/" in other else f"{task_name}/{other}"
        source = _job(table, out, other, seed, (*needed_by, name))
    return Job(out, task_name, arm_name, seed, task, arm, source)


def _found(entries: dict[str, Any], name: str, kind: str) -> Any:
    if name not in entries:
        raise InputError(f"There is no {kind} {name!r}. The table has: {', '.join(entries)}.")
    return entries[name]


def _changed(job: Job, changes: dict[str, Any]) -> Job:
    """A new arm, named after what was changed."""
    arm, name = job.arm.model_copy(deep=True), job.arm_name
    for key, value in sorted(changes.items()):
        if not key.startswith("trl."):
            arm.set[key] = value
        elif arm.trl is None:
            raise InputError(f"{job.arm_name} is not an arm of TRL, so {key} cannot apply.")
        else:
            arm.trl[key.removeprefix("trl.")] = value
        name += "+" + re.sub(r"[^\w.-]+", "_", f"{key.removeprefix('train.')}-{value}")
    return replace(job, arm=arm, arm_name=name)


def _refuse_unfit(job: Job) -> None:
    arm, source = job.arm, job.source
    if source:
        _refuse_unfit(source)
    if key := next(filter(_OF_THE_TASK.match, _dotted(arm.set)), None):
        raise InputError(f"{job}: {key} changes what is measured, so set it for a whole task.")
    if sum(kind is not None for kind in (arm.trl, arm.teacher, arm.train_on)) > 1:
        raise InputError(f"{job}: an arm has only one of `trl`, `teacher` and `train_on`.")
    if arm.train_on and source:
        if source.arm.trl is not None or source.arm.train_on or source.task_name != job.task_name:
            raise InputError(f"{job}: `train_on` names an arm of this task that stores rollouts.")
    elif not source and job.recipe(arm.set).warm_start.demonstrations:
        raise InputError(f"{job}: this measures RL alone, so set warm_start.demonstrations to 0.")


def _dotted(fields: dict[str, Any]) -> list[str]:
    names = []
    for key, value in fields.items():
        names += [f"{key}.{own}" for own in _dotted(value)] if isinstance(value, dict) else [key]
    return names
