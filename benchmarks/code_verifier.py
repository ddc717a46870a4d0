"""The code verifier on HumanEval: canonical solutions should pass, and emptied ones fail."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rollmill.pipeline.envs.math_code.code_tasks import fenced
from rollmill.pipeline.envs.math_code.suite_readers import humaneval_suite
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.sandbox.launcher import CPUS
from rollmill.pipeline.scoring.code.verifier import CodeVerifier

FILE = "humaneval.jsonl"


def measure(data: Path) -> list[dict[str, Any]]:
    replies, suites, expected = [], [], []
    for row in map(json.loads, (data / FILE).read_text(encoding="utf-8").splitlines()):
        prompt, body = row["prompt"], row["canonical_solution"]
        for source, passes in ((prompt + body, True), (body, True), (prompt + "    pass", False)):
            replies.append(fenced(source))
            suites.append(humaneval_suite(prompt, row["test"], row["entry_point"]))
            expected.append(passes)

    verifier = CodeVerifier()
    if problem := verifier.problem():
        raise RollmillError(f"There is no working sandbox: {problem}")
    with ThreadPoolExecutor(CPUS) as pool:
        started = time.perf_counter()
        verdicts = list(pool.map(verifier.check, replies, suites))
        seconds = time.perf_counter() - started
    pairs = [(verdict.correct, passes) for verdict, passes in zip(verdicts, expected, strict=True)]
    return [
        {
            "verifier": "rollmill code",
            "file": FILE,
            "cases": len(pairs),
            "false_accepts": pairs.count((True, False)),
            "false_rejects": pairs.count((False, True)),
            "errors": sum(verdict.status != "ok" for verdict in verdicts),
            "verdicts_per_s": len(pairs) / seconds,
        }
    ]
