"""What GRPO alone teaches at guess-number, beside the best policy that ignores the answers.

    python benchmarks/guessing.py OUT [--seeds 1 2 3]

Each seed is `rollmill run guess-number --small --seed SEED`. The same command resumes.
"""

import argparse
from pathlib import Path
from statistics import fmean

import polars as pl

import rollmill
from rollmill.flows.display import TextTable, as_markdown
from rollmill.pipeline.statistics import paired_interval, task_interval
from rollmill.pipeline.store.run_settings import Invocation, resolve

NAME = "guess-number"
HEADER = ["Seed", "Best blind policy", "Start", "After GRPO", "Gain"]


def rates_by_list(run: rollmill.Result, guesses: int) -> pl.DataFrame:
    """Without the answers, one can do no better than to name a list's commonest secrets."""
    games = rollmill.query(run, "SELECT prompt_hash, answer, version_start, score FROM evals")
    version, score = pl.col("version_start"), pl.col("score")
    first, last = games.select(first=version.min(), last=version.max()).row(0)
    secrets = pl.col("answer").filter(version == last)
    return games.group_by("prompt_hash").agg(
        games=secrets.len(),
        blind=secrets.unique_counts().top_k(guesses).sum() / secrets.len(),
        start=score.filter(version == first).mean(),
        end=score.filter(version == last).mean(),
    )


def row_of(label: str, lists: pl.DataFrame) -> list[str]:
    """The list is the unit of each interval, as its games begin with the same guess."""

    def rate(name: str) -> str:
        low, high = task_interval(rates := lists[name].to_list(), lists["games"][0])
        return f"{fmean(rates):.1%} ({100 * low:.1f} to {100 * high:.1f})"

    (low, high), _ = paired_interval(changes := (lists["end"] - lists["start"]).to_list())
    gain = f"{100 * fmean(changes):+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
    return [label, f"{fmean(lists['blind']):.1%}", rate("start"), rate("end"), gain]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    guesses = resolve(Invocation("run", NAME, small=True), None)[1].env.max_turns
    rows = []
    for seed in arguments.seeds:
        run = rollmill.run(NAME, small=True, seed=seed, out=arguments.out / f"seed-{seed}")
        rows.append(row_of(str(seed), rates_by_list(run, guesses)))
    print(as_markdown([TextTable(HEADER, rows)]))


if __name__ == "__main__":
    main()
