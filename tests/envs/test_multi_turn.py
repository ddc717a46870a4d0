"""math-tools, code-repair and reasoning-gym's attempts, through the commands."""

import json
from pathlib import Path

import pytest

from rollmill.pipeline.envs.code_repair import CodeRepair, CodeRepairSettings
from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.sandbox.launcher import SandboxError
from rollmill.pipeline.scoring.code import verifier
from rollmill.pipeline.scoring.verdict import Reply
from support.runs import read
from support.sandbox import needs_sandbox
from support.scripted_server import call, turns

DOUBLE = {
    "prompt": "Write `double(n)`.",
    "input_output": {"fn_name": "double", "inputs": ["2", "3", "7171"], "outputs": [4, 6, 14342]},
    "solution": "def double(n):\n    return 2 * n",
}


def write(*rows):
    Path("tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["--tasks", "tasks.jsonl"]


def program(body):
    return f"```python\ndef double(n):\n    {body}\n```"


def said_to_model(row):
    return [turn["content"] for turn in row["messages"][1:] if turn["role"] != "assistant"]


@pytest.fixture
def play(cli, server):
    def play(recipe, reply, *flags, code=0):
        server.reply = reply
        policy = ["--engine", "openai", "--model", "scripted", "--base-url", server.url]
        amounts = ["--groups", 1, "--group-size", 1]
        cli("generate", recipe, *policy, *amounts, *flags, "--out", "run", code=code)
        [row] = read("run")
        return row

    return play


@needs_sandbox
def test_math_is_worked_out_with_python(cli, play):
    tasks = write({"problem": "What is 123 times 457?", "answer": 56211, "program": "print(1)"})

    def reply(prompt, rng):
        return rf"\boxed{{{prompt.last}}}" if prompt.turn else call("python", code="print(123*457)")

    row = play("math-tools", reply, *tasks)
    assert (row["correct"], row["turns"], row["tool_call_count"]) == (True, 2, 1)
    assert "print(1)" not in json.dumps(row["messages"])


def test_the_programs_of_the_built_in_math_tasks_print_their_answers(capsys):
    for line in (Path(__file__).parents[2] / "data/math_tools.jsonl").read_text().splitlines():
        exec((row := json.loads(line))["program"], {})
        assert capsys.readouterr().out.strip() == row["answer"]


@needs_sandbox
def test_a_program_is_repaired_after_its_failing_test(play, server):
    replies = turns("Hm.", program("return m"), program("return 2 * n"))
    row = play("code-repair", replies, *write(DOUBLE))
    assert (row["correct"], row["turns"], row["stop_reason"]) == (True, 3, "done")
    no_program, failed = said_to_model(row)
    assert "no program" in no_program
    assert "name 'm' is not defined" in failed and "[2]\nExpected result: 4" in failed


@needs_sandbox
def test_a_hidden_test_decides_and_is_never_shown(play, server):
    replies = turns(program("raise ValueError(n)"), program("assert n < 3, n; return 4"))
    row = play("code-repair", replies, *write(DOUBLE))
    assert (row["correct"], row["turns"], row["stop_reason"]) == (False, 2, "done")
    assert row["given_answer"].startswith("test 2")
    assert not any(secret in json.dumps(server.bodies) for secret in ("[3]", "7171", "14342"))


@pytest.fixture
def repair(cli):
    def make(row):
        write(row)
        source = Source(path="tasks.jsonl")
        env = CodeRepair(CodeRepairSettings(name="code-repair", tasks=source, eval_share=0))
        return env.episode(env.task(TaskKey(0, "train", 0)))

    return make


@needs_sandbox
@pytest.mark.parametrize(
    ("tests", "shown"),
    [
        (
            {"test_list": ["assert double(2) == 4", "assert double(7171) == 14342"]},
            "double(2) == 4",
        ),
        ({"input_output": {"inputs": ["2", "2", "7171"], "outputs": ["4", "4", "14342"]}}, "\n4"),
    ],
)
def test_feedback_has_nothing_that_changes_from_run_to_run(repair, tests, shown):
    episode = repair({"prompt": "Write `double(n)`."} | tests)
    assert len(episode.visible.cases) == 1
    reply = Reply("```python\nimport os\nraise KeyError(os.urandom(8).hex())\n```")
    assert "(KeyError)" in (feedback := episode.step(reply)) and shown in feedback


@needs_sandbox
@pytest.mark.parametrize("last", [Reply("I give up."), Reply(program("return 0"), cut_off=True)])
def test_at_a_limit_the_last_whole_program_is_scored(repair, last):
    said = ["Write it.", program("return 0"), "No.", program("return n + n"), "No.", last.text]
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": own} for n, own in enumerate(said)
    ]
    assert repair(DOUBLE).score(Reply(last.text, last.cut_off, messages=messages)).correct


def test_a_broken_sandbox_is_an_error_and_no_feedback(repair, monkeypatch):
    def broken(launcher):
        raise SandboxError("no room")

    monkeypatch.setattr(verifier, "Sandbox", broken)
    verdict = repair(DOUBLE).step(Reply(program("return 0")))
    assert (verdict.status, verdict.score) == ("sandbox_error", None)


@needs_sandbox
def test_a_task_needs_a_test_to_show_and_one_to_hide(cli):
    tasks = write({"prompt": "Write `double(n)`.", "test_list": ["assert double(2) == 4"] * 2})
    assert "only one test" in cli("validate", "code-repair", *tasks, code=2).message


@pytest.mark.parametrize(("attempts", "correct"), [(2, False), (3, True)])
def test_a_gym_task_takes_tools_and_further_attempts(play, attempts, correct):
    pytest.importorskip("reasoning_gym", reason="the gym extra is not installed")
    Path("tools.py").write_text(
        'def add(terms: list[int]) -> int:\n    """Adds up."""\n    return sum(terms)\n'
    )

    def reply(prompt, rng):
        terms = prompt.partition("problem:")[2].partition("=")[0].replace(" ", "")
        signed = [int(term) for term in terms.replace("-", "+-").split("+") if term]
        wrong = ["<answer>0.5</answer>", "No idea.", call("add", terms=signed)]
        return wrong[prompt.turn] if prompt.turn < 3 else f"<answer>{prompt.last}</answer>"

    settings = ["env.task=chain_sum", f"env.attempts={attempts}", "env.tools=[tools.py:add]"]
    row = play("reasoning-gym", reply, *(word for own in settings for word in ("--set", own)))
    assert (row["correct"], row["turns"], row["stop_reason"]) == (correct, 2 + 2 * correct, "done")
    assert said_to_model(row)[0].startswith("That answer is wrong.")
