"""A user's file is covered once and whole, and the summary says what became of each row."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from rollmill.pipeline.envs.letter_counting import LetterCounting
from rollmill.pipeline.inputs.rows import BadRowError
from rollmill.pipeline.store import run_settings
from support.runs import read
from support.scripted_server import error

ROWS = 100


@pytest.fixture
def on_file(cli, on_server, server):
    rows = "".join(f"How many is {n}?,{n % 2}\n" for n in range(ROWS))
    Path("tasks.csv").write_text(f"prompt,answer\n{rows}")
    server.reply = lambda _, rng: f"<think>so</think><answer>{rng.randrange(2)}</answer>"
    return [*on_server, "--tasks", "tasks.csv", "--set", "sampling.group_size=4"]


def asked(server):
    prompts = (body["messages"][-1]["content"] for body in server.bodies)
    return Counter(int(re.search(r"is (\d+)\?", prompt)[1]) for prompt in prompts)


def counts(result):
    said = re.search(r"Tasks: (\d+) done, (\d+) failed, (\d+) repeated, (\d+) left", result.out)
    return list(map(int, said.groups()))


def own_recipe(text):
    Path("mine.yaml").write_text(f"extends: letter-counting\n{text}\n")
    return "mine.yaml"


@pytest.mark.parametrize("extended", [False, True])
def test_with_no_limit_every_row_is_sampled_once(cli, on_file, server, extended):
    flags = [own_recipe("rounds: 3") if extended else "letter-counting", *on_file[1:]]
    estimate = cli("estimate", *flags, "--sample", 8, "--out", "run", "--json").json()
    assert estimate["groups"]["likely"] == ROWS
    summary = cli("generate", *flags, "--out", "run").out
    assert "Tasks: 100 done, 0 failed, 0 repeated, 0 left, of 100." in summary
    assert asked(server) == dict.fromkeys(range(ROWS), 1)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ([], [90, 10, 0, 0]),
        (["--groups", ROWS], [90, 10, 0, 0]),
        (["--groups", 200], [90, 10, 90, 0]),
    ],
)
def test_no_task_is_paid_for_again_in_place_of_a_refused_one(cli, on_file, server, limit, expected):
    async def refuse_some(request, body):
        if "7?" in body["messages"][-1]["content"]:
            return error(400, "This model's maximum context length is 8 tokens.")
        return None

    server.intercept = refuse_some
    assert counts(cli("generate", *on_file, *limit)) == expected
    assert asked(server) == dict.fromkeys(range(ROWS), 1 + bool(expected[2]))


@pytest.mark.parametrize("limit", ["groups: 10", "keep: 10"])
def test_a_limit_of_the_users_own_holds_and_the_summary_says_how_to_go_on(
    cli, on_file, server, limit
):
    command = ["generate", own_recipe(limit), *on_file[1:], "--out", "run"]
    summary = cli(*command).out
    assert f"{ROWS - len(server.bodies)} left" in summary and len(server.bodies) < 30
    advice = re.search("with (.*) does the rest", summary)[1].split()
    assert counts(cli(*command, *advice)) == [ROWS, 0, 0, 0]
    assert asked(server) == dict.fromkeys(range(ROWS), 1)


def test_generated_tasks_are_counted_too(cli, on_server):
    assert counts(cli("generate", *on_server, "--groups", 5)) == [5, 0, 0, 0]


def test_evaluate_scores_the_given_file_and_of_a_recipes_own_what_training_holds_out(cli, on_file):
    recipe = own_recipe("env: {tasks: tasks.csv}\nevaluation: {tasks: 50}")

    def scored(*arguments):
        return cli("evaluate", *arguments, "--json").json()["tasks"]

    assert scored(*on_file) == scored(recipe, *on_file[1:], "--out", "twice") == ROWS
    assert scored(recipe, "--out", "twice") == len(read("twice", "evals")) == ROWS
    assert scored(*on_file, "--set", "evaluation.tasks=7") == 7
    held_out = scored(recipe, *on_file[1:7])
    assert 0 < held_out == scored(*on_file, "--set", "env.eval_share=0.05") < 15

    summary = cli("generate", *on_file, "--set", "env.eval_share=0.05").out
    assert f"0 left, of {ROWS - held_out}. {held_out} more are held out" in summary


def test_rows_that_a_policy_learnt_from_never_pass_for_held_out(cli, on_file, tiny_model):
    cli("generate", *on_file, "--out", "data")
    cli("train", "data", "--algo", "sft", "--model", tiny_model(), "--out", "trained")
    recipe = own_recipe("env: {tasks: tasks.csv}")
    command = ["evaluate", recipe, "--small", "--policy", "trained", "--set=env.thinking=required"]
    assert "in this policy's training data" in cli(*command, code=2).message
    summary = cli(*command, "--tasks", "tasks.csv", "--set", "evaluation.tasks=3").out
    assert "3 of the tasks are in this policy's training data" in summary
    assert "held-out" not in summary


@pytest.mark.parametrize("limit", [[], ["--groups", 70]])
def test_a_run_resumes_whole_after_a_release_has_begun_to_refuse_one_of_its_rows(
    cli, on_file, server, monkeypatch, limit
):
    command = ["generate", own_recipe("groups: 40"), *on_file[1:], "--out", "run"]
    cli(*command)
    refused, read_row = min(asked(server)), LetterCounting.task_from

    def stricter(env, row):
        if f"is {refused}?" in row.fields["prompt"]:
            raise BadRowError("it is no task")
        return read_row(env, row)

    monkeypatch.setattr(LetterCounting, "task_from", stricter)
    own_recipe("")
    assert "skip_bad_rows" in cli(*command, code=2).message
    result = cli(*command, "--set", "env.tasks.skip_bad_rows=true", *limit)
    assert "39 of its 99 tasks were sampled" in result.err
    if limit:
        assert counts(result) == [69, 0, 0, 30] and "--groups 100 does the rest" in result.out
        result = cli(*command, "--groups", 100)
    assert counts(result) == counts(cli(*command)) == [99, 0, 0, 0]
    assert asked(server) == dict.fromkeys(range(ROWS), 1)


def test_a_second_batch_is_no_copy_unless_a_seed_is_set(cli, on_server, server, monkeypatch):
    monkeypatch.setattr(run_settings, "draw_seed", iter(range(10, 99)).__next__)

    def seeds(out, *flags, groups=3):
        server.bodies.clear()
        cli("generate", *on_server, "--level", 1, "--groups", groups, "--out", out, *flags)
        return {body["seed"] for body in server.bodies}

    first = seeds("first")
    assert not first & seeds("second")
    assert seeds("a", "--seed", 0) == seeds("b", "--seed", 0)
    stored = json.loads(Path("first/run.json").read_text())["recipe"]["sampling"]["seed"]
    resumed = first | seeds("first", groups=5)
    assert resumed == seeds("again", "--set", f"sampling.seed={stored}", groups=5)
