import asyncio
from pathlib import Path

import pytest

from support.runs import SHORT, groups_of, read, start, wait_until
from support.scripted_server import counts_with

PRICE = ["--set", "policy.price={input: 1000, output: 2000}"]
GROUP_TOKENS, GROUP_DOLLARS = 30 + 16 * 10, 0.03 + 16 * 0.02


@pytest.fixture
def command(on_server):
    return ["generate", *on_server, "--out", "run", "--set", "policy.concurrency=4"]


def spent(cli):
    return cli("query", "run", "spending", "--format", "json").json()[0]


@pytest.mark.parametrize(("unit", "each"), [("tokens", GROUP_TOKENS), ("dollars", GROUP_DOLLARS)])
def test_a_budget_is_overshot_only_by_requests_in_flight_and_kept_across_starts(
    cli, command, server, unit, each
):
    result = cli(*command, *PRICE, "--groups", 100, f"--budget-{unit}", 20 * each, code=3)
    assert f"--budget-{unit}" in result.message and "Sampled 2" in result.out
    first = len(server.bodies)
    assert 20 <= first <= 24 and len(groups_of(read("run"))) == first
    cli(*command, code=3)
    assert len(server.bodies) == first

    cli(*command, f"--budget-{unit}", 40 * each, code=3)
    assert 40 <= len(server.bodies) <= 44
    assert spent(cli)[unit] == pytest.approx(len(server.bodies) * each)
    assert sum(row["cost_usd"] for row in read("run")) == pytest.approx(spent(cli)["dollars"])


@pytest.mark.parametrize(("unit", "each"), [("tokens", GROUP_TOKENS), ("dollars", GROUP_DOLLARS)])
def test_a_spent_budget_stays_spent_when_a_repair_loses_its_totals(
    cli, command, server, unit, each
):
    cli(*command, *PRICE, "--groups", 100, f"--budget-{unit}", round(4.5 * each), code=3)
    sent = len(server.bodies)
    for file in Path("run/metrics").glob("*.parquet"):
        file.write_bytes(b"damaged")
    cli("check", "run", "--repair")
    cli(*command, code=3)
    assert len(server.bodies) == sent


def test_requests_that_wait_for_a_slot_are_not_sent_and_answers_are_not_lost(cli, command, server):
    server.most_choices = 1
    cli(*command, "--groups", 8, "--budget-tokens", 20 * 40, code=3)
    assert 20 <= server.answered < 24
    cli(*command, "--budget-tokens", 10**6)
    assert len(read("run")) == server.answered == 8 * 16
    assert spent(cli)["tokens"] == 8 * 16 * 40


def test_a_judge_counts_and_no_judgement_is_lost(cli, server, new_server):
    judge = new_server("judge")
    server.reply, judge.reply = lambda _, rng: str(rng.random()), lambda *_: r"\boxed{A}"
    command = ["generate", "philosophy", "--engine", "openai", "--model", "scripted"]
    command += ["--base-url", server.url, "--judge-url", judge.url, "--judge-model", "judge"]
    command += ["--groups", 20, "--out", "run", "--set", "judge.concurrency=3"]
    command += ["--set", "policy.price={input: 0, output: 0}"]
    assert "judge.price" in cli(*command, "--budget-dollars", 1, code=2).message
    command += ["--set", "judge.price={input: 0, output: 10000}"]
    cli(*command, "--budget-dollars", 0.95, code=3)
    assert 10 <= judge.answered < 13
    assert sum(row["cost_usd"] for row in read("run", "judgements")) == pytest.approx(
        judge.answered / 10
    )
    cli(*command, "--budget-dollars", 100)
    assert (server.answered, judge.answered) == (40, 40)


def test_what_a_killed_run_spent_still_counts(cli, command, server):
    async def hang(request, body):
        await asyncio.sleep(200 * (len(server.bodies) > 10))

    server.intercept = hang
    process = start(*command, "--groups", 100, "--budget-tokens", 11 * GROUP_TOKENS)
    note = b'"tokens":%d' % (10 * GROUP_TOKENS)
    wait_until(lambda: any(note in file.read_bytes() for file in Path("run").glob("journal/*")))
    process.kill()
    process.communicate()
    server.intercept = None
    cli(*command, "--set", "policy.concurrency=1", code=3)
    assert len(groups_of(read("run"))) == 11


def test_hours_add_up_over_starts_and_cost_money(cli, command, server):
    async def slow(request, body):
        await asyncio.sleep(0.05)

    server.intercept = slow
    rate = ["--set", "budget.dollars_per_hour=3600"]
    result = cli(*command, *rate, "--groups", 10**6, "--budget-hours", 2 / 3600, code=3)
    assert "hours is spent" in result.message
    before, so_far = len(server.bodies), spent(cli)
    assert so_far["dollars"] == pytest.approx(3600 * so_far["hours"]) and so_far["dollars"] >= 2
    cli(*command, code=3)
    assert len(server.bodies) == before


def test_an_estimate_covers_the_run_that_goes_on_from_it(cli, on_server, server):
    server.reply = counts_with(0.8)
    flags = [*on_server, *PRICE, "--keep", 200, "--level", 1, "--out", "run"]
    figures = cli("estimate", *flags, "--json").json()
    assert len(server.bodies) == figures["sampled_groups"] == 32
    *_, go_on = cli("estimate", *flags).out.splitlines()
    cli(*go_on.split()[1:])
    groups = groups_of(read("run"))
    assert len(server.bodies) == len(groups)
    share = sum(group[0]["kept"] for group in groups) / len(groups)
    for name, value in {"groups": len(groups), "share_kept": share, **spent(cli)}.items():
        low, likely, high = (figures[name][key] for key in ("low", "likely", "high"))
        assert 0 < low <= likely <= high
        assert name == "hours" or low < value < high < 3 * low


def test_an_estimate_with_no_kept_group_or_price_says_what_it_can(cli, on_server, server):
    server.reply = counts_with(1)
    flags = [*on_server, "--keep", 10, "--groups", 500, "--rounds", 2, "--sample", 8]
    figures = cli("estimate", *flags, "--json").json()
    assert (figures["groups"]["likely"], figures["kept_groups"]["likely"]) == (1000, 0)
    assert figures["tokens"]["likely"] == pytest.approx(1000 * GROUP_TOKENS)
    assert figures["dollars"] is None


def test_an_estimate_samples_no_more_than_the_run_and_leaves_its_aim(cli, on_server, server):
    server.reply = lambda *_: r"\boxed{1}"
    Path("tasks.csv").write_text("prompt,answer\n" + "".join(f"Say {n}.,{n}\n" for n in range(9)))
    flags = ["math", *on_server[1:], "--tasks", "tasks.csv", "--set", "env.eval_share=0", "--json"]
    figures = cli("estimate", *flags, "--out", "whole").json()
    assert figures["sampled_groups"] == figures["groups"]["likely"] == 9
    cli("estimate", *flags, "--sample", 4, "--out", "run")
    cli("generate", "math", "--out", "run")
    assert sorted(group[0]["answer"] for group in groups_of(read("run"))) == list("012345678")


def test_the_embedded_engine_takes_no_waiting_request_beyond_a_budget(cli, counter):
    one_at_a_time = ["--model", counter, "--set", "policy.batch_tokens=1", "--groups", 40]
    cli("generate", *SHORT, *one_at_a_time, "--budget-tokens", 1, "--out", "run", code=3)
    assert 1 <= len(groups_of(read("run"))) < 10


def test_time_is_counted_where_no_token_is(cli, on_server, tiny_model):
    cli("generate", *on_server, "--groups", 2, "--level", 1, "--out", "data")
    cli("rescore", "data", "--budget-hours", 1e-9, "--out", "again", code=3)
    cli("train", "data", "--algo", "sft", "--model", tiny_model(), "--out", "run")
    assert spent(cli)["tokens"] == 0 < spent(cli)["hours"]
