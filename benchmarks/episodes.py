"""Many episodes at once against a mock server: their rate, their growth, and what a kill loses."""

import argparse
import json
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import duckdb
from instant_server import instant_server, seen_by
from measuring import ROLLMILL, measure

GROUP_SIZE = 8
ENVIRONMENT = '''
import os, time
import rollmill

def look_up(key: int) -> str:
    """Finds a record."""
    time.sleep({tool_s})
    with open({log!r}, "a") as log:
        print(time.time(), file=log)
    return os.urandom(100).hex()

class Lookups(rollmill.Environment):
    def task(self, key):
        return rollmill.Task(f"Follow record {{key.index}}.")

    def score(self, task, reply):
        return rollmill.Verdict(1.0)
'''


def command(folder: Path, url: str, episodes: int, turns: int, tool_s: float) -> list[str]:
    """The server calls the tool in every turn, so `max_turns` ends each episode."""
    folder.mkdir()
    (folder / "env.py").write_text(ENVIRONMENT.format(tool_s=tool_s, log=str(folder / "calls")))
    recipe = {
        "env": {"name": "env.py", "tools": ["env.py:look_up"], "max_turns": turns},
        "policy": {"engine": "openai", "model": "m", "base_url": url, "concurrency": episodes},
        "sampling": {"group_size": GROUP_SIZE},
        "groups": episodes // GROUP_SIZE,
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return [ROLLMILL, "generate", str(folder / "recipe.yaml"), "--out", str(folder / "run")]


def seconds_of(folder: Path, url: str, episodes: int, turns: int, tool_s: float) -> float:
    """From the first request to the last row."""
    peak_mib = measure(*command(folder, url, episodes, turns, tool_s)).peak_mib
    rows = duckdb.read_parquet(str(folder / "run/rollouts/*/*.parquet"))
    whole = f"turns = {turns} AND tool_call_count = turns AND tool_error_count = 0 AND score = 1"
    [(count, last)] = rows.filter(whole).aggregate("count(*), epoch(max(created_at))").fetchall()
    assert count == episodes, count
    stored = sum(file.stat().st_size for file in folder.glob("run/rollouts/*/*"))
    seconds = last - seen_by(url)["first"]
    print(
        f"{episodes:,} episodes of {turns} turns: {seconds:.1f} s, {peak_mib:.0f} MiB, "
        f"{episodes * turns / seconds:,.0f} turns/s, {stored / episodes / turns:.0f} bytes a turn",
        end="",
    )
    return seconds


def rate(scratch: Path, latency_s: float, episodes: int, turns: int, tool_s: float) -> None:
    with instant_server("--latency", latency_s) as url:
        name = f"rate-{latency_s}-{episodes}-{turns}"
        seconds = seconds_of(scratch / name, url, episodes, turns, tool_s)
    allowed = turns * (latency_s + tool_s) / seconds
    print(f"; {allowed:.0%} of what replies of {latency_s:g} s allow", flush=True)


def kill(scratch: Path, latency_s: float, episodes: int, turns: int, tool_s: float) -> None:
    with instant_server("--latency", latency_s) as url:
        arguments = command(scratch / "kill", url, episodes, turns, tool_s)
        with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
            log = scratch / "kill/calls"
            while not log.exists() or log.read_text().count("\n") < episodes * turns / 2:
                assert process.poll() is None
                time.sleep(0.2)
            killed_at = time.time()
            process.kill()
        time.sleep(latency_s + 1)
        before = seen_by(url)["replies"]
        calls = len(log.read_text().split())
        measure(*arguments)
        after = seen_by(url)["replies"]
    asked = Counter(seed for seed, _ in before + after)
    assert len(asked) == episodes * turns, len(asked)
    ages = [killed_at - sent_at for seed, sent_at in before if asked[seed] > 1]
    again = len(log.read_text().split()) - episodes * turns
    print(
        f"Killed after {len(before):,} requests and {calls:,} tool calls. Paid for again: "
        f"{sum(age <= 0 for age in ages):,} in flight, {sum(age > 0 for age in ages):,} answered, "
        f"the oldest {max([0, *ages]):.2f} s before the kill. Tool calls run twice: {again:,}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["rate", "growth", "kill"])
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--latency", type=float, nargs="+", default=[0.5, 2, 5], help="of a reply")
    parser.add_argument("--tool-s", type=float, default=0.5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, episodes, tool_s = Path(name), options.episodes, options.tool_s
        for latency_s in options.latency * ("rate" in options.parts):
            rate(scratch, latency_s, episodes, 10, tool_s)
        for turns in (10, 30, 100) * ("growth" in options.parts):
            rate(scratch, 0.1, episodes // 25, turns, 0.1)
        if "kill" in options.parts:
            kill(scratch, 2, episodes, 10, tool_s)


if __name__ == "__main__":
    main()
