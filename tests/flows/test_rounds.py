"""Rounds that overlap, on a scripted vLLM with the real trainer, and on the embedded engine."""

import asyncio
import threading
from collections import Counter
from operator import itemgetter
from pathlib import Path
from unittest import mock

import pytest

from rollmill.pipeline.engines.embedded.engine import EmbeddedEngine
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.rollouts import scorer
from rollmill.pipeline.run import round_sampler, train
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.run.rounds import Rounds
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation
from rollmill.pipeline.store.views import connect
from rollmill.pipeline.training.train_state import TrainState
from support.rounds import opened, play
from support.runs import groups_of, read, wait_until
from support.scripted_server import counts_with, error
from support.tiny_models import largest_logprob_gap, load_plain, make_tokenizer, plain_logprobs
from support.training import steps_of

GROUPS = 3


@pytest.fixture
def vllm(cli, new_server, counter):
    server = new_server(counter, make_tokenizer())
    server.reply = lambda prompt, rng: rng.choice("01")
    server.fields = {"policy.engine": "vllm", "policy.base_url": server.url, "groups": GROUPS}
    server.fields |= {"policy.model": str(counter), "rounds": 6}
    return server


def versions(run="run"):
    found = {}
    for row in read(run):
        found.setdefault(row["round"], set()).update([row["version_start"], row["version_end"]])
    return [found[number] for number in sorted(found)]


def slow_trainer(plan, staleness):
    """Each training ends only after the sampler has done all that it may."""
    for number in plan.unfinished():
        plan.generate(number)
        plan.wait_for_sampling(min(number + staleness, plan.count - 1))
        plan.train(number)
        plan.finish(number)


@pytest.mark.parametrize("staleness", [1, 3])
def test_sampling_runs_ahead_and_pauses_at_the_limit(cli, vllm, staleness):
    with opened("run", vllm.fields | {"max_staleness": staleness}) as plan:
        slow_trainer(plan, staleness)
    assert versions() == [{max(0, number - staleness)} for number in range(6)]
    expected = [min(number, staleness) for number in range(6)]
    assert [steps_of("run", v)[0]["highest_staleness"] for v in range(1, 7)] == expected
    table = cli("query", "run", "staleness", "--format", "json").json()
    assert [(row["staleness"], row["too_stale"]) for row in table] == [(n, 0) for n in expected]
    groups = groups_of(read("run"))
    assert sorted(group[0]["task_index"] for group in groups) == list(range(6 * GROUPS))


def test_the_next_round_is_sampled_while_the_trainer_works(vllm, monkeypatch):
    training, launch = threading.Event(), train.launch

    async def second_round_needs_a_busy_trainer(request, body):
        while len(vllm.bodies) > 1 + GROUPS and is_later(body) and not training.is_set():
            await asyncio.sleep(0.01)

    def is_later(body):
        text = vllm.tokenizer.decode(body["prompt"])
        return any(f"t{index} " in text for index in range(GROUPS, 2 * GROUPS))

    def trainer_needs_the_second_round(*arguments):
        training.set()
        wait_until(lambda: vllm.answered == 1 + 2 * GROUPS * 8)
        launch(*arguments)

    vllm.intercept = second_round_needs_a_busy_trainer
    monkeypatch.setattr(train, "launch", trainer_needs_the_second_round)
    with opened("run", vllm.fields | {"max_staleness": 1, "rounds": 2}) as plan:
        play(plan)
    assert versions() == [{0}, {0}]


def hold_task(server, index):
    release = threading.Event()

    async def hold(request, body):
        while f"t{index} " in server.tokenizer.decode(body["prompt"]) and not release.is_set():
            await asyncio.sleep(0.01)

    server.intercept = hold
    return release


def row_of_task(index):
    return next(row for row in read("run") if row["task_index"] == index)


def test_a_long_group_carries_over_until_its_deadline_where_a_place_is_kept(vllm):
    release = hold_task(vllm, 0)
    with opened("run", vllm.fields | {"max_staleness": 2, "rounds": 4}) as plan:
        play(plan, [0, 1])
        wait_until(lambda: vllm.answered == 1 + 8 * (4 * GROUPS - 1))
        release.set()
        play(plan, [2, 3])
    assert (row_of_task(0)["round"], row_of_task(0)["version_end"]) == (2, 0)
    assert Counter(row["round"] for row in read("run")) == dict.fromkeys(range(4), 8 * GROUPS)
    assert "too_stale" not in {row["drop_reason"] for row in read("run")}
    assert not list(Path("run/journal").iterdir())


def test_a_resumed_group_keeps_its_deadline(vllm, monkeypatch):
    """Its replies are in the journal, and it is scored only after all later groups."""
    fields, score = vllm.fields | {"max_staleness": 1, "rounds": 3}, scorer.score_replies
    release = threading.Event()

    async def task_0_is_slow(env, task, replies, judge_client):
        while task.prompt[0]["content"].startswith("t0 ") and not release.is_set():
            await asyncio.sleep(0.01)
        return await score(env, task, replies, judge_client)

    def has_stored(groups):
        with connect(RunFolder(Path("run").absolute())) as database:
            return database.execute("SELECT count(*) FROM rollouts").fetchall() == [(8 * groups,)]

    def release_after_all_others():
        try:
            wait_until(lambda: has_stored(3 * GROUPS - 1))
        finally:
            release.set()

    monkeypatch.setattr(scorer, "score_replies", task_0_is_slow)
    with opened("run", fields) as plan:
        plan.generate(0)
        wait_until(lambda: has_stored(2 * GROUPS - 1))
        monkeypatch.setattr(plan, "_open_from", lambda _: None)  # killed before round 2 opens
        plan.train(0)
        plan.finish(0)
    with opened("run", fields) as plan:
        threading.Thread(target=release_after_all_others).start()
        play(plan)
    first = row_of_task(0)
    assert (first["round"], first["version_start"]) == (1, 0)


def test_without_staleness_each_round_has_the_newest_policy(vllm):
    with opened("run", vllm.fields | {"rounds": 3}) as plan:
        play(plan)
    assert versions() == [{0}, {1}, {2}]


def test_a_lower_limit_on_resume_marks_sealed_rows_and_loses_none(cli, vllm):
    fields = vllm.fields | {"rounds": 3}
    with opened("run", fields | {"max_staleness": 1}) as plan:
        plan.generate(0)
        plan.wait_for_sampling(1)
    before = read("run")
    with opened("run", fields | {"max_staleness": 0}) as plan:
        play(plan)
    assert read("run")[: len(before)] == before and versions() == [{0}, {0}, {1}]
    table = cli("query", "run", "staleness", "--format", "json").json()
    assert [row["trainer_version"] for row in table] == [0, None, 1]
    assert [row["too_stale"] for row in table] == [0, table[1]["kept"], 0] and table[1]["kept"]
    assert "too_stale" in cli("query", "run", "warnings").out
    assert [row["round"] for row in cli("query", "run", "rounds", "--format", "json").json()] == [
        0,
        1,
        2,
    ]


def test_paid_answers_that_a_resume_finds_too_stale_are_stored_and_marked(vllm, monkeypatch):
    fields, score = vllm.fields | {"rounds": 2}, scorer.score_replies

    async def never_scores_round_1(env, task, replies, judge_client):
        await asyncio.sleep(3600 * judge_client.round)
        return await score(env, task, replies, judge_client)

    with monkeypatch.context() as patch, opened("run", fields | {"max_staleness": 1}) as plan:
        patch.setattr(scorer, "score_replies", never_scores_round_1)
        play(plan, [0])
    asked = vllm.answered
    with opened("run", fields | {"max_staleness": 0}) as plan:
        play(plan)
    late = [row for row in read("run") if row["round"] == 1]
    assert len(late) == 8 * GROUPS and vllm.answered == asked + 1  # the probe alone
    assert {(row["kept"], row["drop_reason"]) for row in late} == {(False, "too_stale")}


def test_complete_rounds_are_trained_on_before_the_samplers_failure_is_raised(vllm, monkeypatch):
    async def empty_account_in_round_1(request, body):
        if f"t{GROUPS} " in vllm.tokenizer.decode(body["prompt"]):
            await asyncio.to_thread(wait_until, lambda: read("run"))
            return error(402, "no credit")
        return None

    vllm.intercept = empty_account_in_round_1
    with (
        pytest.raises(RollmillError, match="no credit"),
        opened("run", vllm.fields | {"max_staleness": 1}) as plan,
    ):
        play(plan)
    assert [path.name for path in Path("run/policies").iterdir()] == ["0001"]


def test_a_task_whose_request_failed_comes_up_in_the_next_round(vllm, monkeypatch):
    async def fails_once(request, body):
        if "t1 " in vllm.tokenizer.decode(body["prompt"]):
            vllm.intercept = None
            return error(500, "oops")
        return None

    vllm.intercept = fails_once
    with opened("run", vllm.fields | {"rounds": 2, "policy.retries": 0}) as plan:
        play(plan)
    tries = [
        (g[0]["round"], g[0]["status"]) for g in groups_of(read("run")) if g[0]["task_index"] == 1
    ]
    assert tries == [(0, "request_failed"), (1, "ok")]


@pytest.mark.parametrize("weights", ["lora", "all"])
def test_stale_rows_have_the_logprobs_of_the_version_that_they_name(cli, counter, weights):
    fields = {"policy.model": str(counter), "rounds": 4, "max_staleness": 1}
    with opened("run", fields | {"train.weights": weights, "take_turns": False}) as plan:
        play(plan)
    networks = [load_plain(counter)]
    for path in sorted(Path("run/policies").iterdir()):
        networks.append(load_plain(counter, path) if weights == "lora" else load_plain(path))
    assert versions()[1] == {0} < set().union(*versions())
    for group in groups_of(read("run")):
        version = group[0]["version_start"]
        assert group[0]["round"] - 1 <= version <= group[0]["round"]
        gaps = [largest_logprob_gap(network, group) for network in networks[version : version + 2]]
        assert gaps[0] < 1e-4 < gaps[1]


def test_taking_turns_carries_long_groups_over_a_training_and_past_an_opponent(
    cli, counter, monkeypatch
):
    training, launch, sample = threading.Event(), train.launch, EmbeddedEngine._sample_segment

    async def task_0_outlasts_round_0(engine, request, prompt, replies, size):
        while request.group_id.endswith("-00000000") and replies[0].token_ids:
            if training.is_set():
                break
            await asyncio.sleep(0.01)
        return await sample(engine, request, prompt, replies, size)

    monkeypatch.setattr(round_sampler, "_LONG_REPLY_TOKENS", 1)
    monkeypatch.setattr(EmbeddedEngine, "_sample_segment", task_0_outlasts_round_0)
    monkeypatch.setattr(train, "launch", lambda *given: (training.set(), launch(*given)))
    fields = {"policy.model": str(counter), "rounds": 4, "max_staleness": 3, "take_turns": True}
    fields |= {"groups": GROUPS, "evaluation.tasks": 2, "evaluation.against": "base"}
    with opened("run", fields | {"sampling.max_tokens": 2, "policy.segment_tokens": 1}) as plan:
        plan.generate(0)
        plan.train(0)
        plan.evaluate(0)
    assert GROUPS < len(groups_of(read("run"))) <= 2 * GROUPS
    row = max((own for own in read("run") if own["task_index"] == 0), key=itemgetter("version_end"))
    assert (row["round"], [own["version"] for own in row["segments"]]) == (1, [0, 1])
    tokens = row["prompt_token_ids"], row["completion_token_ids"]
    old, new = (
        plain_logprobs(load_plain(counter, adapter), *tokens, row["temperature"]).tolist()
        for adapter in (None, Path("run/policies/0001"))
    )
    assert (
        row["logprobs"] == pytest.approx([old[0], new[1]], abs=1e-4) and abs(old[1] - new[1]) > 1e-3
    )


def test_taking_turns_with_short_replies_makes_none_stale_and_old_weights_can_go(cli, counter):
    fields = {"policy.model": str(counter), "rounds": 3, "max_staleness": 2, "take_turns": True}
    with opened("run", fields | {"train.keep_policies": 1}) as plan:
        play(plan)
    assert versions() == [{0}, {1}, {2}]
    assert [path.parent.name for path in Path("run/policies").glob("*/*.safetensors")] == ["0003"]
    assert "keep_policies" in cli("merge", "run/policies/0001", code=2).message
    assert len(cli("query", "run", "training", "--format", "json").json()) == 3


def test_a_schedule_can_span_the_run(vllm):
    schedule = {"train.schedule": "linear", "train.schedule_over": "run", "rounds": 4}
    with opened("run", vllm.fields | schedule) as plan:
        play(plan)
    rates = [step["learning_rate"] for v in range(1, 5) for step in steps_of("run", v)]
    assert rates == pytest.approx([0.002, 0.0015, 0.001, 0.0005])


def test_a_training_begun_again_with_other_settings_leaves_none_of_its_old_steps(cli, vllm):
    fields = vllm.fields | {"rounds": 1, "train.checkpoint_every_s": 0}
    with (
        mock.patch.object(TrainState, "write_policy", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
        opened("run", fields | {"train.epochs": 5}) as plan,
    ):
        play(plan)
    assert len(cli("query", "run", "updates", "--format", "json").json()) == 4
    with opened("run", fields | {"train.epochs": 2, "train.learning_rate": 0.01}) as plan:
        play(plan)
    updates = cli("query", "run", "updates", "--format", "json").json()
    assert [row["learning_rate"] for row in updates] == [0.01, 0.01]
    assert cli("query", "run", "training", "--format", "json").json()[0]["updates"] == 2


def test_evaluation_does_not_move_the_ladder(new_server, counter, tmp_path):
    server = new_server(counter, make_tokenizer())
    server.reply = counts_with(1)
    fields = {"policy.model": str(counter), "policy.base_url": server.url, "groups": 9}
    fields |= {"curriculum.window": 10, "evaluation.levels": [3], "evaluation.tasks": 40}
    invocation = Invocation("run", "letter-counting", fields=fields)
    with open_run(invocation, RunFolder(tmp_path / "run")) as context:
        rounds = Rounds(context)
        assert rounds.evaluate(0).overall.accuracy == 1
        assert [rounds.generate(number).level for number in (0, 1)] == [3, 4]
