"""Replies that several policies sampled: the limit, the objective and the figures go by token."""

import math
from types import SimpleNamespace

import pytest
import torch

from rollmill.pipeline.curriculum.filter import mark_too_stale
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.rollouts.scorer import _reply_of
from rollmill.pipeline.store.sources import RolloutFile
from rollmill.pipeline.training.example_loader import ExampleLoader
from rollmill.pipeline.training.losses import UpdateLoss
from support.synthetic_runs import metric, write_run
from support.training import row, write_rows

NEWEST = 3


def reply(group, index, score, versions):
    """Two tokens from each version, and from the environment for None."""
    segments = [
        {"length": 2, "origin": "sampled", "version": version, "policy_id": f"p{version}"}
        if version is not None
        else {"length": 2, "origin": "environment", "version": None, "policy_id": None}
        for version in versions
    ]
    by_token = [version for version in versions for _ in range(2)]
    tokens = {
        "prompt_token_ids": [1],
        "completion_token_ids": [2] * len(by_token),
        "logprobs": [0.0 if own is None else -1 - (NEWEST - own) / 10 for own in by_token],
        "loss_mask": [own is not None for own in by_token],
        "segments": segments,
    }
    origin = {"version_start": versions[0], "version_end": versions[-1]}
    origin |= {"policy_id": f"p{versions[0]}", "source": "sampled", "turns": 1}
    how = {"temperature": 1.0, "top_p": 1, "logprobs_mode": "processed", "tokenizer_hash": "t"}
    return row(group, index, "text", score, **tokens, **origin, **how)


def first_update(tmp_path, rows, oldest):
    write_rows(file := tmp_path / "rows.parquet", rows)
    job = SimpleNamespace(
        files=[RolloutFile("rows", str(file))],
        settings=TrainSettings(scale_advantages=False, loss_mean="token"),
        chat=SimpleNamespace(tokenizer_hash="t", vocabulary_size=9),
        start=Policy(NEWEST, f"p{NEWEST}"),
        oldest_version=oldest,
        seed=0,
        max_tokens=9,
    )
    loader = ExampleLoader(job, None)
    [update] = loader.updates(0)
    return loader, [own for (own,) in update], UpdateLoss(job, update, lambda *_: None)


def test_each_token_has_its_own_weight_and_the_too_stale_have_none(tmp_path):
    rows = [reply(0, 0, 1, [0, 1, None, 3]), reply(0, 1, 0, [2, 3]), reply(0, 2, 0.2, [0])]
    rows += [reply(1, 0, 1, [0]), reply(1, 1, 0, [0])]
    loader, examples, loss = first_update(tmp_path, rows, oldest=1)
    assert [own.id for own in examples] == ["0-0", "0-1"]
    assert examples[0].mask == [False, False, True, True, False, False, True, True]

    logprobs = torch.full([8], -1.0, requires_grad=True)  # the newest policy's
    metrics = loss.micro_batch(examples, logprobs, torch.zeros(8))
    metrics["loss"].backward()
    # The mean reward is 0.4 only with the row that has no token left.
    pairs = [(0.6, 2), (0.6, 0), (-0.4, 1), (-0.4, 0)]
    expected = [-advantage * math.exp(age / 10) / 8 for advantage, age in pairs for _ in range(2)]
    assert logprobs.grad.tolist() == pytest.approx(expected)
    assert metrics["logprob_gap"].item() == pytest.approx(0.075)
    assert metrics["fresh_logprob_gap"].item() == 0 and not loader.are_on_policy
    figures = loss.data_metrics()
    assert (figures["staleness"], figures["highest_staleness"]) == (0.75, 2)
    assert (figures["tokens"], figures["reply_tokens"]) == (8, 5)


@pytest.mark.parametrize(("oldest", "is_on_policy"), [(2, False), (3, True)])
def test_a_reply_is_on_policy_only_if_all_its_trained_tokens_are(tmp_path, oldest, is_on_policy):
    rows = [reply(0, 0, 1, [2, 3]), reply(0, 1, 0, [3])]
    assert first_update(tmp_path, rows, oldest)[0].are_on_policy == is_on_policy


@pytest.mark.parametrize(("oldest", "reason"), [(2, None), (3, "too_stale")])
def test_a_group_is_too_stale_only_without_a_token_in_the_limit(oldest, reason):
    mark_too_stale(rows := [reply(0, 0, 1, [0]), reply(0, 1, 0, [0, 2])], oldest)
    assert {(own.kept, own.drop_reason) for own in rows} == {(reason is None, reason)}


def test_a_length_penalty_sees_the_whole_last_turn():
    own = reply(0, 0, 1, [0, None, 1, 2, 3])
    own.messages = [*own.prompt, {"role": "assistant", "content": "text"}]
    recipe = SimpleNamespace(sampling=SimpleNamespace(max_tokens=8), rounds=1)
    assert _reply_of(SimpleNamespace(recipe=recipe), own, own).share_of_limit == 0.75


def test_the_query_counts_tokens_for_the_policy_that_sampled_them(cli):
    rows = [reply(0, 0, 1, [0, 1, None, 3]), reply(0, 1, 0, [1, 2])]
    notes = [metric("round", "oldest_version", 0, value=1), metric("train", "x", 0, version=4)]
    write_run("run", [*rows, *notes])
    table = cli("query", "run", "staleness", "--format", "json").json()
    names = ("staleness", "rollouts", "tokens", "too_stale_tokens")
    assert [tuple(own[name] for name in names) for own in table] == [
        (3, 1, 2, 2),
        (2, 1, 4, 0),
        (1, 0, 2, 0),
        (0, 0, 2, 0),
    ]
