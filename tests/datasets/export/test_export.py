"""Which rows an export holds, and how its files appear."""

import json
import os
import random
import threading
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from datasets import load_dataset

import rollmill
from rollmill.pipeline.datasets import parts
from rollmill.pipeline.datasets.export import formats
from rollmill.pipeline.datasets.export.files import OutputFile
from rollmill.pipeline.envs.splits import split_of
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.scoring.verdict import after_thinking
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.writer import RunWriter
from support.dataset_hub import DatasetHub
from support.runs import finish, read, start, wait_until
from support.training import row, write_rows

TOKENS = {"prompt_token_ids": [1, 2], "completion_token_ids": [3, 4], "logprobs": [-0.5, -0.25]}


def lines(file):
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


@pytest.fixture
def export(cli):
    def run(rows, format, *flags):
        write_rows("data/rows.parquet", rows)
        cli("export", "data", "--format", format, "--out", "out.jsonl", "--overwrite", *flags)
        return lines("out.jsonl")

    return run


def replies(exported, column):
    return [line[column][-1]["content"] for line in exported]


def pairs(exported):
    return list(zip(replies(exported, "chosen"), replies(exported, "rejected"), strict=True))


def mixed(groups, first=0):
    numbers = range(first, first + groups)
    return [row(g, i, f"reply {g} {i}", i % 2, **TOKENS) for g in numbers for i in range(4)]


def test_sft_and_kto_go_by_each_rows_own_verdict(export):
    judged = {"correct": None, "score_kind": "relative"}
    rows = [
        row(0, 0, "too easy", 1, kept=False, drop_reason="too_easy", reward=-3),
        row(1, 0, "wrong", 0, reward=5),
        row(1, 1, "removed", 1, removed=True),
        row(1, 2, "failed", 0, status="verifier_error", correct=None),
        row(1, 3, "right, cut off", 1, finish_reason="length"),
        row(1, 4, "wrong, cut off", 0, finish_reason="length"),
        row(2, 0, "winner", 0.25, **judged),
        row(2, 1, "draw", 0, **judged),
        row(2, 2, "loser", -0.25, **judged),
        row(3, 0, "poor", 0.25, correct=None, score_kind="graded"),
    ]
    assert replies(export(rows, "sft"), "messages") == ["too easy", "winner"]
    labelled = export(rows, "kto")
    assert {line["completion"][0]["content"]: line["label"] for line in labelled} == {
        **dict.fromkeys(["too easy", "winner"], True),
        **dict.fromkeys(["wrong", "wrong, cut off", "loser", "poor"], False),
    }


@pytest.mark.parametrize("format", formats.SCHEMAS)
def test_no_format_holds_a_primed_prompt_or_a_removed_row(export, format):
    rows = mixed(2)
    rows[1].variant, rows[1].prompt = "primed", [{"role": "user", "content": "PRIMED"}]
    for removed in rows[4:]:
        removed.removed = True
    text = json.dumps(export(rows, format, *["--all-groups"] * (format != "dpo")))
    assert "task 0" in text and "PRIMED" not in text and "task 1" not in text


def test_pairs_rest_on_scores_and_a_tasks_widest_margin_in_any_run(cli):
    shaped = [row(0, 0, "short", 1, reward=2), row(0, 1, "long", 1, reward=1)]
    dropped = [row(1, i, f"dropped {i}", i, kept=False) for i in range(2)]
    narrow = [row(2, 0, "fair", 0.6, prompt="both"), row(2, 1, "poor", 0.4, prompt="both")]
    wide = [row(3, 0, "worst", 0, prompt="both"), row(3, 1, "best", 1, prompt="both")]
    write_rows("a/rows.parquet", shaped + dropped + narrow)
    write_rows("b/rows.parquet", wide)

    def exported(*flags):
        cli("export", "a", "b", "--format", "dpo", "--out", "out.jsonl", "--overwrite", *flags)
        return pairs(lines("out.jsonl"))

    assert exported() == [("best", "worst")]
    assert exported("--pairs-per-task", 2) == [("fair", "poor"), ("best", "worst")]
    assert exported("--pairs-per-task", 2, "--min-margin", 0.5) == [("best", "worst")]


def test_stripping_gives_what_the_scorers_saw(export):
    rng = random.Random(0)
    pieces = ["<think>", "</think>", "</THINK>", "<Think>", "a", "é$1", "\n", " "]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(300)]
    rows = [row(place, 0, text, 1) for place, text in enumerate(texts)]
    seen = [(text, after_thinking(text) or "") for text in texts]
    expected = [rest if rest == text else rest.lstrip() for text, rest in seen if rest.strip()]
    assert replies(export(rows, "sft", "--thinking", "strip"), "messages") == expected
    assert replies(export(rows, "sft"), "messages") == [text for text in texts if text.strip()]


def test_an_empty_reply_is_no_example_and_in_no_pair(export):
    rows = [
        row(0, n, text, float(n < 2)) for n, text in enumerate(["right", " ", "wrong", "", "\n"])
    ]
    rows += [row(1, 0, "So: yes", 1.0, prefill="So:"), row(1, 1, "So:", 0.0, prefill="So:")]
    assert pairs(export(rows, "dpo", "--pairs-per-task", 9)) == [("right", "wrong")]
    assert replies(export(rows, "sft"), "messages") == ["right", "So: yes"]
    assert replies(export(rows, "kto"), "completion") == ["right", "wrong", "So: yes"]


def test_pairs_are_chosen_after_stripping_and_a_prefill_stays_in_its_reply(export):
    rows = [
        row(0, 0, "<think>good</think>same", 1),
        row(0, 1, "<think>bad</think>same", 0),
        row(1, 0, "<think>Well,</think>\n\nright", 1, prefill="<think>Well"),
        row(1, 1, "Answer: wrong", 0.5, prefill="Answer:"),
        row(1, 2, "<think>and on", 0, finish_reason="length"),
    ]
    assert len(export(rows, "dpo")) == 2
    assert pairs(export(rows, "dpo", "--thinking", "strip")) == [("right", "Answer: wrong")]


@pytest.mark.parametrize("format", formats.SCHEMAS)
def test_batches_and_file_types_change_no_row(cli, export, monkeypatch, format):
    rows = mixed(20)
    random.Random(0).shuffle(rows)
    at_once = export(rows, format)
    monkeypatch.setattr(parts, "_MAX_BATCH_ROWS", 3)
    in_batches = export(rows, format)
    assert sorted(map(json.dumps, in_batches)) == sorted(map(json.dumps, at_once))
    assert len(at_once) == {"sft": 40, "kto": 80}.get(format, 20)
    for name in ("a.parquet", "b.parquet"):
        cli("export", "data", "--format", format, "--out", name)
    assert Path("a.parquet").read_bytes() == Path("b.parquet").read_bytes()
    assert pq.read_table("a.parquet").to_pylist() == in_batches


def test_a_prompts_side_is_the_same_in_every_run_and_format(cli):
    # As in a run of a task file, from which the environment has held out some tasks already.
    rows = [one for one in mixed(300) if split_of(one.prompt_hash, 0.3) == "train"]
    write_rows("a/rows.parquet", rows)
    again = [
        row(900 + n, i, f"r{i}", i, prompt=f"task {n}", **TOKENS) for n in range(99) for i in (0, 1)
    ]
    write_rows("b/rows.parquet", again)
    sides = {"train": set(), "validation": set()}
    for format in formats.SCHEMAS:
        for runs in (["a"], ["b", "a"]):
            flags = ["--validation", 0.2, "--out", "x.jsonl", "--overwrite", "--json"]
            for side, file in (
                cli("export", *runs, "--format", format, *flags).json()["files"].items()
            ):
                for line in lines(file):
                    turns = line.get("prompt") or line["messages"]
                    sides[side].add((turns[0] if format == "atropos" else turns)[0]["content"])
    assert not sides["train"] & sides["validation"]
    own = {one.task_prompt[0]["content"] for one in rows}
    assert 0.12 < len(own & sides["validation"]) / len(own) < 0.28
    stale = cli("export", "a", "--format", "sft", "--out", "x.jsonl", "--overwrite", code=2)
    assert "x.validation.jsonl" in stale.message


def test_atropos_holds_kept_groups_with_their_rewards_and_masks(export):
    rows = [
        row(0, 0, "a", 1, reward=0.9, **TOKENS, loss_mask=[False, True]),
        row(0, 1, "b", 0, reward=-1, **TOKENS),
        row(0, 2, "primed", 1, variant="primed", **TOKENS),
        *(row(1, i, "easy", 1, kept=False, drop_reason="too_easy", **TOKENS) for i in range(2)),
        row(2, 0, "alone", 1, **TOKENS),
    ]
    [group] = export(rows, "atropos")
    assert group["tokens"] == [[1, 2, 3, 4]] * 2 and group["scores"] == [0.9, -1]
    assert group["masks"] == [[-100, -100, -100, 4], [-100, -100, 3, 4]]
    assert group["inference_logprobs"] == [[1, 1, -0.5, -0.25]] * 2
    assert [len(group["scores"]) for group in export(rows, "atropos", "--all-groups")] == [2, 2, 1]


@pytest.mark.parametrize(
    ("flags", "columns", "words"),
    [
        (["sft"], {"correct": False}, ["8 wrong", "easier tasks"]),
        (["dpo"], {"kept": False, "drop_reason": "too_easy"}, ["8 in groups", "harder tasks"]),
        (["grpo"], {"kept": False, "drop_reason": "too_hard"}, ["too_hard", "--all-groups"]),
        (["dpo", "--min-margin", 2], {}, ["8 in no pair", "Lower --min-margin"]),
        (["kto"], {"removed": True}, ["8 removed by curate"]),
        (["atropos"], {"prompt_token_ids": None}, ["8 without token ids", "vllm"]),
        (["sft", "--thinking", "strip"], {"completion": "<think>"}, ["4 still", "--thinking keep"]),
        (["sft", "--validation", 1e-9], {}, ["validation file would be empty", "Raise"]),
    ],
)
def test_an_empty_export_says_why_and_writes_nothing(cli, flags, columns, words):
    rows = mixed(2)
    for one in rows:
        for name, value in columns.items():
            setattr(one, name, value)
    write_rows("data/rows.parquet", rows)
    message = cli("export", "data", "--out", "x.parquet", "--format", *flags, code=2).message
    assert all(word in message for word in words), message
    assert list(Path().iterdir()) == [Path("data")]


def test_a_file_is_replaced_only_on_request_and_only_by_a_whole_one(cli, monkeypatch):
    write_rows("data/a.parquet", mixed(2))
    Path("x.jsonl").write_text("mine")
    command = ("export", "data", "--format", "sft", "--out", "x.jsonl")
    assert "--overwrite" in cli(*command, code=2).message

    def full_disk(file):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "finish", full_disk)
        assert "No space left" in cli(*command, "--overwrite", code=1).message
    Path("data/b.parquet").write_text("damaged")
    assert "b.parquet" in cli(*command, "--overwrite", code=2).message
    assert Path("x.jsonl").read_text() == "mine"
    assert sorted(map(str, Path().iterdir())) == ["data", "x.jsonl"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"format": "ppo"}, "one of sft"),
        ({"out": "x.csv"}, ".parquet or .jsonl"),
        ({"validation": 10}, "share below 1"),
        ({"validation": float("nan")}, "share below 1"),
        ({"format": "atropos", "thinking": "strip"}, "as sampled"),
        ({"format": "dpo", "pairs_per_task": 0}, "1 or more"),
        ({"min_margin": 0.5}, "for --format dpo"),
    ],
)
def test_bad_options_are_named(cli, options, words):
    write_rows("data/rows.parquet", mixed(1))
    with pytest.raises(InputError, match=words):
        rollmill.export("data", **({"format": "sft", "out": "x.jsonl"} | options))


def test_a_sampled_run_with_rows_that_are_only_journalled(cli, on_server):
    cli("generate", *on_server, "--groups", 12, "--group-size", 4, "--out", "run")
    sealed = read("run")
    flags = ("--format", "kto", "--out")
    assert "own table" in cli("export", "run", *flags, "run/tasks/x.parquet", code=2).message
    writer = RunWriter(RunFolder(Path("run").absolute()))
    try:
        writer.commit([row(99, 0, "journalled", 1)])
        wait_until(lambda: any(path.stat().st_size > 999 for path in Path("run/journal").iterdir()))
        cli("export", "run", *flags, "live.jsonl")
    finally:
        writer.close()
    loaded = load_dataset("json", data_files="live.jsonl", cache_dir="cache")["train"]
    assert replies(loaded, "completion") == [one["completion"] for one in sealed] + ["journalled"]
    assert list(loaded["label"]) == [one["correct"] for one in sealed] + [True]
    cli("export", "run", "--format", "grpo", "--out", "prompts.jsonl", "--all-groups")
    golds = {stable_hash(line["prompt"]): line["answer"] for line in lines("prompts.jsonl")[:-1]}
    assert golds == {one["prompt_hash"]: one["answer"] for one in sealed}


def test_a_dataset_on_the_hub_gives_what_its_files_give(export, tmp_path):
    expected = export(mixed(3), "dpo")
    with DatasetHub("data") as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        flags = ("--format", "dpo", "--out", "hub.jsonl")
        try:
            finish(start("export", "hf://datasets/me/data", *flags, env=os.environ | own))
        finally:
            hub.shutdown()
    assert lines("hub.jsonl") == expected
