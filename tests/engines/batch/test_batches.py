"""Runs through the real SDK, against the stand-in. tests/kills has the kills."""

import json
import shutil
from pathlib import Path

import pytest

from rollmill.pipeline.engines.batch import submissions, waves
from rollmill.pipeline.engines.http import pool
from rollmill.pipeline.run.batches import wave_size
from support.batch_server import BatchServer
from support.runs import groups_of, read
from support.scripted_server import call, counts_with, error, turns

PRICE = ["--set", "policy.price={input: 1000, output: 2000}"]
ROW_DOLLARS = (0.03 + 0.02) / 2
TEST_DOLLARS = 0.03 + 0.02
"""Of the one plain request, which tests the settings."""


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(waves, "TICK_S", 0.005)
    monkeypatch.setattr(submissions, "FIRST_POLL_S", 0.001)
    monkeypatch.setattr(submissions, "APPEARS_WITHIN_S", 0.3)
    monkeypatch.setattr(pool, "FIRST_PAUSE_S", 0.001)
    server = BatchServer()
    server.reply = lambda prompt, rng: f"re {prompt}"
    yield server
    server.stop()


@pytest.fixture
def on(server):
    return ["--engine", "openai", "--model", "scripted", "--base-url", server.url, "--out", "run"]


@pytest.fixture
def command(cli, on):
    rows = (json.dumps({"prompt": f"row\u2028{number}"}) for number in range(20))
    Path("rows.jsonl").write_text("\n".join(rows))
    return ["generate", "prompts", "--tasks", "rows.jsonl", *on, "--batch"]


def require_each_once(server, count=20):
    rows = [row for row in read("run") if row["status"] == "ok"]
    assert len(rows) == len({row["task_hash"] for row in rows}) == count
    assert all(row["completion"] == f"re {row['prompt'][-1]['content']}" for row in rows)
    assert not server.billed_twice() and not server.files and not Path("run/batches").exists()


def spent(cli):
    return cli("query", "run", "spending", "--format", "json").json()[0]


def leave_running(cli, server, *command):
    """The provider refuses the key once a batch is in progress, which stops the run."""
    server.holds = lambda batch: True
    server.before = lambda route: (
        error(401, "no")
        if route == "retrieve" and server.batches[-1]["status"] != "validating"
        else None
    )
    result = cli(*command, code=2)
    server.holds, server.before = lambda batch: False, lambda route: None
    return result


def test_batches_are_collected_after_rows_were_added_and_while_groups_grow(cli, server, command):
    leave_running(cli, server, *command)
    Path("rows.jsonl").write_text('{"prompt": "new"}\n' + Path("rows.jsonl").read_text())
    cli(*command)
    require_each_once(server, 21)
    leave_running(cli, server, *command, "--group-size", 2)
    cli(*command)
    assert [len(group) for group in groups_of(read("run"))] == [2] * 21
    assert sum(server.sizes) == 2 * 21 and not server.billed_twice()


def test_every_row_is_matched_at_half_the_price_and_no_file_is_left(cli, server, command):
    result = cli(*command, *PRICE)
    require_each_once(server)
    assert server.sizes == [20] and len(server.bodies) == 1
    assert [row["cost_usd"] for row in read("run")] == pytest.approx([ROW_DOLLARS] * 20)
    assert spent(cli)["dollars"] == pytest.approx(20 * ROW_DOLLARS + TEST_DOLLARS)
    assert "Batches: 1 in progress; 0 of 20 requests done" in result.err


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"max_requests": 7, "in_flight": 13}, {"most_requests": 7}),
        ({"max_bytes": 1700}, {"most_bytes": 1700}),
        ({}, {"most_queued": 400}),
    ],
)
def test_a_wave_is_split_at_a_limit(cli, server, command, ours, theirs):
    vars(server).update(theirs)
    cli(*command, *(f"--set=policy.batch_api.{name}={value}" for name, value in ours.items()))
    require_each_once(server)
    assert 2 <= len(server.sizes) <= 5 and sum(server.sizes) == 20


def test_what_expired_or_failed_is_sent_again_and_nothing_else(cli, server, command):
    server.finishes = lambda batch: 0.5 if len(server.batches) == 1 else 1
    server.fails = lambda body: (
        (500, "busy") if len(server.billed) == 13 and len(server.batches) == 2 else None
    )
    cli(*command)
    require_each_once(server)
    assert server.sizes == [20, 10, 7]


def test_a_request_is_given_up_after_its_tries_until_the_command_is_repeated(cli, server, command):
    faults = {"row\u20283": (500, "busy"), "row\u20284": (400, "maximum context length")}
    server.fails = lambda body: faults.get(body["messages"][0]["content"])
    cli(*command, code=3)
    assert server.sizes == [20, 1, 1]
    assert {row["status"] for row in read("run")} == {"ok", "request_failed", "prompt_too_long"}
    faults.clear()
    cli(*command)
    require_each_once(server, len(server.billed))
    assert len(server.billed) >= 19


@pytest.mark.parametrize(
    ("when", "route"),
    [
        ("after", "create"),
        ("before", "create"),
        ("after", "upload"),
        ("before", "download"),
        ("before", "delete"),
    ],
)
def test_a_call_that_fails_once_bills_nothing_twice(cli, server, command, when, route):
    faults, server.unlisted_for = [error(502, "bad gateway")], 2
    setattr(server, when, lambda own: faults.pop() if own == route and faults else None)
    cli(*command)
    require_each_once(server)
    assert server.sizes == [20] and not faults


@pytest.mark.parametrize(
    "flags", [["--groups", 3], ["--set", "batch=false"], ["--budget-tokens", 1]]
)
def test_what_was_sent_is_collected_whatever_the_next_start_asks_for(cli, server, command, flags):
    assert "rollmill cancel" in leave_running(cli, server, *command).err
    cli(*command[:-1], *flags)
    require_each_once(server)
    assert server.sizes == [20] and len(server.bodies) == 1


def test_a_group_is_collected_at_the_level_that_it_was_sent_at(cli, server, on):
    server.reply = lambda prompt, rng: "<answer>1</answer>"
    command = ["generate", "letter-counting", *on, "--batch", "--groups", 4, "--group-size", 2]
    leave_running(cli, server, *command, "--level", 3)
    cli(*command, "--level", 1)
    assert server.sizes == [4] and {row["level"] for row in read("run")} == {3}


def test_cancelling_stores_what_finished_and_sends_nothing(cli, server, command):
    leave_running(cli, server, *command)
    server.holds = lambda batch: len(server.batches) == 1
    assert cli("cancel", "run", "--json").json() == {"batches": 1, "stored": 10, "unfinished": 0}
    require_each_once(server, 10)
    cli(*command)
    require_each_once(server)
    assert server.sizes == [20, 10]


def test_batches_are_cancelled_though_the_task_file_has_gone(cli, server, command):
    leave_running(cli, server, *command)
    Path("rows.jsonl").unlink()
    assert "rows.jsonl" in cli("cancel", "run", code=2).message
    assert server.batches[0]["status"] == "cancelling"


def test_a_run_that_is_restored_from_its_mirror_finds_its_batches(cli, server, command):
    leave_running(cli, server, *command, "--mirror", "copy")
    shutil.rmtree("run")
    cli(*command, "--mirror", "copy")
    require_each_once(server)
    assert server.sizes == [20]


def test_a_budget_holds_with_what_is_in_flight_and_across_starts(cli, server, command):
    flags = [*PRICE, "--set", "sampling.max_tokens=10", "--budget-dollars", 0.4]
    leave_running(cli, server, *command, *flags)
    server.holds = lambda batch: True
    assert "hours" in cli(*command, "--budget-hours", 0.0001, code=3).message
    assert len(server.sizes) == 1
    server.holds = lambda batch: False
    assert "--budget-dollars" in cli(*command, "--budget-hours", 1, code=3).message
    billed = len(server.billed) * ROW_DOLLARS + TEST_DOLLARS
    assert 0.33 < billed <= 0.4 and spent(cli)["dollars"] == pytest.approx(billed)
    require_each_once(server, len(server.billed))


def test_keep_buys_no_more_than_is_asked_for_at_first_and_then_goes_by_the_pass_rate(
    cli, server, on
):
    chance = counts_with(0.25)
    server.reply = lambda prompt, rng: "OK" if prompt == "Say OK." else chance(prompt, rng)
    flags = ["--keep", 30, "--group-size", 1, "--level", 1, "--set", "filter.keep=passed"]
    cli("generate", "letter-counting", *on, "--batch", *flags)
    rows = sorted(read("run"), key=lambda row: row["task_index"])
    assert server.sizes[:2] == [30, wave_size(30, sum(row["kept"] for row in rows[:30]), 30)]
    assert len(server.sizes) <= 4 and 30 <= sum(row["kept"] for row in rows) <= 45


@pytest.mark.parametrize(
    ("kept", "groups", "size"), [(0, 0, 100), (90, 90, 10), (50, 100, 109), (0, 100, 1000)]
)
def test_wave_sizes(kept, groups, size):
    assert wave_size(100, kept, groups) == size


def test_a_refused_setting_is_found_before_any_batch(cli, server, command):
    async def refuses(request, body):
        name = next((name for name in ("seed", "top_p") if name in body), None)
        return name and error(400, f"Unsupported parameter: '{name}'")

    server.intercept = refuses
    assert "Change top_p" in cli(*command, "--set", "sampling.top_p=0.5", code=2).message
    assert not server.batches and not server.files


def test_an_endpoint_without_n_gets_a_group_in_one_wave(cli, server, command):
    server.most_choices, server.finishes = 1, lambda batch: 0.5 if len(server.batches) == 1 else 1
    cli(*command, "--group-size", 4, "--groups", 5)
    assert server.sizes == [20, 10] and len(read("run")) == 20 and not server.billed_twice()


@pytest.mark.parametrize(
    ("flags", "sizes"), [(["--batch"], [6, 12]), (["--set", "judge.batch=true"], [12])]
)
def test_a_judges_requests_are_one_later_wave(cli, server, on, flags, sizes):
    server.reply = lambda prompt, rng: rf"{rng.random()} \boxed{{A}}"
    judge = ["--judge-url", server.url, "--judge-model", "scripted"]
    cli("generate", "philosophy", *on, *judge, *flags, "--groups", 6, "--group-size", 2)
    assert server.sizes == sizes and len(read("run", "judgements")) == 12
    assert [row["status"] for row in read("run")] == ["ok"] * 12 and not server.files


def test_each_turn_of_episodes_is_one_wave(cli, server, command):
    Path("tools.py").write_text('def add(a: int) -> int:\n    """Adds one."""\n    return a + 1')
    server.reply = turns(call("add", a=1), call("add", a=2), "done")
    cli(*command, "--groups", 4, "--group-size", 2, "--set", "env.tools=[tools.py:add]")
    assert server.sizes == [8, 8, 8]
    assert [[row["turns"] for row in group] for group in groups_of(read("run"))] == [[3, 3]] * 4


def test_invalid_structured_output_is_sampled_again_in_a_later_wave(cli, server, command):
    Path("schema.json").write_text('{"type": "object", "properties": {"a": {"type": "integer"}}}')
    server.reply = lambda prompt, rng: "no" if 0 < len(server.billed) <= 5 else '{"a": 1}'
    cli(*command, "--schema", "schema.json")
    assert server.sizes == [20, 5] and "response_format" in server.billed[0][0]
    assert [json.loads(row["fields"]) for row in read("run")] == [{"a": 1}] * 20


def test_an_estimate_waits_for_no_batch_and_has_the_batch_price(cli, server, command):
    found = cli("estimate", *command[1:], *PRICE, "--sample", 4, "--json").json()
    assert not server.batches and found["dollars"]["likely"] == pytest.approx(20 * ROW_DOLLARS)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--engine", "vllm"], "the policy uses vllm"),
        (["--engine", "vllm", "--set", "policy.batch=true"], "Only the engine openai"),
        (["--ray", "auto"], "--ray off"),
        (["--model", "other"], "model_not_found"),
    ],
)
def test_what_cannot_work_is_refused(cli, server, command, flags, cause):
    assert cause in cli(*command, *flags, code=2).message
    assert not server.billed and not server.files


def test_an_endpoint_without_batches_is_refused_before_anything_is_bought(cli, server, command):
    server.before = lambda route: error(404, "Not Found")
    assert "has no batch API" in cli(*command, code=2).message and not server.bodies


def test_what_is_in_a_batch_follows_the_file_and_refuses_another(cli, server, command):
    leave_running(cli, server, *command, "--groups", 30)
    rows = Path("rows.jsonl").read_text()
    Path("rows.jsonl").write_text('{"prompt": "other"}')
    assert "lacks 20 of the 20 rows" in cli(*command, code=2).message
    Path("rows.jsonl").write_text('{"prompt": "new"}\n' + rows)
    cli(*command)
    assert server.sizes == [30] and len(read("run")) == 30 and not Path("run/batches").exists()


def test_a_row_that_leaves_the_file_leaves_nothing_outstanding(cli, server, command):
    cli(*command)
    rows = Path("rows.jsonl").read_text()
    Path("rows.jsonl").write_text('{"prompt": "new"}\n' + rows)
    leave_running(cli, server, *command)
    Path("rows.jsonl").write_text(rows)
    assert "Still running" not in cli(*command).err
    require_each_once(server)
