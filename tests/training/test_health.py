import json
import struct
from pathlib import Path
from statistics import fmean

import pytest

from rollmill.pipeline.run import tracking
from support.runs import SHORT, read
from support.scripted_server import counts_with
from support.tiny_models import make_tokenizer
from support.training import settings, steps_of


def warnings_of(cli, run):
    return [row["warning"] for row in cli("query", run, "warnings", "--format", "json").json()]


def test_a_healthy_run_has_its_measurements_and_no_warning(cli, sample):
    rows = sample()
    result = cli("train", "data", "--out", "trained", *settings(batch_size=256))
    assert "Warning" not in result.err and warnings_of(cli, "data") == []
    [update] = cli("query", "trained", "updates", "--format", "json").json()
    kept = [row for row in rows if row["kept"]]
    assert update["reward"] == pytest.approx(fmean(row["reward"] for row in kept))
    assert update["reply_tokens"] == pytest.approx(fmean(r["completion_tokens"] for r in kept))
    assert update["entropy"] > 0 < update["grad_norm"] and update["logprob_gap"] < 1e-4
    [sampled] = cli("query", "data", "rounds", "--format", "json").json()
    assert sampled["reward"] == pytest.approx(fmean(row["reward"] for row in rows))


def test_one_answer_to_everything_is_a_collapse(cli, on_server, server):
    server.reply = lambda _, rng: f"<think>{rng.random()}</think><answer>1</answer>"
    said = cli("generate", *on_server, "--level", 1, "--groups", 20, "--out", "run").err
    assert "collapsed: 100% of those in round 0 are '1'" in said and "No group was kept" in said
    assert warnings_of(cli, "run") == ["collapse", "no_kept_group"]


def test_one_answer_is_no_collapse_where_it_is_the_right_one(cli, on_server, server):
    server.reply = counts_with(1)
    absent = ["--set", "env.present_chance=[0, 0]"]
    cli("generate", *on_server, "--level", 1, "--groups", 20, *absent, "--out", "run")
    assert {row["given_answer"] for row in read("run")} == {"0"}
    assert warnings_of(cli, "run") == ["no_kept_group"]


def test_a_server_with_other_weights_is_found_out(cli, new_server, counter):
    server = new_server(counter, make_tokenizer())
    remote = ["--engine", "vllm", "--base-url", server.url, "--model", counter]
    cli("generate", *SHORT, *remote, "--groups", 4, "--set", "sampling.prefill=", "--out", "data")
    assert "not the same model: for one policy" in cli("train", "data", "--out", "trained").err
    assert warnings_of(cli, "trained") == ["logprob_gap"]


def records_in(log):
    """LevelDB's log format, after a header: blocks of 32 KiB, holding fragments of records."""
    at, record = 7, b""
    while at + 7 <= len(log):
        if (room := -at % 32768) and room < 7:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", log, at)
        record, at = record + log[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last fragment
            yield record
            record = b""


def test_weights_and_biases_gets_every_update_in_its_offline_mode(cli, sample):
    from wandb.proto.wandb_internal_pb2 import Record

    sample()
    cli("train", "data", "--out", "t", "--set", "wandb.project=tests", *settings(batch_size=16))
    [file] = Path("t/logs").rglob("*.wandb")
    records = [Record.FromString(data) for data in records_in(file.read_bytes())]
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    history = [row for row in history if not any(name.startswith("warning/") for name in row)]
    assert [(row["update"], row["train/loss"]) for row in history] == [
        (number, step["loss"]) for number, step in enumerate(steps_of("t"), 1)
    ]
    assert len(history) > 1 and "tests" in {record.run.project for record in records}


def test_without_the_extra_the_message_names_it(cli, on_server, monkeypatch):
    monkeypatch.setattr(tracking, "find_spec", lambda name: None)
    assert ".[wandb]" in cli("generate", *on_server, "--set", "wandb.project=x", code=2).message
