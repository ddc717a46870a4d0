import json
import re
import shutil
from pathlib import Path

import pytest

from rollmill.pipeline.envs.row_environment import RowEnvironment
from rollmill.pipeline.recipe.files import built_in_recipes
from support.paths import ROOT
from support.runs import groups_of, read
from support.sandbox import needs_sandbox
from support.scripted_server import error

EXAMPLES = ROOT / "examples"
FUNCTIONS = """
def exact(completion, answer):
    return completion == answer

def lower_case(completion):
    return completion.islower()

def length(completion, **_):
    return len(completion)

def contains(completion, answer):
    return answer in completion

def fragile(completion):
    return {"paris": 1, "rome": float("nan")}[completion]

def misnamed(response):
    return 1
"""


@pytest.fixture
def api(server):
    return ["--engine", "openai", "--model", "scripted", "--base-url", server.url]


@pytest.fixture
def recipe(cli):
    Path("mine").mkdir()
    Path("mine/rewards.py").write_text(FUNCTIONS)
    Path("mine/tasks.csv").write_text("Question;Answer;Code\nCapital of France?;paris;007\n")

    def write(**env):
        env = {"name": "rewards", "tasks": "tasks.csv", "eval_share": 0, **env}
        tree = {"env": env, "policy": {"model": "none"}, "sampling": {"group_size": 3}}
        Path("mine/recipe.yaml").write_text(json.dumps(tree))
        return "mine/recipe.yaml"

    return write


def replies(server, *texts):
    cycle = iter(texts * 100)
    server.reply = lambda *_: next(cycle)


def outcomes(result):
    return [re.split(r"\s\s+", line)[1] for line in result.out.splitlines()[2:]]


def test_the_worked_example_is_short_valid_and_runs(cli, api, server):
    assert len((EXAMPLES / "reverse_digits.py").read_text().splitlines()) < 60
    assert outcomes(cli("validate", EXAMPLES / "reverse-digits.yaml")) == ["passed"] * 5

    def reply(prompt, rng):
        digits = re.search(r"\d+", prompt)[0]
        return f"<answer>{digits[::-1] if rng.random() < 0.5 else 0}</answer>"

    server.reply = reply
    cli("generate", EXAMPLES / "reverse-digits.yaml", *api, "--groups", 5, "--out", "run")
    rows = read("run")
    assert {row["env"] for row in rows} == {"reverse_digits"} and any(r["kept"] for r in rows)
    assert all(row["correct"] == (row["given_answer"] != "0") for row in rows)


def test_an_environment_is_found_through_an_entry_point(cli, tmp_path, monkeypatch):
    shutil.copy(EXAMPLES / "reverse_digits.py", "installed_digits.py")
    info = tmp_path / "digits-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: digits\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[rollmill.environments]\ndigits = installed_digits:ReverseDigits\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    Path("r.yaml").write_text("extends: quickstart\nenv: digits\n")
    assert outcomes(cli("validate", "r.yaml")) == ["passed"] * 5


@pytest.mark.parametrize(
    ("old", "new", "failed"),
    [
        ("key.rng()", "__import__('random')", "tasks are repeatable"),
        ("split_of(digits, eval_share=0.1) == key.split", "True", "are apart"),
        ("<answer>{task.answer}</answer>", "{task.answer}", "gold answers pass"),
        ("Verdict(0.0, correct=False,", "Verdict(1.0, correct=True,", "an empty reply fails"),
        ("found[0] == task.answer", "True", "no constant reply passes"),
    ],
)
def test_validate_finds_each_kind_of_fault(cli, old, new, failed):
    shutil.copy(EXAMPLES / "reverse-digits.yaml", ".")
    source = (EXAMPLES / "reverse_digits.py").read_text()
    assert old in source
    Path("reverse_digits.py").write_text(source.replace(old, new))
    assert failed in cli("validate", "reverse-digits.yaml", code=2).message


def test_validate_finds_a_scorer_that_a_list_of_all_answers_would_pass(cli, recipe):
    rows = "".join(f"What is word {n}?;w{n}x\n" for n in range(20))
    Path("mine/tasks.csv").write_text(f"question;answer\n{rows}")
    assert "failed" not in outcomes(cli("validate", recipe(rewards=["rewards.py:exact"])))
    result = cli("validate", recipe(rewards=["rewards.py:contains"]), code=2)
    assert "no constant reply" in result.message


def test_plain_functions_combine_by_weight_and_shaping_leaves_the_score(cli, api, server, recipe):
    replies(server, "paris", "rome", "Oslo")
    rewards = [{"function": "rewards.py:exact", "weight": 3}, "rewards.py:lower_case"]
    shaping = [{"function": "rewards.py:length", "weight": -0.25}]
    cli("generate", recipe(rewards=rewards, shaping=shaping), *api, "--out", "run")
    rows = read("run")
    assert [(r["score"], r["correct"], r["reward"]) for r in rows] == [
        (1, True, 2.75),
        (0.25, False, 0),
        (0, False, -1),
    ]
    assert json.loads(rows[1]["reward_parts"]) == {"exact": 0, "lower_case": 1, "length": -1}
    assert json.loads(rows[0]["metadata"]) == {"Code": "007"}


def test_a_function_that_fails_gives_an_error_and_can_be_mended_by_rescoring(
    cli, api, server, recipe
):
    replies(server, "paris", "rome", "oslo")
    cli("generate", recipe(rewards=["rewards.py:fragile"]), *api, "--out", "run")
    rows = read("run")
    assert [(r["status"], r["reward"]) for r in rows] == [("ok", 1), *[("scorer_error", None)] * 2]
    assert "KeyError: 'oslo' (rewards.py, line" in rows[2]["error"]

    Path("mine/rewards.py").write_text("def fragile(completion): return completion == 'paris'")
    again = cli("generate", "mine/recipe.yaml", "--out", "run", code=2)
    assert "another environment, reward function or tool" in again.message
    Path("mine/tasks.csv").unlink()
    cli("rescore", "run", "--out", "mended")
    assert [(r["reward"], r["kept"]) for r in read("mended")] == [(1, True), (0, True), (0, True)]


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"rewards": ["rewards.py:misnamed"]}, "takes 'response'"),
        ({"rewards": ["rewards.py:absent"]}, "nothing named absent"),
        ({"rewards": ["nowhere.py:exact"]}, "no file nowhere.py"),
        ({"name": "rewards.py"}, "defines 0 subclasses"),
    ],
)
def test_faults_in_naming_code(cli, recipe, env, said):
    assert said in cli("validate", recipe(**env), code=2).message


def test_a_file_is_passed_once_unless_more_is_asked_and_solved_tasks_can_retire(
    cli, api, server, recipe
):
    rows = "".join(f"Question {n};{'a' if n < 6 else 'b'}\n" for n in range(10))
    Path("mine/tasks.csv").write_text(f"question;answer\n{rows}")
    replies(server, "a")
    command = ["generate", recipe(rewards=["rewards.py:exact"]), *api]
    cli(*command, "--out", "once")
    assert len({row["task_id"] for row in read("once")}) == len(groups_of(read("once"))) == 10

    cli(*command, "--out", "once", "--groups", 22, "--set", "curriculum.retire_solved=true")
    assert [group[0]["answer"] for group in groups_of(read("once"))[10:]] == ["b"] * 12
    assert len(read("once", "tasks")) == 10

    Path("mine/tasks.csv").write_text(f"question;answer\n{rows.replace('Question', 'Other')}")
    assert "another task file" in cli(*command, "--out", "once", code=2).message


def test_retiring_makes_each_task_a_few_times_a_pass(cli, api, server, recipe, monkeypatch):
    size = 200
    rows = "".join(f"Question {n};{'a' if n else 'b'}\n" for n in range(size))
    Path("mine/tasks.csv").write_text(f"question;answer\n{rows}")
    server.reply = lambda *_: "a"
    command = ["generate", recipe(rewards=["rewards.py:exact"]), *api, "--out", "run"]
    cli(*command)

    made, task = [], RowEnvironment.task
    monkeypatch.setattr(RowEnvironment, "task", lambda *given: made.append(1) or task(*given))
    cli(*command, "--groups", size + 3, "--set", "curriculum.retire_solved=true")
    assert [group[0]["answer"] for group in groups_of(read("run"))[size:]] == ["b"] * 3
    assert 3 * size < len(made) < 10 * size


def test_odd_numbers_of_an_environment_stop_nothing(cli, api, server):
    replies(server, "a")
    Path("odd.py").write_text(
        "import rollmill\n"
        "class Odd(rollmill.Environment):\n"
        "    def task(self, key): return rollmill.Task(f'Say {key.index}', level=float('nan'))\n"
        "    def score(self, task, reply): return rollmill.Verdict(1.0)\n"
        "    def statistics(self, groups): return {'huge': 2**60 + 1}\n"
    )
    Path("odd.yaml").write_text("env: {name: odd.py}\npolicy: {model: none}\n")
    cli("generate", "odd.yaml", *api, "--groups", 2, "--group-size", 2, "--out", "run")
    assert [row["level"] for row in read("run")] == [None] * 4
    assert [row["value"] for row in read("run", "metrics") if row["name"] == "huge"] == [2.0**60]


def test_a_bad_row_is_named_before_any_sampling_and_skipping_is_counted(cli, api, server, recipe):
    Path("mine/tasks.csv").write_text("question,answer\nFirst,a\n,b\nThird,c\n")
    replies(server, "a")
    command = ["generate", recipe(rewards=["rewards.py:exact"]), *api, "--out", "run"]
    assert "tasks.csv, line 3" in cli(*command, code=2).message
    assert not server.bodies and not Path("run").exists()
    assert "Skipped 1 bad rows" in cli(*command, "--set", "env.tasks.skip_bad_rows=true").err
    assert len(groups_of(read("run"))) == 2


@pytest.mark.parametrize("task", ["leg_counting", "chain_sum"])
def test_a_reasoning_gym_task_is_an_environment(cli, task):
    pytest.importorskip("reasoning_gym", reason="the gym extra is not installed")
    Path("gym.yaml").write_text(
        f"env: {{name: reasoning-gym, task: {task}}}\npolicy: {{model: none}}\n"
    )
    assert outcomes(cli("validate", "gym.yaml")) == ["passed"] * 5
    assert "refused env.task" in cli("validate", "gym.yaml", "--set", "env.task=no", code=2).message


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[needs_sandbox] * ("code" in name)) for name in built_in_recipes()],
)
def test_every_built_in_recipe_is_valid(cli, name):
    Path("own.jsonl").write_text('{"prompt": "Why?"}')
    tasks = ["--tasks", "own.jsonl"] * (name == "prompts")  # it has none of its own
    turns = ["--set", "env.max_turns=2"] * (name == "code-repair")  # each starts sandboxes
    assert "passed" in outcomes(cli("validate", name, *tasks, *turns))


def test_what_other_code_prints_stays_out_of_the_json(cli, api, server, recipe):
    replies(server, "paris", "rome")
    Path("mine/tasks.csv").write_text("prompt\nName a capital.\nName a city.\nName a place.\n")
    Path("mine/rewards.py").write_text(
        "def f(completion):\n    print('scoring')\n    return completion == 'paris'"
    )
    result = cli("estimate", recipe(rewards=["rewards.py:f"]), *api, "--out", "run", "--json")
    assert isinstance(result.json(), dict) and "scoring" in result.err


def test_a_weight_is_frozen(cli, api, server, recipe):
    replies(server, "paris")
    cli("generate", recipe(rewards=["rewards.py:exact"]), *api, "--out", "run")
    heavier = recipe(rewards=[{"function": "rewards.py:exact", "weight": 9}])
    assert (
        "environment, reward function" in cli("generate", heavier, "--out", "run", code=2).message
    )


def test_each_supplied_row_is_scored_with_its_own_fields(cli, recipe):
    Path("mine/rewards.py").write_text(
        "def f(completion, metadata): return completion == metadata['want']"
    )
    Path("mine/tasks.csv").write_text("prompt,want,completion\nPick,a,a\nPick,b,b\nPick,c,a\n")
    cli("score", recipe(rewards=["rewards.py:f"]), "--out", "run")
    cli("rescore", "run", "--out", "again")
    for run in ("run", "again"):
        assert [row["correct"] for row in read(run)] == [True, True, False]


def test_a_pass_with_failed_requests_is_short_until_they_are_made_up(cli, api, server, recipe):
    async def down(request, body):
        return error(500, "down")

    replies(server, "paris")
    server.intercept = down
    command = ["generate", recipe(rewards=["rewards.py:exact"]), *api, "--out", "run"]
    assert "tries them again" in cli(*command, code=3).message
    server.intercept = None
    assert "Sampled 1 groups" in cli(*command).out
