"""Episodes whose code misbehaves, or that meet another feature."""

import asyncio
import json
import threading
from pathlib import Path

import pytest

from rollmill import Environment, Episode, Task
from rollmill.pipeline.engines.base import Sample
from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.rollouts.episode import EpisodeRunner
from rollmill.pipeline.rollouts.transcript import Transcript, Turn
from support.runs import read
from support.scripted_server import call, turns

ENVS = '''
import asyncio, dataclasses, threading, typing
import pydantic
from rollmill import Environment, Episode, Task, Verdict
from rollmill.pipeline.scoring.judges.client import JudgeRequest

class Base(Environment):
    def task(self, key):
        return Task(f"Game {key.split} {key.index}", payload={"cards": [1, 2, 3]})

class Unopened(Base):
    def episode(self, task):
        raise OSError("no board")

class NoTools(Base):
    class episode(Episode):
        def __init__(self, task):
            pass

        @property
        def tools(self):
            raise OSError("no board")

class Frozen(Base):
    @dataclasses.dataclass(frozen=True, slots=True)
    class episode(Episode):
        task: Task

        def step(self, reply):
            return Verdict(1.0)

class Counter(Base):
    def __init__(self, settings):
        super().__init__(settings)
        self.episode = 0

    def score(self, task, reply):
        return Verdict(1.0)

class Odd(Base):
    def episode(self, task):
        def roll(most: typing.Annotated[int, pydantic.Field(le=2**70)]) -> int:
            """Rolls a die."""

        def step(reply):
            threading.Event().wait(0.4)  # until the journal has its turn
            return Verdict(10**400) if reply.text == "huge" else Verdict(1, True, 1, {"\\ud800": 1})

        episode = Episode()
        episode.step, episode.tools = step, [roll]
        return episode

class Meddler(Base):
    async def prepare(self, task, key, judge_client):
        return dataclasses.replace(
            task, primed_prompt=[{"role": "system", "content": "Hint"}, *task.prompt]
        )

    def episode(self, task):
        def step(reply):
            told = f"{task.payload['cards'].pop()} after {reply.messages[0]['content']}"
            for message in reply.messages:
                message["content"] = "gone"
            return told

        episode = Episode()
        episode.step = step
        return episode

def submit() -> Verdict:
    """Ends the game."""
    return Verdict(1.0)

def echo(text: str) -> str:
    """Repeats."""
    return text

class Stateless(Base):
    def episode(self, task):
        episode = Episode()
        episode.tools = [submit, echo]
        return episode

class BadAtLimit(Base):
    def episode(self, task):
        episode = Episode()
        episode.step = lambda reply: "more"
        episode.score = lambda reply: Verdict(float(open("score.txt").read()))
        return episode

class Asks(Base):
    def roles(self):
        return {"judge"}

    class episode(Episode):
        def __init__(self, task):
            pass

        async def step(self, reply):
            request = JudgeRequest("judge", "turn", [{"role": "user", "content": "Well?"}])
            await self.judge_client.ask(request, lambda answer: answer.text)
            if reply.text == "hang":
                await asyncio.sleep(5)
            return Verdict(1.0)

class Longer(Base):
    score_kind = "relative"

    async def score_group(self, task, replies, judge_client):
        mean = sum(len(own.messages) for own in replies) / len(replies)
        return [Verdict((len(own.messages) - mean) / 10) for own in replies]

class Bound(Base):
    loop = None

    def task(self, key):
        return Task(f"{key.split} {key.index}", answer=key.index)

    async def score_group(self, task, replies, judge_client):
        self.loop = self.loop or asyncio.get_running_loop()
        assert self.loop is asyncio.get_running_loop()
        return [Verdict(float(replies[0].text == task.answer))]

def length(messages):
    return len(messages) / 10
'''


@pytest.fixture
def run(cli, server):
    Path("envs.py").write_text(ENVS)
    server.reply = turns("1")
    policy = {"engine": "openai", "model": "scripted", "base_url": server.url}

    def command(env, *settings, name="generate", code=0, **more):
        recipe = {"env": {"name": f"envs.py:{env}"}, "policy": policy, "groups": 1}
        recipe |= {"sampling": {"group_size": 1}, "judge": policy} | more
        Path("recipe.yaml").write_text(json.dumps(recipe))
        flags = [flag for setting in settings for flag in ("--set", setting)]
        cli(name, "recipe.yaml", *flags, "--out", "run", code=code)
        return read("run", "evals" if name == "evaluate" else "rollouts")

    return command


@pytest.mark.parametrize("env", ["Unopened", "NoTools"])
def test_an_episode_that_cannot_open_is_a_row_with_an_error(run, server, env):
    [row] = run(env, code=1)
    assert (row["status"], row["turns"], row["messages"]) == ("env_error", 0, None)
    assert "no board" in row["error"] and not server.bodies


@pytest.mark.parametrize("env", ["Frozen", "Counter"])
def test_an_episode_may_be_frozen_and_an_environment_may_count_its_episodes(run, env):
    assert [row["score"] for row in run(env)] == [1]


def test_odd_values_in_a_schema_or_a_verdict_stop_no_run(run, server):
    server.reply = lambda prompt, rng: "huge" if "train 0" in prompt else "odd"
    rows = sorted(run("Odd", groups=2), key=lambda row: row["task_index"])
    assert [row["status"] for row in rows[:2]] == ["scorer_error", "ok"]


def test_an_episode_changes_only_its_own_copies_and_never_sees_a_primed_prompt(run, server):
    server.reply = turns("a", "b")
    rows = run("Meddler", "sampling.group_size=2", "env.max_turns=2")
    said = ["Game train 0", "a", "3 after Game train 0", "b", "2 after Game train 0"]
    assert [[own["content"] for own in row["messages"]] for row in rows] == [said, ["Hint", *said]]
    assert "gone" not in str(server.bodies)
    assert json.loads(read("run", "tasks")[0]["payload"]) == {"cards": [1, 2, 3]}


def test_rescore_replays_a_verdict_that_came_between_other_calls(cli, run, server):
    server.reply = turns(call("submit") + call("echo", text="late"))
    run("Stateless")
    cli("rescore", "run", "--out", "again")
    assert [row["score"] for row in read("again")] == [1]


def test_rescore_mends_a_crash_in_the_score_of_a_limit(cli, run):
    run("BadAtLimit", "env.max_turns=2", code=1)
    Path("score.txt").write_text("0.5")
    cli("rescore", "run", "--out", "again")
    assert [(row["score"], row["stop_reason"]) for row in read("again")] == [(0.5, "max_turns")]


def test_a_step_that_asks_a_model_is_timed_without_its_wait(run, server):
    async def slow_judge(request, body):
        if "Well?" in str(body):
            await asyncio.sleep(0.7)

    server.reply = lambda prompt, rng: "hang" if "train 0" in prompt else "fine"
    server.intercept = slow_judge
    rows = sorted(run("Asks", "env.score_timeout_s=0.5", groups=2), key=lambda r: r["task_index"])
    assert [row["status"] for row in rows[:2]] == ["env_error", "ok"]


def test_an_opponents_whole_conversation_is_compared(run, server):
    server.reply = turns(call("echo", text="a"), "b")
    evaluation = {"tasks": 1, "samples": 2}
    rows = run("Longer", "env.tools=[envs.py:echo]", name="evaluate", evaluation=evaluation)
    assert [row["score"] for row in rows] == [0] * 4


def test_score_keeps_a_conversation_that_repeats_its_prompt_and_has_no_ids(cli):
    Path("envs.py").write_text(ENVS)
    completion = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"name": "echo", "arguments": {"text": "a"}}]},
        {"role": "tool", "name": "echo", "content": "a"},
        {"role": "assistant", "content": "b"},
    ]
    Path("rows.jsonl").write_text(json.dumps({"prompt": "Hi", "completion": completion}))
    env = {"name": "rewards", "rewards": ["envs.py:length"]}
    Path("recipe.yaml").write_text(
        json.dumps({"env": env, "policy": {"engine": "openai", "model": "unused"}})
    )
    cli("score", "recipe.yaml", "--tasks", "rows.jsonl", "--out", "run")
    [row] = read("run")
    assert (row["score"], row["turns"]) == (0.4, 2)
    assert row["messages"][2]["tool_call_id"] == row["messages"][1]["tool_calls"][0]["id"]


def test_validate_keeps_to_one_event_loop_as_the_tools_locks_need(cli):
    Path("envs.py").write_text(ENVS)
    recipe = {"env": {"name": "envs.py:Bound"}, "policy": {"engine": "openai", "model": "unused"}}
    Path("recipe.yaml").write_text(json.dumps(recipe))
    assert "AssertionError" not in cli("validate", "recipe.yaml").out


@pytest.mark.parametrize("during", ["open", "step", "close"])
def test_clean_up_ends_however_often_its_episode_is_cancelled(during):
    reached, go_on, events = threading.Event(), threading.Event(), []

    def passing(name):
        if name == during:
            reached.set()
            go_on.wait(60)
        events.append(name)

    class Game(Environment):
        task = None

        def episode(self, task):
            passing("open")
            episode = Episode()
            episode.step, episode.close = lambda reply: passing("step"), lambda: passing("close")
            return episode

    async def interrupted():
        task, transcript = Task("Go"), Transcript([Turn(Sample(completion="1"))])
        runner = EpisodeRunner(Game(EnvSettings(name="x")), task, task.prompt, transcript, 1, None)
        running = asyncio.create_task(runner.run())
        await asyncio.to_thread(reached.wait, 60)
        for _ in range(3):
            running.cancel()
            await asyncio.sleep(0.01)
        go_on.set()
        await asyncio.wait([running])
        return running.cancelled()

    assert asyncio.run(interrupted()) and events[-1] == "close"
