"""A code task's tests as verl's `ground_truth`. Values are copied as text, to stay exact."""

import json
import re
from collections.abc import Iterator

from pydantic import ValidationError

from rollmill.pipeline.scoring.code.suites import CallSuite, StdinSuite, suite_from

_SCANNER = json.JSONDecoder(parse_int=str, parse_float=str)
_ITEM_START = re.compile(r"[^,\s\]]")


def apart_from_tests(answer: str | None, payload: str | None) -> tuple[str | None, str | None]:
    """The ground truth, and the rest of the payload."""
    rest = json.loads(payload or "{}")
    try:
        suite = suite_from(rest.pop("tests"))
    except (KeyError, ValidationError):  # a user's environment, with a payload of its own
        return answer, payload
    if isinstance(suite, StdinSuite):
        inputs, outputs = zip(*suite.cases, strict=True)
        truth = json.dumps({"inputs": inputs, "outputs": outputs})
    elif isinstance(suite, CallSuite):
        truth = _calls(suite)
    else:  # verl has no form for test code
        truth = suite.model_dump_json()
    return truth, json.dumps(rest, ensure_ascii=False) if rest else None


def _calls(suite: CallSuite) -> str:
    inputs = [arguments for arguments, _ in suite.cases]
    outputs = [results[0] for _, results in suite.cases]
    # Two results are APPS's, with and without a list around them; only its own form says so.
    if all(len(results) == 1 for _, results in suite.cases):
        inputs = [json.dumps("\n".join(_items(arguments))) for arguments in inputs]
        outputs = [json.dumps(result) for result in outputs]
    lists = f'"inputs": [{", ".join(inputs)}], "outputs": [{", ".join(outputs)}]'
    return f'{{"fn_name": {json.dumps(suite.function)}, {lists}}}'


def _items(array: str) -> Iterator[str]:
    end = array.index("[") + 1
    while item := _ITEM_START.search(array, end):
        _, end = _SCANNER.raw_decode(array, item.start())
        yield array[item.start() : end]
