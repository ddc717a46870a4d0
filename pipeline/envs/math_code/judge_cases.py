"""Reads `input_output`, the tests of AReaL, APPS, TACO and verl."""

import json
from decimal import Decimal
from typing import Any

from rollmill.pipeline.inputs.rows import BadRowError
from rollmill.pipeline.scoring.code.suites import CallSuite, StdinSuite


def judge_suite(tests: dict[str, Any]) -> StdinSuite | CallSuite:
    inputs, outputs = tests.get("inputs"), tests.get("outputs")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and inputs):
        raise BadRowError("its tests need `inputs` and `outputs`, as lists that are not empty")
    if len(inputs) != len(outputs):
        raise BadRowError(f"its tests have {len(inputs)} inputs and {len(outputs)} outputs")
    pairs = list(zip(inputs, outputs, strict=True))
    if not (function := tests.get("fn_name")):
        return StdinSuite(cases=[(_stream(given), _stream(wanted)) for given, wanted in pairs])
    if not (isinstance(function, str) and function.isidentifier()):
        raise BadRowError(f"`fn_name` is {function!r}, which cannot name a function")
    # Part of APPS wraps every result in a list, and nothing in a row says which part.
    wrapped = all(
        isinstance(given, list) and isinstance(wanted, list) and len(wanted) == 1
        for given, wanted in pairs
    )
    return CallSuite(function=function, cases=[_call(*pair, wrapped) for pair in pairs])


def _stream(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise BadRowError("without `fn_name`, each input and output must be text")
    return "\n".join(map(str, lines)).replace("\r\n", "\n")


def _call(given: Any, wanted: Any, wrapped: bool) -> tuple[str, list[str]]:
    if isinstance(given, list):
        results = [wanted, wanted[0]] if wrapped else [wanted]
        return json.dumps(given), [json.dumps(result) for result in results]
    text = given if isinstance(given, str) else json.dumps(given)
    lines = [line for line in text.split("\n") if line.strip()]
    if not all(map(_is_json, lines)):
        raise BadRowError("with `fn_name`, each line of an input must be one JSON value")
    result = wanted if isinstance(wanted, str) and _is_json(wanted) else json.dumps(wanted)
    return f"[{','.join(lines)}]", [result]


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=Decimal)
    except (ValueError, RecursionError):
        return False
    return True
