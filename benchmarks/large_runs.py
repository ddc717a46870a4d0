"""Times each named query, exact deduplication, the exports and the report on synthetic runs."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from measuring import ROLLMILL, measure

QUERIES = sorted(path.stem for path in Path(__file__).parents[1].glob("queries/*.sql"))


def costs(run: Path, scratch: Path):
    queries = {name: measure(ROLLMILL, "query", run, name) for name in QUERIES}
    slowest = max(queries, key=lambda name: queries[name].seconds)
    most_memory = max(cost.peak_mib for cost in queries.values())
    yield f"slowest query ({slowest})", queries[slowest]._replace(peak_mib=most_memory)
    commands = {
        "exact deduplication": ("curate", "curated", "--exact-duplicates"),
        "export, SFT as Parquet": ("export", "sft.parquet", "--format", "sft"),
        "export, DPO as JSONL": ("export", "dpo.jsonl", "--format", "dpo"),
        "report": ("report", "report.html"),
    }
    for title, (command, out, *flags) in commands.items():
        scratch.mkdir()
        yield title, measure(ROLLMILL, command, run, "--out", scratch / out, *flags)
        shutil.rmtree(scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, nargs="+", default=[500_000, 5_000_000])
    for size in parser.parse_args().rollouts:
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            made = measure(sys.executable, Path(__file__).with_name("synthetic_run.py"), run, size)
            print(f"{size:,} rollouts, {made.output.strip()}")
            for title, cost in costs(run, Path(scratch, "out")):
                print(f"  {title:42} {cost.seconds:6.1f} s {cost.peak_mib:6.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
