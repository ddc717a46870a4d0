"""What GRPO adds to a warm start on letter counting, beside the same time spent on more SFT.

    python benchmarks/learning.py OUT [--jobs 2]

The recipe is learning.yaml. The first seed is also run at staleness 4, with and without the
decoupled objective. The same command resumes. The figures are in OUT/results.json.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from learning_arms import COUPLED, DECOUPLED, Arms, Result
from learning_report import report

from rollmill.flows.display import as_markdown
from rollmill.pipeline.durable import write_json
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.recipe.files import parse_value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="arms at once, each in a process")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--no-stale", action="store_true", help="leave out the stale arms")
    parser.add_argument(
        "--set", action="append", default=[], metavar="FIELD=VALUE", help="changes the recipe"
    )
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not all("=" in change for change in arguments.set):
        parser.error("--set takes FIELD=VALUE")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    out, seeds = arguments.out.absolute(), list(dict.fromkeys(arguments.seeds))
    changes = (change.split("=", 1) for change in arguments.set)
    arms = Arms(out, {name: parse_value(value) for name, value in changes})
    if arguments.jobs > 1:
        threads = max(1, (os.cpu_count() or 1) // arguments.jobs)
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))

    results: list[Result] = []
    failed = False
    # Spawned, as neither CUDA nor Polars survives a fork.
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        shared_start = pool.submit(arms.warm_start, seeds[0])
        jobs = {f"seed {seed}": pool.submit(arms.grpo_and_control, seed) for seed in seeds[1:]}
        shared_start.result()
        jobs[f"seed {seeds[0]}"] = pool.submit(arms.grpo_and_control, seeds[0])
        if not arguments.no_stale:
            jobs |= {arm: pool.submit(arms.stale, arm, seeds[0]) for arm in (DECOUPLED, COUPLED)}
        for name, job in jobs.items():
            try:
                results += job.result()
            except RollmillError as error:
                print(f"{name}: {error}", file=sys.stderr)
                failed = True
    if results := sorted(results, key=lambda result: result["seed"]):
        write_json(out / "results.json", {"changes": arms.fields, "arms": results})
        print(f"\n{as_markdown(report(results))}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
