"""Finds the columns of a task file that nothing read."""

from collections import defaultdict

from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import column_key, list_names
from rollmill.pipeline.inputs.records import is_blank
from rollmill.pipeline.inputs.rows import Row
from rollmill.pipeline.inputs.source import Source

_ROWS_COMPARED = 500
_ANSWERS_A_PROMPT = 3  # on average; a few repeated questions with other answers are mere dirt
_LONGEST_EXACT_ANSWER = 40  # longer ones are examples, of which a prompt may well have several


class UnusedColumns:
    def __init__(self) -> None:
        self._has_values: dict[str, bool] = {}
        self._used: set[str] = set()
        self._rows = 0
        self._answers = defaultdict[str, set[str]](set)
        self._values = defaultdict[tuple[str, str], set[int]](set)

    def note(self, row: Row, task: Task) -> None:
        self._used |= row.used
        for name, value in row.fields.items():
            self._has_values[name] = self._has_values.get(name) or not is_blank(value)
        self._rows += 1
        if self._rows <= _ROWS_COMPARED and len(task.answer or "") <= _LONGEST_EXACT_ANSWER:
            self._answers[task.prompt_hash].add(task.answer or "")
            for name in set(row.unmapped_columns()) - row.used:
                self._values[name, task.prompt_hash].add(hash(str(row.fields[name])))

    def names(self) -> list[str]:
        return [name for name, has in self._has_values.items() if has and name not in self._used]

    def refuse_a_mistyped_name(self, source: Source) -> None:
        """The column that was meant would be sent."""
        keys = set(map(column_key, self._has_values))
        if unknown := [name for name in source.ignore_columns if column_key(name) not in keys]:
            raise InputError(
                f"{source.path} has no column {list_names(unknown)}, which `ignore_columns` names. "
                f"It has: {list_names(self._has_values)}."
            )

    def refuse_a_missing_part(self, source: Source) -> None:
        """Whatever its name, a column is part of the task if the answer changes with it."""
        answers = sum(map(len, self._answers.values()))
        varying = {name for (name, _), values in self._values.items() if len(values) > 1}
        names = [name for name in self.names() if name in varying]
        if names and answers >= _ANSWERS_A_PROMPT * len(self._answers):
            raise InputError(
                f"Rows of {source.path} have the same prompt and different answers, so a part of "
                f"the task seems to be in a column that is not sent: {list_names(names)}. Set the "
                f"file's `columns.context` or `columns.input` to it, as in "
                f"--set env.tasks.columns.input={names[0]}, or name them in `ignore_columns`."
            )
