"""Times the exports of a table whose rows have 2 kB, and gives their peak memory."""

import argparse
import json
import os
import random
import sys
import tempfile
from pathlib import Path

from measuring import ROLLMILL, measure

EXPORTS = {
    "table.parquet": ("--format", "table"),
    "table.csv": ("--format", "table", "--where", "text LIKE '%a%' AND passed"),
    "tasks.jsonl": ("--format", "tasks", "--where", "pass_rate > 0.5"),
}


def make_run(path: Path, size: int) -> None:
    from rollmill.pipeline.durable import write_json
    from rollmill.pipeline.store.bulk import BulkWriter
    from rollmill.pipeline.store.folder import RunFolder
    from rollmill.schemas import FORMAT_VERSION
    from rollmill.schemas.records import Rollout, TaskRecord
    from rollmill.schemas.tables import to_arrow

    rng, order = random.Random(0), list(range(size))
    rng.shuffle(order)

    def shared(row):
        ids = dict.fromkeys(("task_id", "task_hash", "prompt_hash"), f"{row:032x}")
        return ids | {"run_id": "run", "env": "prompts", "task_prompt": [], "row_number": row + 1}

    def task(index, row):
        columns = {"id": row, "text": rng.randbytes(1000).hex(), "tags": ["a", "b"]}
        return TaskRecord(**shared(row), split="train", columns=json.dumps(columns))

    def rollout(index, row):
        place = {"task_index": index, "group_seq": index, "sample_index": 0, "group_size": 1}
        ids = {"rollout_id": f"{index}-0", "group_id": str(index), "round": 0, "prompt": []}
        reply = {"completion": rng.randbytes(100).hex(), "score": row % 2}
        return Rollout(**shared(row), **place, **ids, **reply | {"correct": bool(row % 2)})

    path.mkdir()
    folder = RunFolder(path)
    writer = BulkWriter(folder)
    for table, make in (("tasks", task), ("rollouts", rollout)):
        chunks = (enumerate(order[at : at + 4096], at) for at in range(0, size, 4096))
        writer.write(table, (to_arrow(table, (make(*own) for own in chunk)) for chunk in chunks))
    writer.write_manifest()
    description = {"format_version": FORMAT_VERSION, "run_id": "run", "recipe": {}}
    write_json(folder.description_file, description)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--make", type=Path, help="only write the run, to this folder")
    given = parser.parse_args()
    if given.make:
        make_run(given.make, given.rows)
        return
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        measure(sys.executable, __file__, "--rows", given.rows, "--make", run)
        for name, flags in EXPORTS.items():
            before, out = sum(os.times()[2:4]), Path(scratch, name)
            cost = measure(ROLLMILL, "export", run, "--out", out, *flags)
            cpu = sum(os.times()[2:4]) - before
            print(f"{name:14} {cost.seconds:6.1f} s {cpu:6.1f} CPU s {cost.peak_mib:6.0f} MiB")
            out.unlink()


if __name__ == "__main__":
    main()
