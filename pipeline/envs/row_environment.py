"""The base of environments whose tasks are the rows of a file or a Hub dataset."""

import dataclasses
import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from importlib import resources
from typing import Any, ClassVar, TypeVar

from pydantic import Field, field_validator

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.columns.prompts import PROMPT_COLUMNS
from rollmill.pipeline.envs.columns.template import Template
from rollmill.pipeline.envs.columns.unused import UnusedColumns
from rollmill.pipeline.envs.disk_list import DiskList
from rollmill.pipeline.envs.rewards.term import Term, names_in, refuse_unknown_columns
from rollmill.pipeline.envs.splits import shuffled_position, split_of
from rollmill.pipeline.envs.task import Split, Task, TaskKey, with_row
from rollmill.pipeline.envs.task_file import TaskFile, told_apart
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns, list_names
from rollmill.pipeline.inputs.dataset_splits import Purpose
from rollmill.pipeline.inputs.records import is_blank
from rollmill.pipeline.inputs.rows import BadRowError, Row, read_rows
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.recipe.section import EnvSettings

log = logging.getLogger(__name__)

_T = TypeVar("_T")

ID_COLUMNS = ("task_id", "query_id", "id", "unique_id", "uid")
_SMALL_FIELD_CHARS = 512
_SKIPS_SHOWN = 5
_LEAST_SHARE_OF_OWN_TASKS = 0.2  # they are so few that a twentieth would evaluate nothing


class RowSettings(EnvSettings):
    tasks: Source | None = None
    """The file or Hub dataset (`--tasks`). Default: the environment's own tasks."""
    eval_share: float = Field(default=0.05, ge=0, lt=1)
    """The share of the tasks that is held out, by a hash of each prompt. Of your own file, only a
    `run` that trains holds any out unless you set this."""
    template: str | None = None
    """The prompt, with `{name}` for each column that goes in it, or a `.txt` or `.md` file of it
    (`--template`). Default: the row's own prompt."""
    system: str | None = None
    """The system prompt, in place of any that a row has (`--system`). Written as `template` is."""

    @field_validator("template", "system", mode="before")
    @classmethod
    def _lone_name(cls, value: Any) -> Any:
        """YAML reads `{text}` as a mapping."""
        is_name = isinstance(value, dict) and list(value.values()) == [None]
        return f"{{{next(iter(value))}}}" if is_name else value


@dataclasses.dataclass
class _SeenColumns:
    unused: UnusedColumns = dataclasses.field(default_factory=UnusedColumns)
    filled: set[str] = dataclasses.field(default_factory=set)
    """Those that a reward function can take."""


class RowEnvironment(Environment):
    Settings: ClassVar[type[EnvSettings]] = RowSettings
    columns: ClassVar[tuple[str, ...]] = ()
    """Every column name that `task_from` knows. Other small columns go to `metadata`."""
    own_tasks: ClassVar[str | None] = None
    """A file in rollmill's data/, for when the user gives none."""
    skipped = 0

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self._template, self._system = (
            Template(text, f"env.{name}") if (text := getattr(settings, name)) else None
            for name in ("template", "system")
        )
        if self._template and not self._template.names:
            raise InputError(
                "env.template names no column, so every row would get the same prompt. Write a "
                "column's name in single braces, as in 'Summarise: {text}'."
            )
        if (self._template or self._system) and not (settings.tasks or self.own_tasks):
            raise InputError("env.template and env.system are for the rows of --tasks FILE.")

    @abstractmethod
    def task_from(self, row: Row) -> Task:
        """Raises BadRowError with the reason. The id and small fields are added afterwards."""

    def optional_columns(self) -> tuple[str, ...]:
        """Those of `columns` that a task can do without."""
        return PROMPT_COLUMNS if self._template else ()

    def split_key(self, task: Task) -> str:
        return task.prompt_hash

    def task(self, key: TaskKey) -> Task:
        if not (size := self.size(key.split)):
            use = "training" if key.split == "train" else "evaluation"
            other = "" if key.split == "train" else ", or give evaluation.file"
            raise InputError(f"No task is left for {use}: change env.eval_share{other}.")
        return self.file.tasks[key.split][shuffled_position(key.index, size, key.seed, key.split)]

    def size(self, split: Split) -> int | None:
        self.file.read_all()
        return len(self.file.tasks[split])

    def read_tasks(self, source: Source) -> Sequence[Task]:
        return DiskList(told_apart(self.rows(source, _task_alone, purpose="evaluate")))

    def check_reward_parameters(self) -> None:
        if self.settings.tasks is None and self.own_tasks is None:  # `rows` checks all others
            super().check_reward_parameters()

    def source(self) -> Source:
        given: Source | None = self.settings.tasks
        if given is None and self.own_tasks is None:
            raise InputError(f"The environment {self.settings.name} needs --tasks FILE.")
        return given or Source(path=str(resources.files("rollmill.data") / str(self.own_tasks)))

    def rows(
        self,
        source: Source,
        finish: Callable[[Task, Row], _T],
        more_columns: tuple[str, ...] = (),
        purpose: Purpose = None,
        seen: _SeenColumns | None = None,
    ) -> Iterator[_T]:
        """`finish` may read `more_columns`, and may refuse the row too."""
        known = (*self.columns, *ID_COLUMNS, *more_columns)
        seen, terms = seen or _SeenColumns(), self.reward_terms()
        unused, filled = seen.unused, seen.filled

        def parse(row: Row) -> _T:
            not_the_tasks = {row.column(name) for name in more_columns}
            columns = {name: own for name, own in row.fields.items() if name not in not_the_tasks}
            task, own_id = self._task_of(row), row.get(*ID_COLUMNS)
            if task.answer is None and (needy := [own for own in terms if own.needs_answer]):
                raise BadRowError(f"it has no `answer`, which the reward {needy[0].name} needs")
            wanted = _wanted_columns(row, terms, more_columns)
            filled.update(name for name, value in wanted.items() if value is not None)
            complete = with_row(
                task,
                id=task.id or (None if own_id is None else str(own_id).strip()),
                metadata=_small_fields(row, known) | wanted | task.metadata,
                columns=columns,
                column_notes=row.notes or None,
                row_number=row.number,
                parent_rollout_id=row.parent_rollout_id,
            )
            filled.update(names_in(task))
            finished = finish(complete, row)
            unused.note(row, complete)
            return finished

        before = self.skipped
        named = (name for own in (self._template, self._system) if own for name in own.names)
        ours = KnownColumns(known)
        optional = (*self.optional_columns(), *(name for name in named if name not in ours))
        yield from read_rows(
            source, parse, expected=known, optional=optional, purpose=purpose, on_skip=self._skip
        )
        if self.skipped > before:
            log.warning("Skipped %d bad rows of %s.", self.skipped - before, source.path)
        self._check_columns(source, seen)
        if not self._template and (names := unused.names()):
            log.info("Columns of %s that are not used: %s", source.path, list_names(names))

    def _check_columns(self, source: Source, seen: _SeenColumns) -> None:
        refuse_unknown_columns(self.reward_terms(), seen.filled)
        seen.unused.refuse_a_mistyped_name(source)
        if not self._template:  # with one, the user has said which columns are sent
            seen.unused.refuse_a_missing_part(source)

    def scored_columns(self) -> list[str]:
        """Those that it or a reward names, beside the prompt's. `publish` keeps the others back."""
        own = [name for name in self.columns if name not in PROMPT_COLUMNS]
        return sorted({*own, *(name for term in self.reward_terms() for name in term.columns)})

    def with_wanted_columns(self, task: Task) -> Task:
        """A stored task, with the columns that this recipe's rewards take and its run's did not."""
        if task.columns is None or not (terms := self.reward_terms()):
            return task
        mapping = self.settings.tasks.columns if self.settings.tasks else {}
        wanted = _wanted_columns(Row(task.columns, "the stored row", mapping), terms, ())
        return dataclasses.replace(task, metadata=wanted | task.metadata)

    def _task_of(self, row: Row) -> Task:
        """`task_from`, under the recipe's template and system prompt."""
        if self._template:
            row = row.with_prompt(self._template.render(row))
            self._template.refuse_an_empty_row(row)
        task = self.task_from(row)
        if self._system is None or not (system := self._system.render(row)).strip():
            return task
        has_own = task.prompt[0]["role"] in ("system", "developer")
        prompt = [{"role": "system", "content": system}, *task.prompt[has_own:]]
        return dataclasses.replace(task, prompt=prompt)

    def _skip(self, message: str) -> None:
        self.skipped += 1
        if self.skipped <= _SKIPS_SHOWN:
            log.warning("%s", message)

    @cached_property
    def file(self) -> TaskFile:
        source, share, seen = self.source(), self.settings.eval_share, _SeenColumns()
        if share and self.settings.tasks is None:
            share = max(share, _LEAST_SHARE_OF_OWN_TASKS)
        return TaskFile(
            self.rows(source, _task_alone, purpose="train", seen=seen),
            lambda task: split_of(self.split_key(task), share) if share else "train",
            lambda: self._check_columns(source, seen),
        )


def _task_alone(task: Task, row: Row) -> Task:
    return task


def _wanted_columns(row: Row, terms: list[Term], taken: tuple[str, ...]) -> dict[str, Any]:
    """Whole, and in `metadata`, so that `rescore` has them too."""
    wanted = {}
    if any(term.wants_all_columns for term in terms):
        left_out = {*row.faults, *(row.column(name) for name in taken)}
        wanted = {name: row.take(name) for name in row.fields if name not in left_out}
    for term in terms:
        for name, is_needed in term.columns.items():
            column = row.column(name)
            if column is None and not is_blank(row.fields.get(name)):
                column = name  # `ignore_columns` keeps it from the model alone
            read = row.quote if term.asks_judge else row.take
            value = None if column is None else read(column)
            if value is not None or is_needed:
                wanted[name] = value
    return {name: None if _is_nan(value) else value for name, value in wanted.items()}


def _is_nan(value: object) -> bool:
    """JSON has no word for it, or for infinity."""
    return isinstance(value, float) and not math.isfinite(value)


def _small_fields(row: Row, known: tuple[str, ...]) -> dict[str, Any]:
    """But for those that the task holds already."""
    unsent = row.each_column(PROMPT_COLUMNS) - row.used
    used = row.each_column(known) - unsent
    return {
        name: value
        for name, value in row.fields.items()
        if name not in used and len(str(value)) <= _SMALL_FIELD_CHARS and not _is_nan(value)
    }
