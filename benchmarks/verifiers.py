"""Each verifier's false accepts, false rejects and speed, beside plain Math-Verify.

    python benchmarks/verifiers.py DATA

DATA holds math-cases.jsonl, gsm8k-graded.jsonl, math500.jsonl and humaneval.jsonl.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from rollmill.flows.display import TextTable, as_text

RUNS = 3
COUNTS = ("cases", "false_accepts", "false_rejects", "errors")


def measure_once(data: Path) -> list[dict]:
    """In a new process, so that no cache of an earlier run helps either side."""
    output = subprocess.check_output([sys.executable, __file__, "--once", data])
    return json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--once", action="store_true", help="one run, as JSON")
    arguments = parser.parse_args()
    if arguments.once:
        import code_verifier
        import math_verifier

        data = arguments.data
        print(json.dumps([*math_verifier.measure(data), *code_verifier.measure(data)]))
        return

    rows = [
        [
            runs[0]["file"],
            runs[0]["verifier"],
            *(str(max(run[name] for run in runs)) for name in COUNTS),
            f"{median(run['verdicts_per_s'] for run in runs):,.0f}",
        ]
        for runs in zip(*(measure_once(arguments.data) for _ in range(RUNS)), strict=True)
    ]
    print(as_text([TextTable(["file", "verifier", *COUNTS, "verdicts_per_s"], rows)]))


if __name__ == "__main__":
    main()
