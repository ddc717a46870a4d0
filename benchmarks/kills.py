"""Kills runs with SIGKILL, resumes them, and checks the guarantees in docs/run-folder.md."""

import argparse
import resource
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.kills import batches, scenarios
from support.kills.campaign import Campaign
from support.kills.launcher import Launcher
from support.kills.steps import STEPS

KILLS = {"Rounds": 34, "Judged": 60, "Counting": 66, "Flow": 4, "Training": 26, "Algebra": 10}
KILLS |= {"Episodes": 60, "Interpreters": 12, "Batches": 50, "JudgedBatches": 30}
COLUMNS = ("runs", "groups", "ladder_moves", "policies", "answers", "lost", "in_flight")


def campaign(name: str, count: int, seed: int) -> tuple[Counter[str], Counter[str], float]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(
            getattr(batches if "Batches" in name else scenarios, name)(scratch, seed)
        ) as scenario,
        closing(Launcher(scratch, scenario.modules)) as launcher,
    ):
        own = Campaign(scenario, launcher, seed)
        for number, where in enumerate(own.plan(count), 1):
            print(f"{name} {number}/{count}: {where}", file=sys.stderr, flush=True)
            own.kill(where)
        own.finish()
        return own.kills, own.counted, max(own.lost_ages, default=0)


def row(name: str, kills: Counter[str], counted: Counter[str], oldest_s: float) -> str:
    cells = [f"{count:,}" for count in (kills.total(), *(counted[key] for key in COLUMNS))]
    uncounted = counted["uncounted_tokens"] / max(1, counted["tokens"])
    return f"| {name} | {' | '.join(cells)} | {oldest_s:.2f} s | {uncounted:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(KILLS), help=", ".join(KILLS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=3, help="scenarios at a time; they mostly wait")
    options, started = parser.parse_args(), time.monotonic()
    with ProcessPoolExecutor(options.jobs) as pool:
        jobs = {pool.submit(campaign, n, KILLS[n], options.seed): n for n in options.scenarios}
        print(f"| scenario | kills | {' | '.join(COLUMNS)} | oldest lost | tokens not counted |")
        for job in as_completed(jobs):
            failure = "".join(traceback.format_exception(job.exception())) * bool(job.exception())
            print(failure or row(jobs[job], *job.result()), flush=True)
    kills, counted, ages = zip(*(job.result() for job in jobs), strict=True)
    all_kills = sum(kills, Counter())
    print(row("all", all_kills, sum(counted, Counter()), max(ages)))
    if made := sum(own["batches"] for own in counted):
        plain = sum(own["plain_requests"] for own in counted)
        print(f"{made} batches, and {plain} plain requests that tested their settings.")
    named = [all_kills[name] for name in STEPS if all_kills[name]]
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{sum(named)} kills at {len(named)} named steps, and the others at random. "
        f"{time.monotonic() - started:.0f} s, {used.ru_utime + used.ru_stime:.0f} s of CPU."
    )


if __name__ == "__main__":
    main()
