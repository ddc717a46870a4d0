"""Runs one side of the scripted benchmark, and checks what it stored."""

import json
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import measuring
import polars as pl
import pyarrow as pa
from long_runs import generate, seen_by

from rollmill.pipeline.envs.letter_counting import (
    LetterCounting,
    LetterCountingSettings,
)
from rollmill.pipeline.envs.task import TaskKey
from speed.peers.work import GROUP_SIZE

LAUNCH = Path(__file__).with_name("peers") / "launch.py"
PEERS_HOME = Path(__file__).parents[2] / ".venv-peers"
# Each side's finished data set. Journals and caches come before it, and are not counted.
RESULTS = {
    "rollmill": "rollouts/*/*.parquet",
    "curator": f"*/{16 * '?'}.arrow",  # named by a hash; a longer name is an index
    "distilabel": "**/steps_outputs/*/*.parquet",
    "atropos": "groups.jsonl",
}


class Timing(NamedTuple):
    seconds: float
    """From the server's first request until the last write of results, if the side stores any."""
    waits: list[tuple[float, float]]
    """When each request reached a server with latency, and for how long it was held."""


def is_installed(peer: str) -> bool:
    return (PEERS_HOME / peer / "installed").exists()


def run_side(side: str, url: str, groups: int, in_flight: int) -> Timing:
    rollouts = groups * GROUP_SIZE
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        if side == "rollmill":
            command = [*generate(url, out, rollouts), "--set", f"policy.concurrency={in_flight}"]
        else:
            Path(folder, "tasks.json").write_text(json.dumps([*map(task, range(groups))]))
            python = PEERS_HOME / side / "bin/python" if side in RESULTS else sys.executable
            command = [python, LAUNCH, side, url, folder, in_flight]
        seen_by(url)
        measuring.measure(*command)
        seen = seen_by(url)
        if seen.get("answers") != rollouts:
            sys.exit(f"{side} asked for {seen.get('answers', 0):,} of {rollouts:,} rollouts.")
        ended = seen["last"]
        if side in RESULTS:
            files = list(out.glob(RESULTS[side]))
            check_stored(side, files, rollouts)
            ended = max(file.stat().st_mtime for file in files)
    return Timing(ended - seen["first"], seen.get("waits", []))


@cache
def environment() -> LetterCounting:
    return LetterCounting(LetterCountingSettings(name="letter-counting"))


@cache
def task(index: int) -> dict[str, str]:
    made = environment().task(TaskKey(seed=0, split="train", index=index, level=1))
    return {"prompt": made.prompt[0]["content"], "answer": made.answer}


def check_stored(side: str, files: list[Path], rollouts: int) -> None:
    is_right = pl.col("completion").str.ends_with(pl.format("<answer>{}</answer>", "answer"))
    tables = [read_rollouts(file) for file in files]
    stored = sum(map(len, tables))
    scored = sum(len(table.filter(pl.col("score") == is_right.cast(float))) for table in tables)
    if not stored == scored == rollouts:
        sys.exit(f"{side} stored {stored:,} of {rollouts:,} rollouts, {scored:,} scored rightly.")


def read_rollouts(file: Path) -> pl.DataFrame:
    if file.suffix == ".arrow":
        table = pl.from_arrow(pa.ipc.open_stream(file.read_bytes()).read_all())
    else:
        table = pl.read_ndjson(file) if file.suffix == ".jsonl" else pl.read_parquet(file)
    if "completions" in table.columns:
        table = table.select("answer", completion="completions", score="scores")
        return table.explode("completion", "score")
    return table.select("answer", "completion", "score")
