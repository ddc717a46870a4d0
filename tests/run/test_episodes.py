import asyncio
import json
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.run.warm_start import demonstrate
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation
from support.runs import read
from support.scripted_server import call, error, turns

GAME = '''
import probe, rollmill

def add(a: int, b: int) -> int:
    """Adds two numbers."""
    probe.events.append("add")
    return a + b

class Count(rollmill.Episode):
    """Sums the replies. `end` ends it, and is right if the sum is 3."""

    def __init__(self):
        self.total, self.tools, self.has_state = 0, [self.push, self.submit], probe.has_state

    def push(self, amount: int) -> str:
        """Adds to the sum."""
        probe.events.append("push")
        self.total += amount
        return f"sum {self.total}"

    def submit(self) -> rollmill.Verdict:
        """Ends the game."""
        return rollmill.Verdict(float(self.total == 3))

    def step(self, reply):
        probe.events.append("step")
        if probe.step:
            return probe.step(reply)
        if reply.text == "end":
            return rollmill.Verdict(float(self.total == probe.goal), given_answer=self.total)
        self.total += int(reply.text)
        return f"{probe.word} {self.total}"

    def score(self, reply):
        return probe.at_limit and rollmill.Verdict(self.total / 10)

    def close(self):
        probe.events.append("close")

class Game(rollmill.Environment):
    def task(self, key):
        return rollmill.Task(f"Game {key.split} {key.index}")

    def episode(self, task):
        probe.events.append("open")
        return Count()

    def demonstration(self, task, prefill):
        return ["1", {"tool_calls": [{"name": "push", "arguments": {"amount": 2}}]}, "end"]

class Plain(rollmill.Environment):
    def task(self, key):
        return rollmill.Task(f"Sum {key.split} {key.index}")

    def score(self, task, reply):
        probe.events.append(reply)
        return rollmill.Verdict(float(reply.text == "3"))

class Hidden(rollmill.Environment):
    def task(self, key):
        return rollmill.Task("Guess", metadata={"secret": str(key.index)})

    def episode(self, task):
        episode = rollmill.Episode()
        episode.step = lambda reply: rollmill.Verdict(float(reply.text == task.metadata["secret"]))
        return episode

def says_3(completion):
    return completion == "It is 3."

def length(completion):
    return len(completion)
'''


@pytest.fixture
def probe(monkeypatch):
    module = SimpleNamespace(events=[], has_state=True, step=None, at_limit=None, word="at", goal=3)
    monkeypatch.setitem(sys.modules, "probe", module)
    return module


@pytest.fixture
def generate(cli, server, probe, tmp_path):
    Path("game.py").write_text(f"# {tmp_path}\n{GAME}")  # another file, so another `probe`
    policy = {"engine": "openai", "model": "scripted", "base_url": server.url}
    recipe = {"env": {"name": "game.py:Game"}, "policy": policy, "sampling": {"group_size": 1}}
    Path("game.yaml").write_text(json.dumps(recipe | {"groups": 1}))

    def run(*settings, out="run", code=0):
        flags = [flag for setting in settings for flag in ("--set", setting)]
        run.result = cli("generate", "game.yaml", *flags, "--out", out, code=code)
        return read(out)

    return run


def said(row):
    return [(own["role"], own["content"]) for own in row["messages"][1:]]


def test_an_episode_is_one_row_with_its_whole_conversation(generate, server, probe):
    server.reply = turns("1", call("push", amount=2) + call("add", a=1, b=1) + call("no"), "end")
    price = "policy.price={input: 1000, output: 2000}"
    [row] = generate("env.tools=[game.py:add]", "env.shaping=[game.py:length]", price)
    assert said(row) == [
        ("assistant", "1"),
        ("user", "at 1"),
        ("assistant", ""),
        ("tool", "sum 3"),
        ("tool", "2"),
        ("tool", "Error: there is no tool 'no'. Tools: push, submit, add."),
        ("assistant", "end"),
    ]
    asked, answered = row["messages"][3]["tool_calls"], row["messages"][4:7]
    assert [own["id"] for own in asked] == [own["tool_call_id"] for own in answered]
    assert json.loads(row["tools"]) == server.bodies[-1]["tools"]
    assert [own["origin"] for own in row["segments"]] == ["sampled", "environment"] * 2 + [
        "sampled"
    ]
    expected = {"completion": "end", "turns": 3, "stop_reason": "done", "score": 1, "reward": 4}
    expected |= {"tool_call_count": 3, "tool_error_count": 1, "given_answer": "3"}
    expected |= {"prompt_tokens": 90, "completion_tokens": 30, "cost_usd": pytest.approx(0.15)}
    assert {name: row[name] for name in expected} == expected
    assert probe.events == ["open", "step", "push", "add", "step", "close"]
    assert not list(Path("run/journal").iterdir())


def test_with_tools_a_plain_environment_scores_the_first_reply_that_calls_none(
    generate, server, probe
):
    server.reply = turns(call("add", a=1, b=2), "3")
    [row] = generate("env.name=game.py:Plain", "env.tools=[game.py:add]")
    assert (row["score"], row["turns"], row["stop_reason"]) == (1, 2, "done")
    assert [own["content"] for own in probe.events[-1].messages[2:]] == ["3", "3"]


def test_a_plain_answer_is_an_episode_of_one_turn_and_its_group_one_request(generate, server):
    server.reply = turns("3")
    rows = generate("env.name=game.py:Plain", "sampling.group_size=4")
    assert [(said(r), r["turns"], r["stop_reason"], r["tools"]) for r in rows] == [
        ([("assistant", "3")], 1, "done", None)
    ] * 4
    assert len(server.bodies) == 1


def test_tools_on_the_environment_itself_are_not_ignored_in_silence(generate, server):
    with Path("game.py").open("a") as file:
        file.write("Plain.tools = [add]\n")
    server.reply = turns("3")
    generate("env.name=game.py:Plain")
    assert "gets none of the environment's `tools`" in generate.result.err


def test_a_tool_of_the_episode_may_give_the_verdict(generate, server):
    server.reply = turns(call("push", amount=3) + call("submit") + call("push", amount=1))
    [row] = generate()
    assert (row["score"], row["stop_reason"], said(row)[1:]) == (1, "done", [("tool", "sum 3")])


@pytest.mark.parametrize(
    ("setting", "reply", "stop_reason", "count", "total"),
    [
        ("env.max_turns=3", "1", "max_turns", 3, 3),
        ("env.max_turns=2", call("push", amount=2), "max_turns", 2, 4),
        ("env.max_tool_calls=2", call("push", amount=1), "max_tool_calls", 3, 2),
        ("env.max_sampled_tokens=25", "1", "max_tokens", 3, 3),
        ("env.max_episode_tokens=40", "1", "max_tokens", 1, 1),
        ("env.episode_timeout_s=0.000000001", "1", "timeout", 1, 1),
        ("seed=0", {"message": {"content": "1"}, "finish_reason": "length"}, "max_tokens", 1, 1),
    ],
)
def test_an_episode_that_reaches_a_limit_is_scored_and_rescored(
    cli, generate, server, probe, setting, reply, stop_reason, count, total
):
    server.reply = turns(reply)
    [row] = generate(setting)
    assert (row["stop_reason"], row["turns"], row["status"]) == (stop_reason, count, "ok")
    assert row["score"] == 0 and len(server.bodies) == count
    if "sampled" in setting:
        assert [body["max_tokens"] for body in server.bodies] == [25, 15, 5]
    probe.at_limit = True
    cli("rescore", "run", "--out", "again")
    [again] = read("again")
    assert (again["score"], again["stop_reason"]) == (total / 10, stop_reason)
    assert again["messages"] == row["messages"]


def test_a_full_context_is_a_limit_and_a_failed_request_is_an_error(generate, server):
    async def refuse(request, body):
        if len(body["messages"]) > 3:
            return error(400, "This model's maximum context length is 8 tokens.")
        if len(body["messages"]) > 1 and "Game train 1" in str(body):
            return error(400, "Not this one.")
        return None

    server.reply, server.intercept = turns("1"), refuse
    full, failed = sorted(
        generate("groups=2", "policy.concurrency=1"), key=lambda r: r["task_index"]
    )[:2]
    assert (full["stop_reason"], full["turns"], full["score"]) == ("max_tokens", 2, 0)
    assert (failed["status"], failed["stop_reason"]) == ("request_refused", "error")
    assert failed["reward"] is None and said(failed) == [("assistant", "1"), ("user", "at 1")]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda reply: 1 / 0, "ZeroDivisionError"),
        (lambda reply: sys.exit(3), "SystemExit"),
        (lambda reply: 7, "step gave 7"),
        (lambda reply: ("on", 1.0, False), "step gave ('on', 1.0, False)"),
        (lambda reply: [{"role": "assistant", "content": "me"}], "step gave"),
        (lambda reply: None, "has no `score`"),
        (lambda reply: threading.Event().wait(5), "step timed out after 0.5 s"),
    ],
)
def test_a_crash_is_an_error_without_a_score_and_is_cleaned_up(
    generate, server, probe, step, cause
):
    server.reply, probe.step = turns("1"), step
    [row] = generate(f"env.score_timeout_s={0.5 if 'timed' in cause else 60}", code=1)
    assert (row["status"], row["stop_reason"], row["reward"]) == ("env_error", "error", None)
    assert cause in row["error"] and said(row) == [("assistant", "1")]
    assert cause in generate.result.message
    assert probe.events[-1] == "close"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("return Count()", "return Count", "Return an object: Count(...)"),
        ("return Count()", "return vars(self).setdefault('one', Count())", "same Count twice"),
        ("[self.push, self.submit]", "self.push", "Episode.tools must be a list"),
        ("[self.push, self.submit]", "{'push': self.push}", "Episode.tools must be a list"),
    ],
)
def test_an_episode_that_is_set_up_wrongly_is_refused(cli, generate, old, new, cause):
    Path("game.py").write_text(Path("game.py").read_text().replace(old, new))
    assert cause in cli("generate", "game.yaml", "--group-size", "2", code=2).message


def test_no_episode_waits_for_another_of_its_group(generate, server, probe):
    """One's first request, and another's step, last until the third has ended."""
    ended = threading.Event()

    async def hold_the_first(request, body):
        if body is server.bodies[0]:
            assert await asyncio.to_thread(ended.wait, 60)

    def step(reply):
        if probe.events.count("step") == 1:
            assert ended.wait(60)
        if len(reply.messages) == 6:
            ended.set()
        return "more"

    server.reply, server.intercept, probe.step = turns("1"), hold_the_first, step
    rows = generate("sampling.group_size=3", "env.max_turns=3")
    assert [(row["status"], row["turns"]) for row in rows] == [("ok", 3)] * 3
    assert len({body["seed"] for body in server.bodies}) == 9


@pytest.mark.parametrize(
    ("has_state", "again"), [(True, ["step", "push", "step"]), (False, ["step"])]
)
def test_a_resume_pays_for_no_turn_twice_and_runs_again_only_what_has_state(
    generate, server, probe, has_state, again
):
    server.reply = turns("1", call("push", amount=2) + call("add", a=1, b=1), "end")
    probe.has_state = has_state
    assert generate("env.tools=[game.py:add]", "budget.tokens=80", code=3) == []
    assert server.answered == 2 and probe.events[-1] == "close"
    probe.events.clear()
    [row] = generate("budget.tokens=1000")
    assert server.answered == 3 and probe.events == ["open", *again, "close"]
    assert (row["turns"], row["given_answer"]) == (3, "3" if has_state else "0")
    assert not list(Path("run/journal").iterdir())


def test_an_episode_that_had_ended_is_not_opened_again(generate, server, probe):
    async def delay_the_second(request, body):
        while body is server.bodies[0] and "close" not in probe.events:
            await asyncio.sleep(0.01)

    server.reply, server.intercept = turns("3", "end"), delay_the_second
    assert generate("sampling.group_size=2", "budget.tokens=120", code=3) == []
    probe.events.clear()
    assert [row["score"] for row in generate("budget.tokens=1000")] == [1, 1]
    assert server.answered == 4 and probe.events.count("open") == 1


def test_an_episode_whose_replay_differs_starts_afresh_and_the_run_says_so(generate, server, probe):
    server.reply = turns("1", "2", "end")
    generate("budget.tokens=80", code=3)
    probe.word = "now"
    [row] = generate("budget.tokens=1000")
    assert "starts afresh" in generate.result.err and "'now 1'" in generate.result.err
    assert said(row)[1::2] == [("user", "now 1"), ("user", "now 3")] and row["score"] == 1
    [note] = [own for own in read("run", "metrics") if own["name"] == "restarted"]
    assert note["text"].startswith(row["rollout_id"])
    assert probe.events.count("open") == probe.events.count("close") == 3
    assert not list(Path("run/journal").iterdir())


def test_rescore_replays_and_gives_no_score_where_the_replay_differs(cli, generate, server, probe):
    server.reply = turns("1", call("push", amount=2), "end")
    [row] = generate()
    probe.goal = 4
    cli("rescore", "run", "--out", "harder")
    assert [(r["score"], r["messages"]) for r in read("harder")] == [(0, row["messages"])]
    probe.word = "now"
    cli("rescore", "run", "--out", "other", code=1)
    [other] = read("other")
    assert (other["status"], other["reward"]) == ("replay_diverged", None)
    assert other["messages"] == row["messages"] and server.answered == 3


def test_rescore_mends_a_crash_in_the_last_step_but_scores_no_unfinished_episode(
    cli, generate, server, probe
):
    server.reply = lambda prompt, rng: "end" if "train 0" in prompt else "1"
    probe.step = lambda reply: 1 / 0
    generate("groups=2", code=1)
    probe.step = None
    cli("rescore", "run", "--out", "again")
    rows = sorted(read("again"), key=lambda row: row["task_index"])
    assert [(r["status"], r["stop_reason"]) for r in rows] == [
        ("ok", "done"),
        ("env_error", "error"),
    ]


def test_evaluate_runs_episodes(cli, generate, server):
    server.reply = turns("3", "end")
    cli("evaluate", "game.yaml", "--set", "evaluation.tasks=3", "--out", "run")
    assert [(row["turns"], row["score"]) for row in read("run", "evals")] == [(2, 1)] * 3


def test_validate_plays_episodes_and_finds_those_that_cannot_be_replayed(cli, generate, probe):
    probe.step = lambda reply: f"{len(probe.events)}"
    out = cli("validate", "game.yaml", "--set", "env.max_turns=1", code=2).out
    assert "answer the same replies otherwise" in out


def test_validate_does_not_fail_an_answer_that_only_a_tool_can_give(cli, generate, probe):
    source = Path("game.py").read_text().replace("def demonstration", "def unused")
    Path("game.py").write_text(source.replace('{key.index}")', '{key.index}", "3")', 1))
    probe.step = lambda reply: "Call submit."
    out = cli("validate", "game.yaml", "--set", "env.max_turns=1").out
    assert "ends no episode: write a `demonstration`" in out and "no tool was tried" in out


def test_a_warm_start_stores_the_environments_answers_to_a_demonstration(generate):
    invocation = Invocation("run", "game.yaml", fields={"warm_start.demonstrations": 1})
    with open_run(invocation, RunFolder(Path("run").absolute())) as context:
        demonstrate(context, 0)
    [row] = read("run")
    assert [text for _, text in said(row)] == ["1", "at 1", "", "sum 3", "end"]
    assert (row["score"], row["turns"], row["tool_call_count"]) == (1, 3, 1) and row["tools"]


def test_rescore_gives_each_episode_its_own_metadata_where_tasks_differ_in_no_more(
    cli, generate, server
):
    server.reply = turns("1")
    rows = generate("env.name=game.py:Hidden", "groups=3")
    assert len({row["task_hash"] for row in rows}) == 1
    cli("rescore", "run", "--out", "again")
    assert {row["task_index"]: row["score"] for row in read("again")} == {0: 0, 1: 1, 2: 0}


def test_score_takes_whole_conversations(cli, generate):
    asked = {"id": "a", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    completion = [
        {"role": "assistant", "content": None, "tool_calls": [asked]},
        {"role": "tool", "content": "3", "tool_call_id": "a"},
        {"role": "assistant", "content": "It is 3."},
    ]
    Path("rows.jsonl").write_text(json.dumps({"prompt": "1 + 2?", "completion": completion}))
    flags = ["--set", "env.name=rewards", "--set", "env.rewards=[game.py:says_3]"]
    cli("score", "game.yaml", "--tasks", "rows.jsonl", *flags, "--out", "run")
    [row] = read("run")
    assert said(row) == [("assistant", ""), ("tool", "3"), ("assistant", "It is 3.")]
    assert (row["turns"], row["tool_call_count"], row["score"]) == (2, 1, 1)
