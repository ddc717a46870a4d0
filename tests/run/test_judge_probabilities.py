"""`judge.verdict: probabilities` through the commands, on each engine."""

import json
import math
import re
from pathlib import Path

import pytest
import torch

from rollmill.pipeline.engines.batch import submissions, waves
from rollmill.pipeline.engines.embedded.kv_cache import SlotCache
from rollmill.pipeline.store.run_settings import Invocation, resolve
from support.batch_server import BatchServer
from support.runs import groups_of, read
from support.scripted_server import error
from support.tiny_models import TEMPLATE, load_plain, make_tokenizer

CHOOSING = ("--set", "judge.verdict=probabilities")


def leans_to_depth(prompt, rng):
    """It always prefers A, and less so where B is deeper."""
    first, second = map(int, re.findall(r"depth (\d+)", prompt))
    return {"A": 0.98, "B": 0.01} if first > second else {"A": 0.89, "B": 0.1}


LEAD = math.tanh((math.log(98) - math.log(8.9)) / 4)


@pytest.fixture
def judge(new_server):
    server = new_server("the-judge")
    server.top_tokens = leans_to_depth
    server.reply = lambda prompt, rng: r"\boxed{A}"
    return server


@pytest.fixture
def policy(server):
    server.reply = lambda prompt, rng: f"depth {rng.randrange(10**6)}"
    return ["--engine", "openai", "--model", "scripted", "--base-url", server.url, "--out", "run"]


def by(judge):
    return ["--judge-url", judge.url, "--judge-model", judge.model]


def require_deeper_wins():
    for group in groups_of(read("run")):
        ranked = sorted(group, key=lambda row: int(row["completion"].split()[1]))
        assert [ranked[0]["score"], ranked[-1]["score"]] == pytest.approx([-LEAD, LEAD], abs=1e-4)
        assert all(row["kept"] and row["correct"] is None for row in group)


def test_a_judge_that_always_prefers_a_ranks_a_group_and_is_asked_once(cli, policy, judge):
    for size in (2, 3):
        command = ["generate", "philosophy", *policy, *by(judge), *CHOOSING]
        cli(*command, "--groups=2", "--group-size", size)
    require_deeper_wins()
    judgements = read("run", "judgements")
    assert len(judge.bodies) == len(judgements) == 2 * 3 * 2
    sent = {(b["max_tokens"], b["temperature"], len(b["messages"])) for b in judge.bodies}
    assert sent == {(1, 1, 1)}
    assert {json.loads(own["reply"])["A"] for own in judgements} == {0.98, 0.89}
    cli("rescore", "run", "--out", "again")
    assert len(judge.bodies) == 12


def test_a_win_counts_whole_however_narrow(cli, policy, judge):
    Path("pairs.jsonl").write_text(
        "".join(
            json.dumps({"prompt": "Why?", "chosen": f"depth {n + 1}", "rejected": f"depth {n}"})
            + "\n"
            for n in range(4)
        )
    )
    command = ["calibrate", "philosophy", "--labels=pairs.jsonl", "--out=calibrated", "--json"]
    figures = cli(*command, *by(judge), *CHOOSING).json()
    names = ("agreement", "agreement_of_votes", "first_position_share", "tie_share")
    assert [figures[name] for name in names] == [1, 0.5, 1, 0]
    assert not any("will tie" in warning for warning in figures["warnings"])


def test_through_the_batch_api(cli, policy, monkeypatch):
    monkeypatch.setattr(waves, "TICK_S", 0.005)
    monkeypatch.setattr(submissions, "FIRST_POLL_S", 0.001)
    judge = BatchServer()
    judge.top_tokens = leans_to_depth
    try:
        batched = ["--set", "judge.batch=true", "--groups=2"]
        cli("generate", "philosophy", *policy, *by(judge), *CHOOSING, *batched)
    finally:
        judge.stop()
    assert judge.batches
    require_deeper_wins()


def test_an_endpoint_that_lists_few_tokens_is_asked_for_few(cli, policy, judge):
    async def refuse(request, body):
        return error(400, "top_logprobs must be at most 5") if body["top_logprobs"] > 5 else None

    judge.intercept = refuse
    cli("generate", "philosophy", *policy, *by(judge), *CHOOSING, "--groups=1")
    require_deeper_wins()


@pytest.mark.parametrize("refuses", [True, False])
def test_an_endpoint_without_probabilities_stops_the_run(cli, policy, judge, refuses):
    async def refuse(request, body):
        return error(400, "logprobs are not supported with this model") if refuses else None

    judge.intercept, judge.top_tokens = refuse, None
    result = cli("generate", "philosophy", *policy, *by(judge), *CHOOSING, "--groups=1", code=2)
    assert "judge.verdict=text" in result.err and not read("run")


def test_vllm_gives_them_by_default_and_a_thinking_judge_answers_at_once(
    cli, policy, new_server, tiny_model
):
    judge = new_server(tiny_model(), make_tokenizer())
    judge.top_tokens = leans_to_depth
    settings = {"engine": "vllm", "model": judge.model, "base_url": judge.url}
    settings["chat_template"] = TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
    Path("own.yaml").write_text(json.dumps({"env": {"name": "philosophy"}, "judge": settings}))
    cli("generate", "own.yaml", *policy, "--groups=1", "--group-size=2")
    require_deeper_wins()
    prompt = judge.tokenizer.decode(judge.bodies[-1]["prompt"])
    assert prompt.endswith("assistant\n<think>\n\n</think>\n\nThe better one is Answer")


def test_the_embedded_engine_gives_the_models_own_without_decoding(
    cli, policy, tiny_model, monkeypatch
):
    monkeypatch.delattr(SlotCache, "advance")
    judge = {"model": str(tiny_model()), "device": "cpu"}
    env = {"name": "philosophy", "preference": "Deep."}
    Path("own.yaml").write_text(json.dumps({"env": env, "judge": judge}))
    cli("generate", "own.yaml", *policy, "--groups=1", "--group-size=2", code=1)
    assert {(row["status"], row["score"]) for row in read("run")} == {("judge_unreadable", None)}
    tokenizer, network = make_tokenizer(), load_plain(tiny_model())
    judgements = read("run", "judgements")
    assert len(judgements) == 2
    for own in judgements:
        text = tokenizer.apply_chat_template(
            own["prompt"], tokenize=False, add_generation_prompt=True
        )
        prompt = torch.tensor([tokenizer.encode(text + "The better one is Answer")])
        top = network(prompt).logits[0, -1].softmax(-1).topk(20).values
        assert sum(json.loads(own["reply"]).values()) == pytest.approx(top.sum().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("term", "top_tokens", "expected"),
    [
        ({"rubric": "Deep?"}, {"Yes": 0.6, "No": 0.4}, (1, True, 0.6)),
        ({"rubric": "Deep?"}, {"No": 0.6, "Yes": 0.4}, (0, False, 0.4)),
        ({"rubric": "Deep?", "top": 5}, {"4": 0.9, "3": 0.1}, (0.78, True, 0.78)),
        ({"rubric": "Deep?", "top": 5}, {"3": 0.6, "4": 0.4}, (0.68, False, 0.68)),
        ({"function": "exact_match", "fallback": "Same?"}, {"Yes": 0.7, "No": 0.3}, (1, True, 1)),
        ({"function": "exact_match", "fallback": "Same?"}, {"No": 0.7, "Yes": 0.3}, (0, False, 0)),
    ],
)
def test_a_rubric_keeps_the_meaning_of_correct(cli, policy, judge, term, top_tokens, expected):
    judge.top_tokens = lambda prompt, rng: top_tokens
    Path("tasks.jsonl").write_text('{"prompt": "Why?", "answer": "So."}')
    env = {"name": "rewards", "tasks": "tasks.jsonl", "rewards": [term]}
    Path("own.yaml").write_text(json.dumps({"env": env}))
    cli("generate", "own.yaml", *policy, *by(judge), *CHOOSING, "--group-size=1")
    [row] = read("run")
    assert (row["score"], row["correct"], row["reward"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({}, "probabilities"),
        ({"judge.base_url": ["http://127.0.0.1:1"]}, "text"),
        ({"judge.temperature": 0.7}, "text"),
        ({"judge.prefill": "Let me see"}, "text"),
        ({"judge.chat_template_kwargs": {"enable_thinking": True}}, "text"),
    ],
)
def test_the_default_leaves_a_judge_what_its_settings_ask_for(fields, verdict):
    _, recipe = resolve(Invocation("generate", "philosophy", fields=fields), None)
    assert recipe.judge.verdict == verdict


def test_rescoring_by_another_judge_does_not_inherit_probabilities(cli, policy, judge, new_server):
    cli("generate", "philosophy", *policy, *by(judge), *CHOOSING, "--groups=1", "--group-size=2")
    other = new_server("another-judge")
    other.reply = judge.reply
    cli("rescore", "run", "--out", "again", *by(other))
    assert {own["reply"] for own in read("again", "judgements")} == {r"\boxed{A}"}


def test_a_run_keeps_the_way_of_judging_that_it_began_with(cli, policy, judge):
    Path("own.yaml").write_text("extends: philosophy")
    command = ["generate", "own.yaml", *policy, *by(judge), "--groups=1"]
    cli(*command)
    assert "judge.verdict" in cli(*command, *CHOOSING, code=2).err

    stored = json.loads(Path("run/run.json").read_text())
    del stored["recipe"]["judge"]["verdict"]  # as before there was a choice
    Path("run/run.json").write_text(json.dumps(stored))
    on_vllm = Invocation("generate", "own.yaml", fields={"judge.engine": "vllm"})
    assert resolve(on_vllm, stored)[1].judge.verdict == "text"
    cli("rescore", "run", "--out", "again", "--set", "judge.engine=openai")
    assert len(judge.bodies) == 2
