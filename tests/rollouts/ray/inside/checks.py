"""A cluster of two nodes. test_on_two_nodes.py runs these in namespaces of their own."""

import asyncio
import hashlib
import itertools
import json
import os
import re
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest

from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect
from support import rounds
from support.disks import disk_held_until_work_waits
from support.paths import TESTS
from support.ray_nodes import ADDRESS, Node, enter_own_network, processes
from support.runs import ROLLMILL, finish, groups_of, journalled_segments, read, start, wait_until
from support.scripted_server import call, turns
from support.simulated_vllm import task as simulated_task
from support.simulated_vllm.replies import Lengths, Reply, logprob_of
from support.simulated_vllm.server import SimulatedVllm
from support.simulated_vllm.serving import serving_in_thread

ON_RAY = ("--ray", ADDRESS)
KEY = "sk-only-the-driver-has-this"
OWN_ENVIRONMENT = """
import os
from pathlib import Path

from marks.right import MARK
from rollmill import Task, Verdict
from rollmill.pipeline.envs.row_environment import RowEnvironment


class Echo(RowEnvironment):
    columns = ("text",)

    def task_from(self, row):
        return Task(row.get("text"))

    def score(self, task, reply):
        bonus = float((Path(__file__).parent / "data" / "bonus.txt").read_text())
        right = MARK in reply.text
        return Verdict(float(right), right, right + bonus, given_answer=os.environ.get("NODE"))
"""
VARIED_SCORES = """
from rollmill import Environment, Task, Verdict


class Odd(Environment):
    def task(self, key):
        return Task(f"{key.split} {key.index}")

    def score(self, task, reply):
        return Verdict(sum(reply.text.encode()) % 2)
"""
COUNTING = """
from rollmill import Environment, Episode, Task, Verdict


class Count(Episode):
    steps = 0

    def step(self, reply):
        self.steps += 1
        return Verdict(float(self.steps == 3)) if reply.text == "c" else f"Step {self.steps}"


class Counting(Environment):
    def task(self, key):
        return Task(f"{key.split} {key.index}")

    def episode(self, task):
        return Count()
"""
DOUBLE = """
def double(number: int) -> int:
    "Doubles a number."
    return 2 * number
"""
JUDGED = """
from rollmill import Environment, Task, Verdict
from rollmill.pipeline.scoring.judges.client import JudgeRequest


class Judged(Environment):
    def task(self, key):
        return Task(f"{key.split} {key.index}")

    def roles(self):
        return {"judge"}

    def demonstration(self, task, prefill):
        return f"{prefill}yes"

    async def score_group(self, task, replies, judge_client):
        question = JudgeRequest("judge", "rubric", task.prompt)
        score = await judge_client.ask(question, lambda reply: float(reply.text))
        return [Verdict(score, True)] * len(replies)
"""


class Nodes:
    def __init__(self, hidden):
        self.hidden, self._numbers = hidden, itertools.count(1)
        self.head = self.add()
        self.second = self.add()

    def add(self):
        return Node(next(self._numbers), self.hidden)


@pytest.fixture(scope="session", autouse=True)
def nodes(tmp_path_factory):
    enter_own_network()
    return Nodes(tmp_path_factory.mktemp("driver"))


@pytest.fixture(autouse=True)
def no_driver_left():
    yield
    for child in psutil.Process().children():
        if child.status() != psutil.STATUS_ZOMBIE and ROLLMILL in child.cmdline():
            child.kill()


@pytest.fixture
def tmp_path(nodes, request):
    (folder := nodes.hidden / request.node.name[:40]).mkdir()
    return folder


@pytest.fixture
def policy(server):
    return ["--engine", "openai", "--model", "scripted", "--base-url", server.url]


@pytest.fixture
def own_vllm(tiny_model, tmp_path_factory):
    python, script = tmp_path_factory.mktemp("bin") / "python", Path(__file__).with_name
    python.write_text(
        f'#!/bin/sh\nPYTHONPATH={TESTS} exec {sys.executable} {script("scripted_vllm.py")} "$@"\n'
    )
    python.chmod(0o755)
    fields = {"engine": "vllm", "model": str(tiny_model()), "server.python": str(python)}
    return {f"policy.{name}": value for name, value in fields.items()}


def settings(**fields):
    return [word for name, value in fields.items() for word in ("--set", f"{name}={value}")]


def stored(sql):
    if not RunFolder(Path("run")).is_run():
        return 0
    with connect(RunFolder(Path("run"))) as database:
        return database.sql(sql).fetchall()[0][0]


def comparable(run, table="rollouts"):
    own = ("run_id", "rollout_id", "group_id", "group_seq", "given_answer")
    own += ("latency_s", "created_at")
    rows = sorted(
        read(run, table), key=lambda r: (r.get("eval_id"), r["task_index"], r["sample_index"])
    )
    return [{name: row[name] for name in row if name not in own} for row in rows]


def wait_for_line(process, words):
    said = []
    for line in process.stderr:
        if words in line:
            return "".join(said)
        said.append(line)
    pytest.fail("".join(said))


def vllms():
    return processes("scripted_vllm.py")


def assert_nothing_is_left(nodes):
    wait_until(lambda: not processes("ray::RolloutWorker") and not vllms(), 30)
    wait_until(lambda: not list(nodes.head.temp.glob("rollmill-worker-*")), 30)


def test_own_files_reach_the_nodes_and_give_the_rows_of_one_machine(
    cli, policy, server, nodes, monkeypatch
):
    files = {"echo.py": OWN_ENVIRONMENT, "marks/right.py": "MARK = '1'", "data/bonus.txt": "0.5"}
    files["tasks.jsonl"] = "\n".join(json.dumps({"text": f"Say {n}"}) for n in range(200))
    files["recipe.yaml"] = "env: echo.py\nray: {address: off, files: [data]}"
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    keys, times, both_ready = set(), [], threading.Event()

    async def slowly(request, body):
        keys.add(request.headers["Authorization"])
        while not both_ready.is_set():
            await asyncio.sleep(0.05)
        times.append(time.monotonic())
        await asyncio.sleep(0.02)

    server.reply = lambda prompt, rng: str(rng.randrange(2))
    command = ["generate", "recipe.yaml", *policy, "--tasks", "tasks.jsonl", "--group-size", 4]
    cli(*command, "--out", "alone")
    server.intercept, server.most_in_flight = slowly, 0
    limits = settings(**{"policy.concurrency": 4, "policy.requests_per_minute": 40 * 60})
    process = start(*command, *limits, *ON_RAY, "--out", "run")
    wait_for_line(process, "ready, which makes 2")
    both_ready.set()
    finish(process)

    assert comparable("run") == comparable("alone") and len(read("run")) > 600
    assert {row["given_answer"] for row in read("run")} == {"node-1", nodes.second.name}
    assert keys == {f"Bearer {KEY}"} and server.most_in_flight <= 4
    assert len(times) <= 40 * (times[-1] - times[0] + 1) + 4
    logs = [path for path in Path(os.environ["RAY_TMPDIR"]).rglob("*") if path.is_file()]
    assert any(path.name == "raylet.out" for path in logs)
    assert [path for path in logs if KEY.encode() in path.read_bytes()] == []
    assert_nothing_is_left(nodes)


@pytest.fixture
def philosophy(policy, server, new_server):
    def prefers_depth(prompt, rng):
        first, second = map(int, re.findall(r"depth (\d+)", prompt))
        return rf"\boxed{{{'A' if first > second else 'B'}}}"

    judge = new_server("the-judge")
    judge.reply, server.reply = prefers_depth, lambda prompt, rng: f"depth {rng.randrange(10**6)}"
    return judge, ["philosophy", *policy, "--judge-url", judge.url, "--judge-model", "the-judge"]


def test_a_dead_nodes_groups_are_stored_once_and_a_new_node_is_used(cli, philosophy, server, nodes):
    judge, recipe = philosophy
    may_answer, asked = {server: False, judge: False}, itertools.count()

    async def held_back(request, body):
        own = judge if body["model"] == "the-judge" else server
        at_once = own is judge and next(asked) % 2  # so each group is half judged
        while not (may_answer[own] or at_once):
            await asyncio.sleep(0.05)

    server.intercept = judge.intercept = held_back
    command = ["generate", *recipe, "--groups", 24, "--group-size", 2, *ON_RAY, "--out", "run"]
    process = start(*command, "--set", "policy.concurrency=8")
    wait_for_line(process, "ready, which makes 2")
    may_answer[server] = True
    wait_until(lambda: server.answered == 48 and len(judge.bodies) == 48)
    wait_until(lambda: stored("SELECT count(*) FROM judgements") == 24)
    nodes.second.kill()
    wait_for_line(process, "was lost")
    wait_until(lambda: len(judge.bodies) > 48)
    nodes.second = nodes.add()
    wait_for_line(process, "ready, which makes 2")
    may_answer[judge] = True
    finish(process)

    groups = groups_of(read("run"))
    assert sorted(group[0]["task_index"] for group in groups) == list(range(24))
    assert [row["status"] for group in groups for row in group] == ["ok"] * 48
    assert (server.answered, judge.answered, len(read("run", "judgements"))) == (48, 48, 48)
    assert not list(Path("run/journal").iterdir())


def test_one_budget_and_one_disk_hold_for_all_workers_and_the_run_resumes_without_ray(
    cli, on_server, server
):
    command = ["generate", *on_server, "--groups", 400, "--group-size", 2, "--out", "run"]
    budget = ["--budget-tokens", 50 * 300, "--set", "policy.concurrency=4"]
    with disk_held_until_work_waits(server) as requests_meanwhile:
        assert "15,000 tokens is spent" in cli(*command, *budget, *ON_RAY, code=3).message
    assert requests_meanwhile.result() <= 4
    assert 300 <= len(server.bodies) <= 300 + 3 and len(read("run")) == server.answered
    cli(*command, "--budget-tokens", 10**6, "--ray", "off")
    assert len(read("run")) == server.answered == 800


def test_each_policy_reaches_every_workers_own_vllm(cli, own_vllm, nodes, caplog):
    caplog.set_level("INFO", "rollmill")
    Path("letter.py").write_text(VARIED_SCORES)
    fields = own_vllm | {"env.name": "letter.py", "ray.address": ADDRESS, "rounds": 3}
    fields |= {"sampling.max_tokens": 64, "groups": 6, "policy.concurrency": 3}
    with rounds.opened("run", fields) as plan:
        rounds.play(plan, [0])
        wait_until(lambda: len(vllms()) == 2 and "ready, which makes 2" in caplog.text)
        rounds.play(plan, [1, 2])
    gpus = set()
    for row in read("run"):
        adapter = Path(f"run/policies/{row['round']:04}/adapter_model.safetensors")
        _, gpu, weights = row["completion"].split()
        assert (
            weights == hashlib.sha256(adapter.read_bytes() if row["round"] else b"").hexdigest()[:8]
        )
        assert row["version_start"] == row["round"]
        gpus.add(gpu)
    assert gpus == {"gpu1", f"gpu{nodes.second.name[-1]}"}
    devices = cli("query", "run", "time", "--format", "json").json()
    assert [own["roles"] for own in devices] == ["trainer", "policy", "policy"]
    assert devices[0]["training"] > 0
    for number, own in enumerate(devices[1:], 1):
        assert own["device"].startswith(f"worker {number} GPU ") and own["loading"] > 0
    assert any(own["sampling"] for own in devices[1:])
    assert_nothing_is_left(nodes)


def test_workers_share_one_copy_of_an_adapter_and_judge_a_warm_start(cli, tiny_model, new_server):
    from support.tiny_models import make_tokenizer

    vllm, judge = new_server(tiny_model(), make_tokenizer()), new_server("the-judge")
    vllm.reply = judge.reply = lambda prompt, rng: "1"
    Path("judged.py").write_text(JUDGED)
    fields = {"env.name": "judged.py", "ray.address": ADDRESS, "warm_start.demonstrations": 4}
    fields["policy"] = {"engine": "vllm", "model": str(tiny_model()), "base_url": vllm.url}
    fields["judge"] = {"engine": "openai", "model": "the-judge", "base_url": judge.url}
    with rounds.opened("run", fields) as plan:
        assert plan.demonstrate(0) == len(judge.bodies) == 4
        plan.train(0)
        plan.generate(1)
        assert list(vllm.adapters.values()) == [str(Path("run/policies/0001").absolute())]
    assert {row["version_start"] for row in read("run") if row["round"] == 1} == {1}
    assert not vllm.adapters


class HeldVllm(SimulatedVllm):
    """Replies have 20 tokens. Of the tasks from 4 on, it sends only the first segments at first."""

    def __init__(self, model, tokenizer):
        super().__init__(model, lengths=Lengths(20, 0, 0), speedup=1e6)
        self._decode, self._alone = tokenizer.decode, asyncio.Lock()
        self.goes_on = threading.Event()
        self.begun_late = self.held = self.prompt_tokens = self.reply_tokens = 0

    async def handle(self, path, body=None):
        async with self._alone:  # or the first adapter's check would wait for the held segments
            status, content = await super().handle(path, body)
        prompt = body and "stop_token_ids" in body and body["prompt"]
        if status == 200 and prompt and (task := re.search(r"Task (\d+)", self._decode(prompt))):
            is_late, answer = int(task[1]) >= 4, json.loads(content)
            self.reply_tokens += answer["usage"]["completion_tokens"]
            if Reply.to(np.array(prompt), self.lengths, 0).prompt_length == len(prompt):
                self.prompt_tokens += len(prompt)
                self.begun_late += is_late * len(answer["choices"])
            elif is_late:
                self.held += 1
                while not self.goes_on.is_set():
                    await asyncio.sleep(0.05)
        return status, content


def test_screened_replies_go_on_under_the_next_policy_and_after_their_node(
    cli, tiny_model, nodes, caplog
):
    from support.tiny_models import make_tokenizer

    caplog.set_level("INFO", "rollmill")
    vllm = HeldVllm(tiny_model(), make_tokenizer())
    fields = {"env.name": simulated_task.__file__, "ray.address": ADDRESS, "max_staleness": 1}
    fields |= {"rounds": 2, "groups": 4, "screen.enabled": True}
    fields |= {"sampling.max_tokens": 64, "sampling.prefill": ""}
    policy = {"engine": "vllm", "model": str(tiny_model()), "segment_tokens": 8}
    with (
        serving_in_thread(vllm) as url,
        rounds.opened("run", fields | {"policy": policy | {"base_url": url}}) as plan,
    ):
        plan._context.start_engines()
        wait_until(lambda: "ready, which makes 2" in caplog.text)
        plan.generate(0)
        wait_until(lambda: 8 <= vllm.begun_late == vllm.held == journalled_segments("run"))
        in_flight = vllm.held
        plan.train(0)
        nodes.second.kill()
        wait_until(lambda: "was lost" in caplog.text)
        vllm.goes_on.set()
        plan.generate(1)
        charged = plan._context.budget.spent().tokens
    nodes.second = nodes.add()

    rows, policy_of = read("run"), {0: None, 1: "run/policies/0001"}
    for row in rows:
        versions = [own["version"] for own in row["segments"] for _ in range(own["length"])]
        assert row["logprobs"] == [logprob_of(policy_of[own]) for own in versions]
        assert (row["version_start"], row["version_end"]) == (versions[0], versions[-1])
    under_first = Counter(row["segments"][0]["length"] for row in rows if row["segments"][1:])
    assert under_first.keys() == {8, 16} and under_first.total() == in_flight
    assert vllm.reply_tokens == 20 * len(rows) + 8 * under_first[8]
    assert charged == vllm.prompt_tokens + 20 * len(rows)
    ends = {(len(own), own[0]["drop_reason"] == "screened_out") for own in groups_of(rows)}
    assert (8, False) in ends and any(size < 8 and is_out for size, is_out in ends)
    assert not list(Path("run/journal").iterdir())


def test_two_nodes_train_as_one_process_and_resume_after_one_dies(
    cli, tiny_model, nodes, tmp_path_factory, monkeypatch
):
    from rollmill.pipeline.run import train
    from support import training

    fields = {"batch_size": 8, "learning_rate": 0.001, "epochs": 8}
    command = ["train", "data", *training.settings(**fields, kl_weight=0.1, device="cpu")]
    training.write_rows("data/rows.parquet", rows := training.stale_rows(tiny_model(), groups=5))
    assert "does not see" in cli(*command, *ON_RAY, "--out", "unshared", code=2).message

    monkeypatch.chdir(tmp_path_factory.mktemp("shared"))
    training.write_rows("data/rows.parquet", rows)
    cli(*command, "--out", "one")
    on_event = train._ProgressCallback.on_event

    def kill_after_three_updates(callback, event):
        if event.checkpointed and event.done == 3:
            nodes.second.kill()
        on_event(callback, event)

    sharded = training.settings(parallel="fsdp", checkpoint_every_s=0)
    with monkeypatch.context() as patch:
        patch.setattr(train._ProgressCallback, "on_event", kill_after_three_updates)
        failed = cli(*command, *sharded, *ON_RAY, "--out", "two", code=1)
    assert re.search(r"FSDP, on 1 x CPU of each of \S+, 127", failed.err)
    assert re.match(r"The trainer lost 127\.0\.0\.1\d\. The same command resumes", failed.message)
    assert not processes("training.workers")
    nodes.second = nodes.add()
    assert "Going on from the checkpoint" in cli(*command, "--ray", "off", "--out", "two").err
    training.assert_same_training("one", "two")


def test_a_dead_nodes_episodes_go_on_elsewhere_from_their_last_turn(cli, policy, server, nodes):
    """The checks below it need one node only."""
    files = {"game/counting.py": COUNTING, "tools/double.py": DOUBLE}
    files["recipe.yaml"] = "env: {name: game/counting.py, tools: [tools/double.py:double]}"
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    server.reply, most_messages = turns("a", call("double", number=4), "b", "c"), 0

    async def held_back(request, body):
        while len(body["messages"]) > most_messages:
            await asyncio.sleep(0.05)

    server.intercept = held_back
    command = ["generate", "recipe.yaml", *policy, "--groups", 8, "--group-size", 2]
    process = start(*command, *ON_RAY, "--out", "run")
    wait_for_line(process, "ready, which makes 2")
    most_messages = 3
    # The driver has each finished turn once the worker's next poll is answered.
    results = re.compile(rb'-\d/1/0"')
    journal = Path("run/journal").iterdir
    wait_until(lambda: sum(len(results.findall(own.read_bytes())) for own in journal()) == 16)
    nodes.second.kill()
    wait_for_line(process, "was lost")
    most_messages = 7
    finish(process)
    assert server.answered == 16 * 4
    cli(*command, "--out", "alone")
    assert comparable("run") == comparable("alone")
    assert {(row["turns"], row["score"]) for row in read("run")} == {(4, 1)}


def test_a_duel_is_judged_on_the_workers(cli, philosophy):
    command = ["evaluate", *philosophy[1], "--against", "base", "--samples", 2, "--json"]
    alone = cli(*command, "--out", "alone").json()
    assert cli(*command, *ON_RAY, "--out", "run").json()["accuracy"] == alone["accuracy"]
    assert comparable("run", "evals") == comparable("alone", "evals")


def test_the_embedded_engine_samples_from_whole_weights_and_scores_as_a_teacher(cli, tiny_model):
    from support.random_policies import random_policy
    from support.tiny_models import largest_logprob_gap, load_plain

    Path("letter.py").write_text(VARIED_SCORES)
    fields = {"env.name": "letter.py", "policy.model": str(tiny_model()), "rounds": 2}
    fields |= {"ray": {"address": "auto", "workers": 1, "gpus": 0}, "train.weights": "all"}
    teacher = random_policy(tiny_model(), Path.cwd(), 1).folder
    fields |= {"train.algo": "distill", "teacher.policy": str(teacher)}
    with rounds.opened("run", fields | {"groups": 4}) as plan:
        rounds.play(plan)
    rows = [row for row in read("run") if row["round"] == 1]
    scored = [row | {"logprobs": row["teacher_logprobs"]} for row in rows]
    assert largest_logprob_gap(load_plain(tiny_model(), teacher), scored) < 1e-4
    assert largest_logprob_gap(load_plain("run/policies/0001"), rows) < 1e-4
    assert largest_logprob_gap(load_plain(tiny_model()), rows) > 1e-2


def test_a_dead_vllm_is_restarted_and_a_killed_driver_leaves_nothing(cli, own_vllm, nodes):
    command = ["generate", "letter-counting", "--groups", 10**6, "--group-size", 1, "--level", 1]
    fields = settings(**own_vllm, **{"policy.concurrency": 1, "ray.workers": 1})
    fields += settings(**{"policy.requests_per_minute": 600})
    process = start(*command, *fields, *ON_RAY, "--out", "run")
    wait_until(lambda: stored("SELECT count(*) FROM rollouts"))
    [first] = vllms()
    first.kill()
    wait_for_line(process, "vLLM ended")
    # A second start would follow one on the dying process, and a long back-off.
    assert wait_for_line(process, "is ready").count("Starting a worker") == 1
    before = stored("SELECT count(*) FROM rollouts")
    wait_until(lambda: stored("SELECT count(*) FROM rollouts") > before)
    process.kill()
    process.wait()
    assert_nothing_is_left(nodes)


def test_sigterm_ends_the_run_in_good_order(cli, on_server, nodes):
    command = ["generate", *on_server, "--groups", 10**6, *ON_RAY, "--set", "ray.workers=1"]
    process = start(*command, "--set", "policy.requests_per_minute=600", "--out", "run")
    wait_until(lambda: stored("SELECT count(*) FROM rollouts"))
    process.send_signal(signal.SIGTERM)
    errors = process.communicate(timeout=30)[1]
    assert process.returncode == 1 and "Stopped" in errors and "Traceback" not in errors
    assert read("run")
    assert_nothing_is_left(nodes)


def test_with_no_worker_the_run_stops_and_says_what_one_needs(cli, on_server):
    fields = settings(**{"ray.gpus": 8, "ray.wait_s": 1})
    message = cli("generate", *on_server, *fields, *ON_RAY, "--out", "run", code=1).message
    assert "no worker for 1 s" in message and "1 CPU and 8 GPU" in message
    cli("generate", *on_server, "--groups", 2, "--ray", "off", "--out", "run")


def test_what_a_node_lacks_is_named(cli, on_server):
    Path("needs.py").write_text(
        "from pathlib import Path\nfrom rollmill import Environment, Task\n"
        "TEXT = Path(__file__).with_name('words.txt').read_text()\n"
        "class Needs(Environment):\n    def task(self, key):\n        return Task(TEXT)\n"
    )
    Path("words.txt").write_text("Hello")
    Path("recipe.yaml").write_text("env: needs.py\nray: {workers: 1}")
    message = cli("generate", "recipe.yaml", *on_server[1:], *ON_RAY, code=2).message
    assert "The worker on" in message and "words.txt" in message


def test_an_address_with_no_cluster_is_refused_at_once(cli, on_server):
    message = cli("generate", *on_server, "--ray", "127.0.0.1:6380", code=2).message
    assert "Cannot join the Ray cluster at 127.0.0.1:6380" in message
