"""Users' scoring code as people write it, and when it hangs or exits."""

import json
import re
import threading
from pathlib import Path

import pytest

from support.paths import ROOT
from support.runs import groups_of, read, wait_until

QUICK = ("--set", "env.score_timeout_s=1")
LONG = "x" * 600


@pytest.fixture
def generate(cli, server):
    def run(code, *flags, rows=1, says=("paris", "rome"), exits=0, **env):
        Path("mine.py").write_text(f"import asyncio, sys, time\nimport rollmill\n{code}")
        lines = "".join(f"Capital {n}?,paris,{n},{LONG}\n" for n in range(rows))
        Path("tasks.csv").write_text(f"question,solution,Max Words,notes\n{lines}")
        env = env or {"rewards": ["mine.py:f"]}
        if "name" not in env:
            env |= {"name": "rewards", "tasks": "tasks.csv"}
        policy = {"engine": "openai", "model": "scripted", "base_url": server.url, "concurrency": 2}
        tree = {"env": env, "policy": policy, "sampling": {"group_size": len(says)}}
        Path("recipe.yaml").write_text(json.dumps(tree))
        replies = iter(says * 1000)
        server.reply = lambda *_: next(replies)
        return cli("generate", "recipe.yaml", "--out", "run", *flags, code=exits)

    return run


def verdicts(run="run"):
    return [(row["score"], row["correct"], row["reward"]) for row in read(run)]


@pytest.mark.parametrize(
    "code",
    [
        "def f(completion, **kwargs):\n"
        " assert kwargs['question'] == 'Capital 0?' and len(kwargs['notes']) == 600\n"
        " return completion == kwargs['solution']",
        "def f(completion, solution, max_words, notes, absent=3):\n"
        " return (completion, int(max_words), len(notes), absent) == (solution, 0, 600, 3)",
        "lock = asyncio.Lock()\n"
        "async def f(completion, answer):\n"
        " async with lock: await asyncio.sleep(0.01)\n"
        " return completion == answer",
    ],
)
def test_a_function_gets_whole_columns_and_may_be_async(cli, generate, code):
    generate(code)
    Path("tasks.csv").unlink()
    cli("rescore", "run", "--out", "again")
    assert verdicts() == verdicts("again") == [(1, True, 1), (0, False, 0)]


def test_the_manuals_example_reads_a_reply_that_thinks_first(generate):
    manual = (ROOT / "docs/rewards.md").read_text()
    code = re.search(r"# rewards\.py\n(.*?)```", manual, re.S)[1]
    says = ("<think>rome?</think>\n\nparis\n", "paris", "<think>paris</think>rome", "<think>paris")
    generate(code, says=says, rewards=["mine.py:exact"])
    assert [row["correct"] for row in read("run")] == [True, True, False, False]


@pytest.mark.parametrize(("right", "wrong"), [(2.0, 0), (1, -1), (10, -0.5)])
def test_a_function_may_have_a_full_mark_of_its_own(generate, right, wrong):
    generate(f"def f(completion, answer): return {right} if completion == answer else {wrong}")
    assert verdicts() == [(1, True, right), (0, False, wrong)]


@pytest.mark.parametrize("rows", [1, 200])
def test_a_scale_without_a_known_top_stops_the_run_and_loses_nothing(cli, generate, server, rows):
    result = generate("def f(completion): return len(completion)", rows=rows, exits=2)
    assert "full_mark" in result.message
    assert len(read("run")) == server.answered < 40
    cli("rescore", "run", code=2)
    cli(
        "rescore", "run", "--out", "b", "--set", "env.rewards=[{function: mine.py:f, full_mark: 5}]"
    )
    assert set(verdicts("b")) == {(1, True, 5), (0.8, False, 4)}


FAULTS = {
    "time.sleep(600)": "timed out after 1 s",
    "[0 for _ in iter(int, 1) if 0]": "timed out after 1 s",
    "sys.exit(3)": "SystemExit: 3 (mine.py, line",
}
ENVIRONMENT = """
class Mine(rollmill.Environment):
    def task(self, key): return rollmill.Task(f"Capital {{key.index}}?", "paris")
    {0}def {1}:
        if {2} == "oslo": {3}
        return {4}
"""
VERDICT = "rollmill.Verdict(1.0, True)"


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        *(("rewards", fault) for fault in FAULTS),
        ("shaping", "time.sleep(600)"),
        ("async", "await asyncio.sleep(600)"),
        ("async", "sys.exit(3)"),
        ("score", "sys.exit(3)"),
        ("score", "time.sleep(600)"),
    ],
)
def test_code_that_hangs_or_exits_costs_one_verdict_and_rescoring_gives_it(
    cli, generate, kind, fault
):
    body = f"(completion):\n if completion == 'oslo': {fault}\n return 1\n"
    code, env = f"{'async ' * (kind == 'async')}def f{body}", {}
    if kind == "shaping":
        code, env = f"def g(): return 1\n{code}", {"rewards": ["mine.py:g"], kind: ["mine.py:f"]}
    elif kind == "score":
        code = ENVIRONMENT.format("", "score(self, task, reply)", "reply.text", fault, VERDICT)
        env = {"name": "mine.py"}
    generate(code, *QUICK, "--groups", 2, rows=2, says=("paris", "oslo"), **env)
    rows = read("run")
    assert [row["status"] for row in rows] == ["ok", "scorer_error"] * 2
    assert FAULTS.get(fault, "timed out") in rows[1]["error"] and rows[1]["reward"] is None

    Path("mine.py").write_text(Path("mine.py").read_text().replace(fault, "pass"))
    cli("rescore", "run", "--out", "mended")
    assert [(row["completion"], row["score"]) for row in read("mended")][:2] == [
        ("paris", 1),
        ("oslo", 1),
    ]


@pytest.mark.parametrize("fault", ["time.sleep(600)", "[0 for _ in iter(int, 1) if 0]"])
def test_a_coroutine_that_hangs_outside_an_await_costs_no_other_verdict(generate, fault):
    code = f"async def f(completion, max_words):\n if completion + max_words == 'oslo0': {fault}"
    generate(f"{code}\n return 1", *QUICK, rows=12, says=("oslo", "paris"))
    failed = [row["completion"] for row in read("run") if row["status"] != "ok"]
    assert failed == ["oslo"] and len(read("run")) == 24


def test_a_list_of_rewards_is_named_as_the_fault(generate):
    generate("def f(completion): return [1.0]", exits=1)
    assert "f returned [1.0], which is not a number" in read("run")[0]["error"]


def test_an_evaluation_says_what_to_set_when_every_reply_fails_the_format(cli, on_server, server):
    server.reply = lambda *_: "<answer>1</answer>"
    result = cli("evaluate", *on_server, "--set", "evaluation.tasks=70")
    assert result.err.count("set env.thinking=optional") == 1 and "0.0% on 70" in result.out


def test_a_run_in_which_most_tasks_get_no_verdict_falls_short(generate):
    result = generate("def f(max_words): return 1 / (int(max_words) == 0)", rows=3, exits=3)
    assert "2 tasks got no verdict" in result.message and "1 done, 2 failed" in result.out


def test_an_exit_is_traced_to_its_caller_where_a_library_wraps_it(generate, monkeypatch):
    def exit(code):
        raise SystemExit(code)

    monkeypatch.setattr("sys.exit", exit)
    generate("def f(completion): return completion == 'paris' or sys.exit(3)")
    assert read("run")[1]["error"] == "SystemExit: 3 (mine.py, line 3)"


def test_a_loop_without_end_is_ended(generate):
    generate(
        "import threading\ndef f(completion):\n"
        " threading.current_thread().name = 'spins' if completion == 'rome' else 'returns'\n"
        " while completion == 'rome': pass\n return 1",
        *QUICK,
    )
    assert wait_until(lambda: all(own.name != "spins" for own in threading.enumerate()), 20)


@pytest.mark.parametrize("fault", ["await asyncio.sleep(600)", "sys.exit()"])
def test_a_group_scorer_that_hangs_or_exits_gives_errors(generate, fault):
    signature = "score_group(self, task, replies, judge_client)"
    asked = "'oslo' * ('0' in task.prompt[0]['content'])"
    code = ENVIRONMENT.format("async ", signature, asked, fault, f"[{VERDICT}]")
    generate(code, *QUICK, "--groups", 2, says=("paris",), name="mine.py")
    assert sorted((r["task_index"], r["status"]) for r in read("run")) == [
        (0, "scorer_error"),
        (1, "ok"),
    ]


def test_code_that_always_hangs_stops_the_run_with_all_that_was_bought_stored(generate, server):
    limit = ("--set", "env.score_timeout_s=0.05")
    result = generate("def f(): time.sleep(600)", *limit, rows=300, exits=1)
    assert "env.score_timeout_s" in result.message
    assert len(read("run")) == server.answered and len(groups_of(read("run"))) < 60


def test_replies_that_all_fail_the_format_stop_the_run_early(cli, on_server, server):
    server.reply = lambda *_: "<answer>1</answer>"
    command = ["generate", *on_server, "--groups", 100, "--set", "policy.concurrency=4"]
    assert "set env.thinking=optional" in cli(*command, "--out", "run", code=2).message
    assert len(read("run")) == server.answered and len(server.bodies) < 30
    cli(*command, "--out", "run", "--set", "max_format_error_rate=1")
    assert len(groups_of(read("run"))) == 100
    assert "fail the format" not in cli(*command, "--set", "env.thinking=optional").err
    assert "set env.thinking=optional" in cli("generate", *on_server, "--groups", 16).err
