"""Peak memory of `generate` at two sizes, and how soon the larger run samples again on resuming."""

import argparse
import tempfile
import time
from pathlib import Path

from instant_server import instant_server, seen_by
from measuring import ROLLMILL, measure

GROUP_SIZE = 8


def generate(url: str, out: Path, rollouts: int) -> list[object]:
    command = [ROLLMILL, "generate", "letter-counting", "--engine", "openai", "--model", "scripted"]
    command += ["--base-url", url, "--seed", 0, "--level", 1, "--group-size", GROUP_SIZE]
    return [*command, "--groups", rollouts // GROUP_SIZE, "--out", out]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, nargs="+", default=[200_000, 2_000_000])
    with tempfile.TemporaryDirectory() as scratch, instant_server() as url:
        for size in parser.parse_args().rollouts:
            out = Path(scratch, str(size))
            cost = measure(*generate(url, out, size))
            print(f"{size:,} rollouts: {cost.peak_mib:.0f} MiB, {cost.seconds:.0f} s", flush=True)
        seen_by(url)
        started = time.time()
        cost = measure(*generate(url, out, size + 1000))
        wait_s = seen_by(url)["first"] - started
        print(f"resuming: first request after {wait_s:.1f} s, {cost.peak_mib:.0f} MiB")


if __name__ == "__main__":
    main()
