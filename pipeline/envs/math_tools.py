"""The `math-tools` environment: math problems, with Python to calculate in."""

import dataclasses
import json
from collections.abc import Sequence

from rollmill.pipeline.envs.columns.cells import as_text
from rollmill.pipeline.envs.math_code.environments import Math, MathCodeSettings
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.inputs.rows import Row
from rollmill.pipeline.recipe.section import ToolEntry
from rollmill.pipeline.scoring.verdict import after_thinking
from rollmill.schemas.records import Message


class MathToolsSettings(MathCodeSettings):
    tools: list[ToolEntry] = ["python"]
    math_instruction: str = "Calculate with the python tool. Put your final answer in \\boxed{}."
    """Appended to a prompt that does not say how to answer. It may be empty."""


class MathTools(Math):
    Settings = MathToolsSettings
    columns = (*Math.columns, "program")
    own_tasks = "math_tools.jsonl"

    def task_from(self, row: Row) -> Task:
        task = super().task_from(row)
        if (program := row.get("program")) is None:
            return task
        payload = (task.payload or {}) | {"program": as_text(program)}
        return dataclasses.replace(task, payload=payload)

    def demonstration(self, task: Task, prefill: str) -> str | Sequence[str | Message]:
        """It runs the row's `program`, and then answers. Without one, it is that of `math`."""
        if (program := (task.payload or {}).get("program")) is None:
            return super().demonstration(task, prefill)
        start = prefill + "</think>" * (after_thinking(prefill) is None)
        function = {"name": "python", "arguments": json.dumps({"code": program})}
        call = {"id": "call_0", "type": "function", "function": function}
        return [
            {"role": "assistant", "content": start, "tool_calls": [call]},
            f"{start}The answer is \\boxed{{{task.answer}}}.",
        ]
