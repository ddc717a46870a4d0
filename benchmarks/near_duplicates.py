"""Near-duplicate removal's rate, and its precision and recall against true Jaccard similarity.

Replies are random words with the frequencies of natural text. A fifth are edited copies of others,
anywhere in the run, with similarities from about 0.5 to 1, so near misses abound.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

import rollmill
from rollmill.pipeline.hashing import stable_hash
from rollmill.schemas.records import Rollout
from rollmill.schemas.tables import SCHEMAS, to_arrow

VOCABULARY, GROUP_SIZE, ROWS_AT_ONCE = 50_000, 8, 8000


def jaccard(one, other):
    first, second = ({*zip(w, w[1:], w[2:], strict=False)} for w in (one.tolist(), other.tolist()))
    return len(first & second) / len(first | second)


def edited(rng, words):
    """Some words are replaced, some dropped and some added."""
    for _ in range(rng.integers(0, len(words) // 9)):
        at, new = rng.integers(len(words)), rng.integers(VOCABULARY, size=rng.integers(0, 3))
        words = np.concatenate([words[:at], new, words[at + 1 :]]).astype("int32")
    return words


def planted_replies(count):
    """The replies, and for each that has an earlier relative, their true similarity."""
    rng = np.random.default_rng(0)
    frequencies = np.cumsum(1 / np.arange(1, VOCABULARY + 1))
    replies = [
        np.searchsorted(frequencies, rng.random(size) * frequencies[-1]).astype("int32")
        for size in rng.integers(60, 300, count)
    ]
    similarity = np.zeros(count)
    for one, other in rng.permutation(count)[: count // 5 * 2].reshape(-1, 2):
        replies[other] = edited(rng, replies[one])
        similarity[max(one, other)] = jaccard(replies[one], replies[other])
    return replies, similarity


def rollout(place, words):
    group, prompt = (
        place // GROUP_SIZE,
        [{"role": "user", "content": f"task {place // GROUP_SIZE}"}],
    )
    return Rollout(
        **dict.fromkeys(("task_id", "task_hash", "prompt_hash"), stable_hash(prompt)),
        **dict.fromkeys(("run_id", "env"), "planted"),
        rollout_id=str(place),
        group_id=str(group),
        task_index=group,
        sample_index=place % GROUP_SIZE,
        group_size=GROUP_SIZE,
        round=0,
        prompt=prompt,
        task_prompt=prompt,
        completion=" ".join(f"w{word}" for word in words.tolist()),
        score=0.5,
        drop_reason="no_signal",
    )


def write(folder, replies):
    folder.mkdir()
    size = 0
    with pq.ParquetWriter(folder / "train.parquet", SCHEMAS["rollouts"]) as file:
        for start in range(0, len(replies), ROWS_AT_ONCE):
            rows = [
                rollout(*own) for own in enumerate(replies[start : start + ROWS_AT_ONCE], start)
            ]
            size += sum(len(row.completion) for row in rows)
            file.write_batch(to_arrow("rollouts", rows))
    return size / len(replies)


def main(count, threshold):
    replies, similarity = planted_replies(count)
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "data"), Path(scratch, "curated")
        reply_bytes = write(data, replies)
        started, cpu_started = time.perf_counter(), time.process_time()
        rollmill.curate(data, near_duplicates=True, similarity=threshold, out=out)
        seconds, cpu = time.perf_counter() - started, time.process_time() - cpu_started
        removed = pl.read_parquet(out / "rollouts/*/*.parquet", columns=["removed"])["removed"]
    removed, true = removed.to_numpy(), similarity >= threshold
    misses = (similarity > 0) & ~true
    print(f"{count:,} replies of {reply_bytes:.0f} bytes; threshold {threshold}")
    print(f"planted: {true.sum():,} duplicates and {misses.sum():,} near misses", end=", ")
    print(f"{(misses & (similarity >= threshold - 0.05)).sum():,} of those within 0.05")
    print(f"removed: {removed.sum():,}, of which {(removed & true).sum():,} rightly")
    print(f"precision {true[removed].mean():.4f}, recall {removed[true].mean():.4f}")
    print(f"recall within 0.05: {removed[true & (similarity < threshold + 0.05)].mean():.4f}")
    print(f"the whole command: {seconds:.1f} s, {count / seconds:,.0f} rollouts/s, {cpu:.1f} CPU s")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"peak memory, with the planted replies: {peak:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=100_000)
    parser.add_argument("--similarity", type=float, default=0.8)
    options = parser.parse_args()
    main(options.rollouts, options.similarity)
