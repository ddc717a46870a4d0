import asyncio
import inspect
import json
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

import rollmill
from support.paths import ROOT
from support.runs import read


@pytest.fixture
def scripted(cli, server):
    return {"engine": "openai", "model": "scripted", "base_url": server.url}


def in_a_running_loop(work):
    async def cell():
        return work()

    return asyncio.run(cell())


def test_a_users_coroutine_gets_the_subprocesses_of_plain_asyncio(scripted, server):
    Path("own.py").write_text("""
import asyncio
from asyncio.subprocess import PIPE
from rollmill import Environment, Task, Verdict

class Own(Environment):
    def task(self, key):
        return Task(f"{key.split} {key.index}")

    async def score_group(self, task, replies, judge_client):
        cat = await asyncio.create_subprocess_exec(
            "cat", "/dev/stdin", stdin=PIPE, stdout=PIPE, process_group=0
        )
        return [Verdict(await cat.communicate(b"42") == (b"42", None))] * len(replies)
""")
    Path("own.yaml").write_text("env: {name: own.py}\npolicy: {model: scripted}\n")
    server.reply = lambda prompt, rng: "an answer"
    rollmill.generate("own.yaml", groups=1, group_size=2, out="run", **scripted)
    assert [row["score"] for row in read("run")] == [1, 1]


@pytest.mark.parametrize("command", ["report", "export --format sft --out a.jsonl", "check"])
def test_the_home_of_nobody_is_a_folder_that_is_not_there(cli, command):
    name, *flags = command.split()
    assert "~nobody-at-all" in cli(name, "~nobody-at-all/run", *flags, code=2).message


def test_the_public_names_exist_and_are_in_the_manual():
    manual = (ROOT / "docs/python.md").read_text()
    for name in rollmill.__all__:
        assert getattr(rollmill, name) and f"`{name}" in manual


def test_each_result_feeds_the_next_function_inside_a_running_loop(scripted, capsys):
    def cell():
        made = rollmill.generate("letter-counting", groups=6, out=Path("made"), **scripted)
        strict = rollmill.command("rescore", made, set={"filter.max_pass_rate": 0.2})
        return made, strict, rollmill.query([made, strict], "drop_reasons")

    made, strict, reasons = in_a_running_loop(cell)
    assert made.out == Path("made").absolute() and "Sampled 6 groups" in made.summary
    assert made.figures["kept"] == sum(row["kept"] for row in read(made)) / 16 > 0
    assert strict.figures["dropped"] == {"too_easy": 6}
    assert reasons.filter(outcome="kept").select("run", "groups").rows() == [
        ("made", made.figures["kept"])
    ]
    assert capsys.readouterr().out == ""


def test_the_flow_runs_inside_a_running_loop(cli, counter):
    flags = {"small": True, "level": 1, "model": counter, "rounds": 1, "groups": 8}
    fields = {"evaluation.tasks": 10}
    result = in_a_running_loop(lambda: rollmill.run("letter-counting", set=fields, **flags))
    curve = rollmill.query(result, "learning_curve")
    assert [own["accuracy"] for own in result.figures["evaluations"]] == list(curve["accuracy"])
    assert len(curve) == 2
    trained = rollmill.train(result, algo="sft")
    evaluated = rollmill.evaluate("letter-counting", small=True, policy=trained, set=fields)
    assert json.loads(json.dumps([trained.figures, evaluated.figures]))[1]["tasks"] == 10


def test_faults_are_raised_with_their_cause(scripted):
    with pytest.raises(rollmill.InputError, match="Did you mean groups"):
        rollmill.generate("letter-counting", grups=1)
    with pytest.raises(rollmill.InputError, match="one of grpo, dpo, sft"):
        rollmill.train("run", algo="ppo")
    with pytest.raises(rollmill.InputError, match="'labels' is missing"):
        rollmill.command("calibrate", "philosophy")
    with pytest.raises(rollmill.StoppedShortError, match="Only") as short:
        rollmill.generate("letter-counting", groups=2, keep=3, **scripted)
    assert "Sampled 2 groups" in short.value.summary


def test_lists_stand_for_several_runs_and_for_repeated_flags(scripted):
    runs = [rollmill.generate("letter-counting", groups=2, seed=n, **scripted) for n in (1, 2)]
    clean = rollmill.curate(runs, balance=["level", "env"])
    assert clean.figures["rollouts"] == 64
    assert rollmill.export(runs, format="sft", out="a.jsonl").figures["rollouts"] == 64
    with pytest.raises(rollmill.InputError, match="not 'round'"):
        rollmill.curate(runs, balance=["level", "round"])


def test_a_query_may_give_intervals_and_repeat_a_name(scripted):
    made = rollmill.generate("letter-counting", groups=1, **scripted)
    sql = "SELECT 1 AS a, 2 AS a, unnest([INTERVAL 36 HOUR, NULL, INTERVAL 2 DAY]) AS took"
    frame = rollmill.query(made, sql)
    assert frame.columns == ["a", "a_1", "took"]
    assert list(frame["took"]) == [timedelta(hours=36), None, timedelta(days=2)]


@pytest.mark.parametrize(
    "flags", [{"public": "no"}, {"shard_mb": "5"}, {"license": 3}, {"include_removed": "false"}]
)
def test_a_value_of_the_wrong_kind_is_refused(cli, flags):
    [(name, value)] = flags.items()
    with pytest.raises(rollmill.InputError, match=f"{name[:5]}.* not '?{value}"):
        rollmill.publish("run", "me/data", dry_run="out", **flags)


def test_set_is_a_map(cli):
    with pytest.raises(rollmill.InputError, match="map of dotted"):
        rollmill.curate("run", set=["curate.looping=true"])


def test_help_shows_each_keyword_with_its_default_and_meaning():
    parameters = inspect.signature(rollmill.export).parameters
    assert parameters["runs"].kind is inspect.Parameter.VAR_POSITIONAL
    assert parameters["pairs_per_task"].default == 1 and "json" not in parameters
    assert "overwrite: replace files that exist" in rollmill.export.__doc__


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: rollmill.publish("run"), "'name' is missing"),
        (lambda: rollmill.train(), "'runs' is missing"),
        (lambda: rollmill.report("a", "b"), "takes these arguments: run"),
        (lambda: rollmill.report("a", run="b"), "takes these arguments: run"),
        (lambda: rollmill.command("rescore", ["a", "b"]), "one RUN, not 2"),
        (lambda: rollmill.command("serve"), "no command 'serve'"),
    ],
)
def test_wrong_arguments_are_named(call, cause):
    with pytest.raises(rollmill.InputError, match=cause):
        call()


def test_the_flow_leaves_the_callers_logging_as_it_was(scripted):
    """In a new process, since Prefect sets up logging when it is first imported."""
    script = f"""
import logging, rollmill
log = logging.getLogger("mine")
log.addHandler(logging.FileHandler("mine.log", mode="w"))
log.warning("before")
rollmill.run("letter-counting", no_train=True, rounds=1, groups=1, seed=0, **{scripted})
log.warning("after")
assert not logging.root.handlers and logging.getLogger("prefect").propagate
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "Beginning flow run" not in done.stderr, done.stderr
    assert Path("mine.log").read_text().split() == ["before", "after"]
