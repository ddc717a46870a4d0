"""Writes a run folder of any size: groups of 8 with tokens and log-probabilities, about 1 KB a row.

Texts are random words. One group in 50 is a copy of another one.
"""

import argparse
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from english_words import get_english_words_set

from rollmill.pipeline.durable import write_json
from rollmill.pipeline.hashing import file_sha256, stable_hash
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation, describe, resolve
from rollmill.schemas.tables import SCHEMAS

GROUP_SIZE, GROUPS_A_FILE, ROWS_A_ROW_GROUP, COPY_EVERY = 8, 12_500, 12_800, 50
WORDS = pa.array(sorted(w for w in get_english_words_set(["web2"], lower=True) if 2 < len(w) < 7))


def _texts(rng, counts):
    offsets = np.concatenate([[0], np.cumsum(counts)]).astype("int32")
    ids = rng.integers(0, len(WORDS), offsets[-1], dtype="int32")
    logprobs = -rng.exponential(0.7, offsets[-1]).astype("float32")
    lists = [
        pa.ListArray.from_arrays(offsets, values) for values in (WORDS.take(ids), ids, logprobs)
    ]
    return pl.Series(pc.binary_join(lists[0], " ")), pl.Series(lists[1]), pl.Series(lists[2])


def _rollouts(run_id, first, groups, number, files):
    rng, c = np.random.default_rng(number), pl.col
    index = np.repeat(np.arange(first, first + groups), GROUP_SIZE)
    place = np.arange(groups * GROUP_SIZE)
    own = np.where(index % COPY_EVERY == COPY_EVERY - 1, place - 7 * GROUP_SIZE, place)
    task = own // GROUP_SIZE
    question, prompt_ids, _ = _texts(rng, rng.integers(10, 20, groups))
    thought, token_ids, logprobs = _texts(rng, rng.integers(10, 60, len(place)))
    right = rng.random(len(place)) < np.repeat(rng.beta(1, 1, groups), GROUP_SIZE)
    rows = pl.DataFrame(
        {
            "task_index": index,
            "sample_index": place % GROUP_SIZE,
            "question": question.gather(task),
            "prompt_hash": pl.Series([stable_hash(text) for text in question]).gather(task),
            "prompt_token_ids": prompt_ids.gather(task),
            "thought": thought.gather(own),
            "completion_token_ids": token_ids.gather(own),
            "logprobs": logprobs.gather(own),
            "cut_off": (cut_off := rng.random(len(place)) < 0.02)[own],
            "correct": (right & ~cut_off)[own],
            "gold": rng.integers(0, 9, groups)[task],
            "latency_s": rng.exponential(2, len(place)),
        }
    )
    level, score = 1 + 10 * number // files, c("correct").cast(pl.Float64)
    given, rate = (
        (c("gold") + 1 - score.cast(pl.Int64)).cast(pl.String),
        score.mean().over("task_index"),
    )
    prompt = pl.concat_list(pl.struct(role=pl.lit("user"), content="question"))
    group_id = pl.format("{}-{}", pl.lit(run_id), c("task_index").cast(pl.String).str.zfill(8))
    constants = {"run_id": run_id, "env": "letter-counting", "source": "sampled", "prefill": ""}
    constants |= {"level": level, "ladder_level": level, "round": number // 2, "status": "ok"}
    constants |= {"group_size": GROUP_SIZE, "variant": "plain", "engine": "vllm", "top_p": 1.0}
    constants |= {"model": "Qwen/Qwen3-4B", "temperature": 1.0, "logprobs_mode": "processed"}
    constants |= {"version_start": 0, "version_end": 0, "score_kind": "binary", "removed": False}
    constants |= {"inclusion_probability": 1.0, "created_at": datetime.now(UTC)}
    return rows.with_columns(
        **{name: pl.lit(value) for name, value in constants.items()},
        group_id=group_id,
        rollout_id=pl.format("{}-{}", group_id, "sample_index"),
        group_seq="task_index",
        task_id="prompt_hash",
        task_hash="prompt_hash",
        prompt=prompt,
        task_prompt=prompt,
        completion=pl.format("<think>{}</think><answer>{}</answer>", "thought", given),
        answer=c("gold").cast(pl.String),
        given_answer=given,
        finish_reason=pl.when("cut_off").then(pl.lit("length")).otherwise(pl.lit("stop")),
        score=score,
        reward=score,
        pass_rate=rate,
        kept=rate.is_between(0.2, 0.8),
        drop_reason=pl.when(rate > 0.8)
        .then(pl.lit("too_easy"))
        .when(rate < 0.2)
        .then(pl.lit("too_hard")),
        prompt_tokens=c("prompt_token_ids").list.len(),
        completion_tokens=c("completion_token_ids").list.len(),
        metadata=pl.format('{{"text": "{}", "letters": ["a"]}}', c("question").str.head(12)),
    )


def _as_table(name, rows):
    missing = (pl.lit(None).alias(own) for own in SCHEMAS[name].names if own not in rows.columns)
    return rows.with_columns(missing).select(SCHEMAS[name].names).to_arrow().cast(SCHEMAS[name])


def write_run(path: Path, rollouts: int) -> float:
    """Returns the bytes of a row in memory."""
    folder, groups = RunFolder(path), rollouts // GROUP_SIZE
    path.mkdir(parents=True)
    flags = {"groups": groups, "sampling.group_size": GROUP_SIZE}
    invocation, recipe = resolve(Invocation("generate", "letter-counting", fields=flags), None)
    identities = dict.fromkeys(
        ["model_revision", "tokenizer_hash", "template_hash", "adapter_hash"]
    )
    description = describe(invocation, recipe, identities | {"code_hashes": []}, None)
    manifest, size, starts = {}, 0, range(0, groups, GROUPS_A_FILE)
    for number, first in enumerate(starts):
        count = min(GROUPS_A_FILE, groups - first)
        rows = _rollouts(description["run_id"], first, count, number, len(starts))
        tasks = rows.unique("task_hash", maintain_order=True).with_columns(split=pl.lit("train"))
        for name, own, round_number in (("tasks", tasks, None), ("rollouts", rows, number // 2)):
            file, table = folder.part(name, round_number, number + 1), _as_table(name, own)
            file.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(table, file, ROWS_A_ROW_GROUP, compression="zstd")
            entry = {"rows": len(table), "bytes": file.stat().st_size, "sha256": file_sha256(file)}
            manifest[file.relative_to(path).as_posix()] = entry
        size += table.nbytes
    write_json(folder.manifest_file, {"files": manifest})
    write_json(folder.description_file, description)
    return size / rollouts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("rollouts", type=int)
    options = parser.parse_args()
    print(f"{write_run(options.out, options.rollouts):.0f} bytes a row")
