"""Reads a programming task from a row of AReaL, APPS, verl, HumanEval or MBPP."""

from typing import Any

from pydantic import ValidationError

from rollmill.pipeline.envs.columns.cells import as_list, as_object, as_text, nested
from rollmill.pipeline.envs.columns.prompts import followed_by, mentions, read_prompt, read_question
from rollmill.pipeline.envs.math_code.suite_readers import (
    assert_suite,
    humaneval_suite,
    input_output_suite,
)
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.scoring.code.suites import CallSuite, PythonSuite, Suite
from rollmill.schemas.records import Message

_TEST_COLUMNS = ("input_output", "test_list", "entry_point")
_SOLUTION_COLUMNS = ("canonical_solution", "code", "solution")
CODE_COLUMNS = (
    *_TEST_COLUMNS,
    *("test", "test_imports", "test_setup_code", "challenge_test_list", "starter_code"),
    *(*_SOLUTION_COLUMNS, "solutions", "reward_model"),
)


def is_code(row: Row) -> bool:
    """By the row's `task` or `ability` if that says so, else by whether it has tests."""
    column = row.column("task") or row.column("ability")
    if column and as_text(row.fields[column]).strip().lower() in ("math", "code"):
        return as_text(row.take(column)).strip().lower() == "code"
    return row.get(*_TEST_COLUMNS) is not None or _verl_tests(row) is not None


def code_task(row: Row, instruction: str) -> Task:
    asked, solution = row.prompt or row.fields[read_question(row)[0]], _solution(row)
    suite: Suite
    if asserts := [as_text(test).strip() for test in as_list(row.get("test_list"), "test_list")]:
        preamble = [*as_list(row.get("test_imports"), "test_imports"), row.get("test_setup_code")]
        suite = assert_suite(asserts, "\n".join(map(as_text, filter(None, preamble))), solution)
        # Nothing else names the function. The other tests stay unseen.
        prompt = followed_by(
            read_prompt(row).turns, f"It must pass tests such as:\n{asserts[0]}", instruction
        )
    elif row.get("test") is not None and row.get("entry_point") is not None:
        start, entry_point = _code(asked), as_text(row.get("entry_point")).strip()
        suite = humaneval_suite(start, _code(row.get("test")), entry_point)
        if suite.stub:
            asked = f"Complete this Python function.\n\n{fenced(start)}"
            prompt = read_prompt(row, question=asked).turns
            if solution.lstrip("\n")[:1].isspace():
                solution = f"{start.rstrip()}\n{solution}"
        elif not mentions(prompt := read_prompt(row).turns, entry_point):
            prompt = followed_by(prompt, f"Name the function `{entry_point}`.")
        prompt = followed_by(prompt, instruction)
    elif (tests := _verl_tests(row)) and tests.get("kind") == "python":  # from `rollmill export`
        try:
            suite = PythonSuite.model_validate(tests)
        except ValidationError:
            raise BadRowError("its tests of kind `python` need `cases` and `names`") from None
        prompt = read_prompt(row).turns
    elif tests := as_object(row.get("input_output"), "input_output") or _verl_tests(row):
        suite = input_output_suite(tests)
        starter = _code(row.get("starter_code"))
        prompt = _input_output_prompt(read_prompt(row).turns, suite, starter, instruction)
    else:
        raise BadRowError(
            "it has no tests: `input_output`, `test_list`, or `test` with `entry_point`"
        )
    payload = {"tests": suite.model_dump(mode="json")} | (
        {"solution": solution} if solution else {}
    )
    return Task(prompt, payload=payload)


def fenced(code: str) -> str:
    fence = "```"
    while fence in code:
        fence += "`"
    trimmed = code.strip("\n").rstrip()
    return f"{fence}python\n{trimmed}\n{fence}"


def _input_output_prompt(
    prompt: list[Message], suite: Suite, starter: str, ask: str
) -> list[Message]:
    """Adds what the tests need and the prompt does not say."""
    asks_for_a_block = mentions(prompt, "```python")
    if starter and not mentions(prompt, starter.strip()):
        prompt = followed_by(prompt, f"Start from this code.\n\n{fenced(starter)}")
    if isinstance(suite, CallSuite):
        if not mentions(prompt, suite.function):
            prompt = followed_by(prompt, f"Name the function `{suite.function}`.")
    elif not asks_for_a_block and ask:
        ask = f"Read from standard input and print the result. {ask}"
    return prompt if asks_for_a_block else followed_by(prompt, ask)


def _verl_tests(row: Row) -> dict[str, Any] | None:
    tests = nested(
        as_object(row.get("reward_model"), "reward_model").get("ground_truth"), "ground_truth"
    )
    is_suite = isinstance(tests, dict) and ("inputs" in tests or tests.get("kind") == "python")
    return tests if is_suite else None


def _solution(row: Row) -> str:
    listed = as_list(row.get("solutions"), "solutions")
    return _code(row.get(*_SOLUTION_COLUMNS) or next(iter(listed), None))


def _code(value: object) -> str:
    return "" if value is None else as_text(value).replace("\r\n", "\n")
