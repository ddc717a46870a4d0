"""The `code-repair` environment: write a program, see a test that it fails, and try again."""

import dataclasses
import json
import re
from dataclasses import dataclass

from pydantic import Field, PositiveInt

from rollmill.pipeline.envs.episode import Episode, StepResult
from rollmill.pipeline.envs.math_code.code_tasks import fenced
from rollmill.pipeline.envs.math_code.environments import Code, MathCodeSettings
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.scoring.code.extraction import last_program
from rollmill.pipeline.scoring.code.suites import CallSuite, StdinSuite, Suite, suite_from
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.pipeline.text import shortened

_AGAIN = "Give the whole program in one ```python block."
_SHOWN_CHARS = 1000
# A replay must get the same words, so only those errors keep their message that speak of the
# program's text. The others may quote a value, which may be an address, a time or a random number.
_REPEATABLE = re.compile(
    r"wrong (output|result)$|over the [\w ]+ limit$"
    r"|(Syntax|Indentation|Name|UnboundLocal|ModuleNotFound|Attribute|Type)Error: (?!.*0x).*"
    r"|[\w.]*(Error|Exception)\b"
)


class CodeRepairSettings(MathCodeSettings):
    max_turns: PositiveInt = 4
    visible_share: float = Field(default=0.5, gt=0, lt=1)
    """The share of each task's tests, from the first on, that the model may be shown. At least one
    is visible, and at least one hidden."""


class CodeRepair(Code):
    Settings = CodeRepairSettings
    settings: CodeRepairSettings

    def task_from(self, row: Row) -> Task:
        task = super().task_from(row)
        if len(_different_cases(_suite(task))) < 2:
            raise BadRowError(
                "it has only one test, and code-repair needs one to show and one to hide "
                "(the recipe code takes such a task)"
            )
        return task

    def episode(self, task: Task) -> Episode:
        cases = _different_cases(suite := _suite(task))
        shown = max(1, int(len(cases) * self.settings.visible_share))
        return _Repair(self, task, suite.model_copy(update={"cases": cases[:shown]}))


@dataclass
class _Repair(Episode):
    env: CodeRepair
    task: Task
    visible: Suite
    has_state = False

    def step(self, reply: Reply) -> StepResult:
        """Whether the episode goes on, and all that it says, depend on the visible tests alone."""
        if reply.cut_off:
            return self.score(reply)
        payload = {"tests": self.visible.model_dump(mode="json")}
        verdict = self.env.score(dataclasses.replace(self.task, payload=payload), reply)
        if verdict.status != "ok":
            return verdict
        if verdict.correct:
            return None
        if not (failed := re.match(r"test (\d+): (.*)", verdict.given_answer or "")):
            return f"Your reply has no program. {_AGAIN}"
        cause = found[0] if (found := _REPEATABLE.match(failed[2])) else "it ended abnormally"
        test = _described(self.visible, int(failed[1]) - 1)
        return f"Your program fails this test ({cause}).\n\n{test}\n\nMend it. {_AGAIN}"

    def score(self, reply: Reply) -> Verdict | None:
        """The last program counts, unless the token limit cut it off."""
        later = reply.messages[len(self.task.prompt) :]
        *earlier, _ = (turn["content"] or "" for turn in later if turn["role"] == "assistant")
        if not reply.cut_off and last_program(reply.text):
            return None
        last = next(filter(last_program, reversed(earlier)), None)
        return None if last is None else self.env.score(self.task, Reply(last))


def _suite(task: Task) -> Suite:
    return suite_from((task.payload or {})["tests"])


def _different_cases(suite: Suite) -> list[object]:
    """A copy of a visible test would not be hidden."""
    return list({json.dumps(case): case for case in suite.cases}.values())


def _described(suite: Suite, place: int) -> str:
    if isinstance(suite, StdinSuite):
        given, wanted = (shortened(text, _SHOWN_CHARS) for text in suite.cases[place])
        return f"Input:\n{given.rstrip()}\n\nExpected output:\n{wanted.rstrip()}"
    if isinstance(suite, CallSuite):
        arguments, results = suite.cases[place]
        given, wanted = (shortened(text, _SHOWN_CHARS) for text in (arguments, results[-1]))
        return f"Arguments of {suite.function}, in JSON: {given}\nExpected result: {wanted}"
    return fenced(shortened(suite.cases[place], _SHOWN_CHARS))
