"""The full-size letter-counting recipe on one GPU, against a bare client and against TRL."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import measuring
from bench import table
from speed import real_vllm
from speed.rows import Row, medians

_BUSY = "nvidia-smi --id=0 --query-gpu=utilization.gpu --format=csv,noheader,nounits --loop-ms=200"


@contextlib.contextmanager
def busy_shares(into: list[float]):
    with tempfile.TemporaryFile("w+") as readings:
        with subprocess.Popen(_BUSY.split(), stdout=readings) as watcher:
            try:
                yield
            finally:
                watcher.terminate()
        readings.seek(0)
        values = [int(line) for line in readings if line.strip().isdigit()]
    busy = [place for place, value in enumerate(values) if value]  # not our own start-up
    into.append(statistics.fmean(values[busy[0] : busy[-1] + 1]))


def rows(options):
    if not options.rehearse:
        shares = []
        fields = {"groups": 2 * options.groups, "sampling.max_tokens": options.max_tokens}
        yield real_vllm.compare(
            options.repeats, fields, small=False, during_ours=lambda: busy_shares(shares)
        )
        yield Row("The GPU's busy share there", statistics.median(shares), "%", "all", 100, None)

    def side(name):
        command = [sys.executable, Path(__file__).with_name("speed") / "full_round.py", name]
        command += [options.groups, options.max_tokens, *["--rehearse"] * options.rehearse]
        return lambda: float(measuring.measure(*command).output.splitlines()[-1])

    seconds = medians({name: side(name) for name in ("rollmill", "trl")}, options.repeats)
    work = f"A round of {options.groups} groups, up to {options.max_tokens:,} tokens a reply"
    note = "rollmill does not train on groups without signal; TRL does"
    yield Row(work, seconds["rollmill"], "s", "TRL", seconds["trl"], None, True, note)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=15360)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rehearse", action="store_true", help="only the round, small, on a CPU")
    print(table(list(rows(parser.parse_args()))))
