"""Judges and rewriters through the commands: what is stored, and what is paid for."""

import asyncio
import json
import re
import time
from pathlib import Path

import pytest

from rollmill.pipeline.envs.infinite_math.environment import InfiniteMath
from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect
from support.runs import groups_of, read, start, wait_until
from support.scripted_server import error


def depth(text):
    return int(re.search(r"depth (\d+)", text)[1])


def prefers_depth(prompt, rng):
    first, second = map(int, re.findall(r"depth (\d+)", prompt))
    return rf"\boxed{{{'A' if first > second else 'B'}}}"


@pytest.fixture
def judge(new_server):
    server = new_server("the-judge")
    server.reply = prefers_depth
    return server


@pytest.fixture
def judged_by(judge):
    return ["--judge-url", judge.url, "--judge-model", "the-judge"]


@pytest.fixture
def philosophy(server, judged_by):
    server.reply = lambda prompt, rng: f"depth {rng.randrange(10**6)}"
    policy = ["--engine", "openai", "--model", "scripted", "--base-url", server.url]
    return ["philosophy", *policy, *judged_by, "--out", "run"]


def test_the_better_answer_wins_and_every_judgement_is_stored(cli, philosophy, judge):
    cli("generate", *philosophy, "--groups", 5, "--group-size", 3)
    rows = {row["rollout_id"]: row for row in read("run")}
    for group in groups_of(rows.values()):
        ranked = sorted(group, key=lambda row: depth(row["completion"]))
        assert [(r["score"], r["correct"], r["kept"]) for r in ranked] == [
            (score, None, True) for score in (-1, 0, 1)
        ]
    judgements = read("run", "judgements")
    assert len(judgements) == len(judge.bodies) == 5 * 3 * 2
    for judgement in judgements:
        shown = [depth(rows[name]["completion"]) for name in judgement["rollout_ids"]]
        assert json.loads(judgement["verdict"]) == ("A" if shown[0] > shown[1] else "B")
        assert (judgement["model"], judgement["temperature"]) == ("the-judge", 0)


def test_a_grown_group_is_ranked_as_a_whole_and_no_pair_is_judged_twice(
    cli, philosophy, server, judge
):
    for size in (2, 3):
        cli("generate", *philosophy, "--groups", 2, "--group-size", size)
    for group in groups_of(read("run")):
        ranked = sorted(group, key=lambda row: depth(row["completion"]))
        assert [row["score"] for row in ranked] == [-1, 0, 1]
    assert (server.answered, len(judge.bodies)) == (2 * 3, 2 * 3 * 2)


def test_a_primed_answer_is_stored_as_such_and_judged_under_the_plain_prompt(
    cli, philosophy, server, judge
):
    cli("generate", *philosophy, "--groups", 2, "--set", "env.primed_share=1")
    for plain, primed in groups_of(read("run")):
        assert (plain["variant"], primed["variant"]) == ("plain", "primed")
        assert plain["prompt"] == plain["task_prompt"] == primed["task_prompt"]
        assert primed["prompt"][0]["role"] == "system"
    assert sorted(body["messages"][0]["role"] for body in server.bodies) == [
        *["system"] * 2,
        *["user"] * 2,
    ]
    assert not any("System:" in body["messages"][0]["content"] for body in judge.bodies)


def test_an_unreadable_verdict_is_asked_for_again(cli, philosophy, judge):
    judge.reply = lambda p, rng: prefers_depth(p, rng) if "could not be read" in p else "Hm."
    cli("generate", *philosophy, "--groups", 1)
    assert sorted(row["score"] for row in read("run")) == [-1, 1]
    stored = sorted((j["attempt"], j["status"]) for j in read("run", "judgements"))
    assert stored == [(0, "unreadable")] * 2 + [(1, "ok")] * 2


@pytest.mark.parametrize("status", ["judge_unreadable", "judge_error"])
def test_a_failed_judge_is_no_tie_and_only_its_groups_are_judged_again(
    cli, philosophy, judge, status
):
    async def down(request, body):
        return error(500, "down")

    cli("generate", *philosophy, "--groups", 3)
    judge.reply, judge.intercept = (lambda *_: "Hm."), down if status == "judge_error" else None
    cli("generate", *philosophy, "--groups", 4)
    assert [(r["status"], r["reward"], r["drop_reason"]) for r in groups_of(read("run"))[-1]] == [
        (status, None, "error")
    ] * 2

    judge.reply, judge.intercept, judge.bodies = prefers_depth, None, []
    cli("rescore", "run", "--out", "mended")
    assert len(judge.bodies) == 2 and [row["kept"] for row in read("mended")] == [True] * 8
    cli("rescore", "mended", "--set", "judge.revision=newer")
    assert len(judge.bodies) == 2 + 8


def test_no_answer_or_judgement_is_paid_for_twice_after_a_kill(cli, philosophy, server, judge):
    async def hang(request, body):
        if len(judge.bodies) > 17:
            await asyncio.sleep(200)

    def stored_judgements():
        return (
            connect(RunFolder(Path("run"))).sql("SELECT count(*) FROM judgements").fetchall()[0][0]
        )

    judge.intercept = hang
    command = ["generate", *philosophy, "--groups", 6, "--group-size", 3]
    process = start(*command)
    wait_until(lambda: len(judge.bodies) == 36 and stored_judgements() == 17)
    time.sleep(2)  # a group that ends at once leaves no note to wait for
    process.kill()
    process.communicate()
    judge.intercept = None
    cli(*command)
    assert (server.answered, judge.answered, len(read("run", "judgements"))) == (18, 36, 36)
    assert [row["status"] for row in read("run")] == ["ok"] * 18


def test_a_wrong_judge_stops_the_run_and_the_answers_wait(cli, philosophy, server, judge):
    async def refuse(request, body):
        return error(401, "no")

    judge.intercept = refuse
    command = ["generate", *philosophy, "--groups", 1, "--set", "env.primed_share=0"]
    assert "wants a key" in cli(*command, code=2).message
    judge.intercept = None
    cli(*command)
    assert len(read("run")) == server.answered == 2


def test_a_prompt_that_is_too_long_is_recorded_as_skipped(cli, philosophy, server):
    Path("prompts.txt").write_text(f"Why?\n{'Why? ' * 5000}\nHow?\n")
    cli("generate", *philosophy, "--tasks", "prompts.txt", "--set", "env.eval_share=0")
    statuses = sorted(group[0]["status"] for group in groups_of(read("run")))
    assert statuses == ["ok", "ok", "prompt_too_long"] and server.answered == 4


def test_the_win_rate_is_against_the_opponents_answers_to_held_out_prompts(cli, philosophy):
    figures = cli("evaluate", *philosophy, "--against", "base", "--json").json()
    rows = read("run", "evals")
    ours, theirs = (
        {
            r["task_hash"]: depth(r["completion"])
            for r in rows
            if bool(r["opponent_policy_id"]) is side
        }
        for side in (True, False)
    )
    wins = sum(ours[task] > theirs[task] for task in ours)
    assert 0 < wins < len(ours) and figures["accuracy"] is None
    assert (figures["wins"], figures["win_rate"]) == (wins, wins / len(ours))
    assert figures["win_rate_interval"][0] < figures["win_rate"] < figures["win_rate_interval"][1]
    assert cli("query", "run", "win_rate", "--format", "json").json()[0]["wins"] == wins
    cli("generate", *philosophy, "--out", "training")
    assert not ours.keys() & {row["task_hash"] for row in read("training")}


def test_a_policy_is_compared_with_another_on_verified_tasks(cli, counter):
    short = ["letter-counting", "--small", "--level", 1, "--model", counter]
    cli("generate", *short, "--groups", 8, "--out", "data")
    cli("train", "data", "--out", "trained")
    arguments = ["--against", "trained", "--set", "evaluation.tasks=40", "--json", "--out", "run"]
    figures = cli("evaluate", *short, *arguments).json()
    by_policy = {}
    for row in read("run", "evals"):
        by_policy.setdefault(row["policy_id"], []).append(row["score"])
    ours = sum(by_policy.pop(figures["policy_id"]))
    [theirs] = map(sum, by_policy.values())
    assert figures["wins"] - figures["losses"] == ours - theirs
    assert figures["wins"] + figures["ties"] + figures["losses"] == 40


def test_calibrate_tells_a_good_judge_from_one_that_always_says_a(cli, judge, judged_by):
    rows = [{"prompt": f"Q{n}", "chosen": "depth 2", "rejected": "depth 1"} for n in range(60)]
    Path("labels.json").write_text(json.dumps(rows))
    command = ["calibrate", "philosophy", "--labels", "labels.json", *judged_by]
    good = cli(*command, "--json", "--out", "good").json()
    assert (good["agreement"], good["order_consistency"], good["warnings"]) == (1, 1, [])
    assert cli(*command, "--json", "--out", "good").json() == good and len(judge.bodies) == 120
    judge.reply = lambda *_: r"\boxed{A}"
    assert "no better than chance" in cli(*command).out


def test_a_held_out_problem_is_rewritten_once_and_both_texts_are_stored(cli, server, new_server):
    env = InfiniteMath(InfiniteMath.Settings(name="infinite-math"))
    tasks = [env.task(TaskKey(0, "eval", index, 1)) for index in range(6)]

    def retell_or_solve(prompt, rng):
        task = next(task for task in tasks if task.metadata["problem"] in prompt)
        solving = "On a quay" in prompt
        return rf"\boxed{{{task.answer}}}" if solving else f"On a quay: {task.metadata['problem']}"

    rewriter = new_server()
    rewriter.reply, server.reply = retell_or_solve, lambda *_: r"\boxed{0}"
    own = {"engine": "openai", "model": "scripted", "base_url": rewriter.url}
    cli(
        *("evaluate", "infinite-math", "--engine", "openai", "--model", "scripted"),
        *("--base-url", server.url, "--level", 1, "--against", "base", "--out", "run"),
        *("--set", "env.rewrite=true", "--set", f"rewriter={json.dumps(own)}"),
        *("--set", "evaluation.tasks=6"),
    )
    stories = [task for task in read("run", "tasks") if task["original_prompt"]]
    assert stories and len(read("run", "tasks")) == 6 and len(server.bodies) == 12
    assert all("On a quay" in task["task_prompt"][0]["content"] for task in stories)
    assert all(task["original_prompt"] in [plain.prompt for plain in tasks] for task in stories)
    assert len({json.dumps(body) for body in rewriter.bodies}) == len(rewriter.bodies)
