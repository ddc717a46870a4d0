"""`generate prompts` on a million rows of 2 kB: how soon it samples, and its peak memory.

By default each start is stopped soon after its first request, and a run that is 90% done and one
that is all but done are written directly. `--whole` samples every row from the instant server.
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from instant_server import instant_server, seen_by
from measuring import ROLLMILL, measure

ROWS_A_FILE = 12_500  # as in a journal segment of such rows
WATCHED_S = 3


def write_rows(path: Path, count: int) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randrange(2, 9))) for _ in range(5000)]
    texts = [" ".join(rng.choices(words, k=400))[:1980] for _ in range(2000)]
    rows = ({"id": n, "text": f"{n} {texts[n % len(texts)]}"} for n in range(count))
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pq.ParquetWriter(path, pa.schema({"id": pa.int64(), "text": pa.string()})) as file:
            while part := list(itertools.islice(rows, 100_000)):
                file.write_table(pa.Table.from_pylist(part))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "text"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def add_groups(run: Path, count: int, share: float) -> None:
    """Copies of a stored group, until about this share of the rows has one."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    from rollmill.pipeline.durable import write_json
    from rollmill.pipeline.store.folder import RunFolder
    from rollmill.pipeline.store.manifest import manifest_in
    from rollmill.pipeline.store.replacing import parquet_entry

    folder, manifest = RunFolder(run), manifest_in(run)
    stored = pq.read_table(folder.parts("rollouts"), columns=["row_number", "group_seq"])
    chosen = np.flatnonzero(np.random.default_rng(0).random(count) < share) + 1
    rows = np.setdiff1d(chosen, stored["row_number"].to_numpy())
    seqs = np.arange(len(rows)) + stored["group_seq"].to_numpy().max() + 1
    first = 1 + max(int(path.stem[5:]) for path in run.rglob("part-*.parquet"))
    models = {name: pq.read_table(folder.parts(name)[0]) for name in ("tasks", "rollouts")}
    for number, start in enumerate(range(0, len(rows), ROWS_A_FILE), first):
        own = rows[start : start + ROWS_A_FILE]
        names = pa.array([f"{(int(row) * 0x9E3779B97F4A7C15) % 2**64:016x}" * 2 for row in own])
        columns = dict.fromkeys(("task_hash", "prompt_hash", "group_id", "rollout_id"), names)
        columns |= {"row_number": own, "task_index": own - 1}
        columns["group_seq"] = seqs[start : start + ROWS_A_FILE]
        for name, model in models.items():
            # Few distinct texts would make files that are unlike real ones to read.
            table = model.take(np.arange(len(own)) % len(model))
            for column in columns.keys() & table.schema.names:
                place = table.schema.get_field_index(column)
                table = table.set_column(place, column, pa.array(columns[column]))
            path = folder.part(name, 0 if name == "rollouts" else None, number)
            pq.write_table(table, path, compression="zstd", row_group_size=2500)
            manifest["files"][path.relative_to(run).as_posix()] = parquet_entry(path)
    write_json(folder.manifest_file, manifest)


def apart(work, *arguments) -> None:
    """A child's peak memory starts at its parent's size, so this process stays small."""
    process = multiprocessing.Process(target=work, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{work.__name__} failed")


def start_and_stop(title: str, url: str, command: list[str]) -> None:
    seen_by(url)
    started = time.time()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        while not (first := seen_by(url).get("first")):
            if process.poll() is not None:
                output.seek(0)
                sys.exit(f"{title} sent nothing:\n{output.read()[-3000:]}")
            time.sleep(0.1)
        ticks = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
        cpu_s = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        time.sleep(WATCHED_S)
        os.kill(process.pid, signal.SIGTERM)
        _, process.returncode, usage = os.wait4(process.pid, 0)
    print(
        f"{title}: first request after {first - started:.1f} s ({cpu_s:.1f} s of CPU), "
        f"{usage.ru_maxrss / 1024:.0f} MiB",
        flush=True,
    )


def run_to_the_end(title: str, url: str, command: list[str]) -> None:
    seen_by(url)
    started, before = time.time(), os.times()
    cost = measure(*command)
    seen, cpu_s = seen_by(url), sum(os.times()[2:4]) - sum(before[2:4])
    print(
        f"{title}: first request after {seen['first'] - started:.1f} s, {seen['answers']:,} "
        f"requests in {cost.seconds:.0f} s ({cpu_s:.0f} s of CPU), {cost.peak_mib:.0f} MiB\n"
        f"  {cost.output.splitlines()[0]}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", default=["csv", "parquet", "jsonl"])
    parser.add_argument("--whole", action="store_true", help="sample every row")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, instant_server() as url:
        for suffix in options.formats:
            file, run = Path(scratch, f"rows.{suffix}"), Path(scratch, "run")
            apart(write_rows, file, options.rows)
            command = [ROLLMILL, "generate", "prompts", "--template", "Summarise: {text}"]
            command += ["--engine", "openai", "--model", "scripted", "--base-url", url]
            command += ["--tasks", str(file), "--out", str(run)]
            if options.whole:
                run_to_the_end(f"{suffix}, every row", url, command)
            else:
                start_and_stop(f"{suffix}, new run", url, command)
            if not options.whole and suffix == options.formats[-1]:
                apart(add_groups, run, options.rows, 0.9)
                start_and_stop(f"{suffix}, 90% done", url, command)
                apart(add_groups, run, options.rows, 0.999)
                run_to_the_end(f"{suffix}, 99.9% done, to the summary", url, command)
            shutil.rmtree(run)
            file.unlink()


if __name__ == "__main__":
    main()
