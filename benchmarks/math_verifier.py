"""False accepts, false rejects and speed of the math verifier, beside plain Math-Verify."""

import json
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rollmill.pipeline.scoring.math.verifier import MathVerifier

Check = Callable[[str, str], bool | None]
"""Takes a reply and a gold answer. None is an error."""

# Not in any file, and enough to make both verifiers load their parser before the clock starts.
_WARM_UP = (r"\boxed{\sqrt{98}}", r"7\sqrt{2}")


class Case(NamedTuple):
    reply: str
    gold: str
    expected: bool


def labelled_cases(rows: list[dict[str, Any]]) -> list[Case]:
    return [Case(row["completion"], row["answer"], row["expected"]) for row in rows]


def solution_cases(rows: list[dict[str, Any]]) -> list[Case]:
    """Each solution against its own answer, and against the next answer that is another one."""
    cases = []
    values = [row["answer"].rpartition("=")[2] for row in rows]  # `x=5` is not another than `5`
    for index, row in enumerate(rows):
        later = (*range(index + 1, len(rows)), *range(index))
        other = next(rows[at]["answer"] for at in later if values[at] != values[index])
        cases += [Case(row["solution"], row["answer"], True), Case(row["solution"], other, False)]
    return cases


FILES = {
    "math-cases.jsonl": labelled_cases,
    "gsm8k-graded.jsonl": labelled_cases,
    "math500.jsonl": solution_cases,
}


@contextmanager
def _ours() -> Iterator[Check]:
    with closing(MathVerifier(workers=1)) as verifier:
        yield lambda reply, gold: verifier.check(reply, [gold]).correct


@contextmanager
def _plain_math_verify() -> Iterator[Check]:
    """With its defaults, which need the main thread and report errors as wrong answers."""
    from math_verify import parse, verify

    yield lambda reply, gold: verify(parse(f"${gold}$"), parse(reply))


VERIFIERS = {"rollmill": _ours, "Math-Verify": _plain_math_verify}


def _tally(verifier: str, cases: list[Case]) -> dict[str, Any]:
    with VERIFIERS[verifier]() as check:
        check(*_WARM_UP)
        started = time.perf_counter()
        outcomes = [(check(case.reply, case.gold), case.expected) for case in cases]
        seconds = time.perf_counter() - started
    return {
        "cases": len(cases),
        "false_accepts": outcomes.count((True, False)),
        "false_rejects": outcomes.count((False, True)),
        "errors": sum(verdict is None for verdict, _ in outcomes),
        "verdicts_per_s": len(cases) / seconds,
    }


def measure(data: Path) -> list[dict[str, Any]]:
    """One row for each file and verifier: one caller, empty caches, start-up not counted."""
    results = []
    for name, make_cases in FILES.items():
        with (data / name).open(encoding="utf-8") as lines:
            cases = make_cases([json.loads(line) for line in lines])
        for verifier in VERIFIERS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
                counts = new_process.submit(_tally, verifier, cases).result()
            results.append({"verifier": verifier, "file": name, **counts})
    return results
