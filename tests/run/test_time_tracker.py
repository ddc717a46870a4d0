"""What a run records of its devices' time, and of the tokens that it computed again."""

import itertools
import json
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

import rollmill
from rollmill.pipeline.engines.base import EngineLoad
from rollmill.pipeline.engines.vllm import metrics
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.rollouts.activity import Activity
from rollmill.pipeline.run import time_tracker, train
from rollmill.pipeline.run.time_tracker import TimeSheet, TimeTracker
from rollmill.pipeline.training.job import TrainingEvent
from support import rounds
from support.runs import read, snapshot
from support.simulated_vllm import server as server_module
from support.simulated_vllm import task
from support.simulated_vllm.machine import fake_gpus
from support.simulated_vllm.replies import Lengths
from support.simulated_vllm.scheduler import Scheduler
from support.simulated_vllm.server import SimulatedVllm
from support.simulated_vllm.serving import serving_in_thread

POLICY, SECOND = "policy server 1: policy", "policy server 2: policy"
JUDGE, TRAINER = "judge server: judge", "CPU: trainer"


def engine(**settings):
    own = SimpleNamespace(settings=EngineSettings(model="m", engine="vllm", **settings), counts={})
    own.now = EngineLoad()
    own.load = lambda: own.now
    return own


def states_after(*moments):
    """Each device's state in the last of these seconds."""
    engines = {
        "policy": engine(base_url=["http://one", "http://two"]),
        "judge": engine(base_url="http://three"),
    }
    activity, sheet = Activity(), TimeSheet()
    activity.place(engines, TrainSettings(device="cpu"))
    for moment in moments:
        engines["policy"].now = EngineLoad(
            moment.get("policy", ()), moment.get("queued", 0), moment.get("held", 0)
        )
        engines["judge"].now = EngineLoad([moment.get("judge", 0)])
        sheet.seconds.clear()
        with activity.doing(moment.get("doing", "scoring"), moment.get("replies", 0)):
            sheet.add(1, [activity.snapshot()], waits_for_disk=moment.get("disk", False))
    assert sum(sheet.seconds.values()) == 4
    return {device: state for (device, state), seconds in sheet.seconds.items() if seconds}


def doing(work, replies=1, **more):
    return {"doing": work, "replies": replies, **more}


FULL = {"policy": [64, 64]}


@pytest.mark.parametrize(
    ("moment", "expected"),
    [
        (FULL, {POLICY: "sampling", JUDGE: "waiting/sampling", TRAINER: "waiting/sampling"}),
        ({"policy": [17, 16]}, {POLICY: "sampling", SECOND: "sampling/last_replies"}),
        ({"policy": [3, 0]}, {SECOND: "waiting/last_replies", TRAINER: "waiting/sampling"}),
        ({"policy": [9, 9], "queued": 16}, {POLICY: "sampling"}),  # long replies fill its cache
        ({"policy": [2, 0], "held": 60}, {POLICY: "sampling/rate_limit"}),
        (doing("training"), {POLICY: "waiting/training", TRAINER: "training"}),
        (doing("training", **FULL), {POLICY: "sampling", TRAINER: "training"}),
        (doing("loading policy"), {POLICY: "loading", TRAINER: "waiting/loading"}),
        (doing("loading policy", **FULL), {POLICY: "sampling"}),
        (doing("scoring", 200, policy=[4, 0]), {POLICY: "sampling/scoring"}),
        (doing("scoring", 200, judge=8), {POLICY: "waiting/judge", JUDGE: "sampling"}),
        (doing("scoring", 200, **FULL), {POLICY: "sampling"}),
        (doing("environment", 9), {POLICY: "waiting/environment"}),
        (doing("evaluation", **FULL), {POLICY: "sampling/evaluation"}),
        ({"disk": True}, {POLICY: "waiting/disk", TRAINER: "waiting/disk"}),
        ({}, {POLICY: "waiting/other"}),
    ],
)
def test_a_moment_is_given_to_one_state_and_its_cause(moment, expected):
    assert expected.items() <= states_after(FULL, moment).items()


def test_the_first_load_is_told_from_those_between_rounds():
    states = states_after(doing("loading policy"))
    assert (states[POLICY], states[TRAINER]) == ("loading/start", "waiting/start")


def test_every_gpu_has_the_whole_time_and_a_worker_its_own(tmp_path):
    engines = {"policy": engine(server={"gpus": ["0,1", "2"]}), "judge": engine()}
    driver, worker, sheet = Activity(), Activity(), TimeSheet()
    sheet.add(5, [driver.snapshot()], waits_for_disk=False)
    with fake_gpus(tmp_path, 4):
        driver.place(engines, TrainSettings(devices=[2, 3]))
        worker.place({"judge": engines["judge"]})
    engines["policy"].now = EngineLoad([8, 8])
    with driver.doing("training"):
        snapshots = [driver.snapshot(), worker.snapshot().of_worker(1, is_loading=True)]
        sheet.add(2, snapshots, waits_for_disk=False)
    worked = {key: seconds for key, seconds in sheet.seconds.items() if key[1] != "waiting/start"}
    assert worked == {
        ("GPU 0: policy, judge", "sampling"): 2,
        ("GPU 1: policy", "sampling"): 2,
        ("GPU 2: policy, trainer", "sampling"): 1,
        ("GPU 2: policy, trainer", "training"): 1,
        ("GPU 3: trainer", "training"): 2,
        ("worker 1 GPU 0: judge", "loading/start"): 2,
    }
    assert sum(sheet.seconds.values()) == 4 * 7 + 2


def test_records_come_at_intervals_so_that_a_kill_loses_little(monkeypatch):
    policy, activity, records = engine(base_url="http://one"), Activity(), []
    activity.place({"policy": policy})
    policy.now, clock, has_ended = EngineLoad([1]), SimpleNamespace(now=0), threading.Event()
    monkeypatch.setattr(time_tracker, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(time_tracker, "TICK_S", 0)

    def a_second_later():
        clock.now = policy.counts["computed_again"] = min(1200, clock.now + 1)
        if clock.now == 1200:
            has_ended.set()
        return activity.snapshot()

    context = SimpleNamespace(
        run_id="run",
        recipe=Recipe(env={"name": "any"}, policy={"model": "m"}),
        activity=SimpleNamespace(snapshot=a_second_later),
        remote_executor=None,
        budget=SimpleNamespace(has_worked=True),
        writer=SimpleNamespace(is_behind=False, commit=lambda own, **_: records.append(own)),
    )
    tracker = TimeTracker(context)
    assert has_ended.wait(60)
    tracker.close()
    stored = 0
    for record in records:
        values = {own.name: own.value for own in record}
        assert values["sampling"] == values["computed_again"] <= min(60, max(2, stored / 10 + 1))
        stored += values["sampling"]
    assert stored == 1200 and len(records) < 70


def test_starts_add_up_and_one_with_nothing_to_do_records_nothing(cli, on_server, server):
    def totals():
        seconds = Counter()
        for row in read("run", "metrics"):
            seconds[row["text"]] += row["value"] if row["stage"] == "time" else 0
        return +seconds

    cli("generate", *on_server, "--groups", 2, "--out", "run")
    first = totals()
    cli("generate", *on_server, "--groups", 4, "--out", "run")
    assert totals() > first and list(first) == ["policy server: policy"]
    assert totals().total() <= 3600 * rollmill.query("run", "spending")["hours"][0]
    assert not any("127.0.0.1" in (row["text"] or "") for row in read("run", "metrics"))
    before = snapshot("run/metrics")
    cli("generate", *on_server, "--groups", 4, "--out", "run")
    assert snapshot("run/metrics") == before


def test_a_round_tells_its_loading_from_its_training(tiny_model, tmp_path, monkeypatch):
    seen = []

    def launch(job, report, *_):
        for phase in ("reading", "proximal pass"):
            report(TrainingEvent(phase, 0, 1))
            seen.append(activity.snapshot().devices["CPU"])

    monkeypatch.setattr(train, "launch", launch)
    fields = {"policy.model": str(tiny_model()), "groups": 2}
    with rounds.opened(tmp_path / "run", fields) as plan:
        activity = plan._context.activity
        rounds.play(plan)
    seen.append(activity.snapshot().devices["CPU"])
    assert {use.roles for use in seen} == {("policy", "trainer")}
    states = [(use.is_loading, use.is_training) for use in seen]
    assert states == [(True, False), (True, True), (False, False)]


def computed_again(cli, model, *arguments):
    """With the lengths of the prompt and of the reply so far, at each later segment."""
    recipe = {"env": {"name": task.__file__}, "groups": 3, "policy": {"segment_tokens": 25}}
    recipe["sampling"] = {"group_size": 1, "max_tokens": 90}
    Path("recipe.yaml").write_text(json.dumps(recipe))
    cli("generate", "recipe.yaml", "--model", model, *arguments, "--out", "run")
    later = [
        (row["prompt_tokens"], done)
        for row in read("run")
        for done in range(25, row["completion_tokens"], 25)
    ]
    assert later
    [row] = rollmill.query("run", "tokens").filter(outcome="computed_again").to_dicts()
    return row, later


@pytest.fixture
def on_simulator(cli, tiny_model):
    def run(scheduler, **options):
        lengths = Lengths(median=70, longest=90)
        simulated = SimulatedVllm(tiny_model(), scheduler, lengths=lengths, speedup=1e4, **options)
        with serving_in_thread(simulated) as url:
            return computed_again(cli, tiny_model(), "--engine", "vllm", "--base-url", url)

    return run


@pytest.mark.parametrize("caches", [True, False])
def test_tokens_computed_again_are_the_servers_true_count(on_simulator, caches):
    """In blocks of 32, which the prompts do not share and the segments do not fill."""
    scheduler = Scheduler(block_size=32, prefix_caching=caches)
    row, _ = on_simulator(scheduler, prompt_tokens_details=True)
    assert (row["tokens"], row["note"]) == (scheduler.counters.again.total(), None)
    assert row["tokens"] > 0


def test_a_server_that_tells_less_gives_a_lower_bound(on_simulator):
    scheduler = Scheduler(prefix_caching=False)
    row, later = on_simulator(scheduler)
    assert row["tokens"] == sum(done - 1 for _, done in later) < scheduler.counters.again.total()
    assert row["note"].startswith("at least")


def test_only_the_preemptions_during_the_run_count(on_simulator, monkeypatch):
    scheduler, polls, text = Scheduler(), itertools.count(), server_module.metrics_text

    def preempts_twice(*arguments):
        scheduler.counters.preemptions = 5 + 2 * bool(next(polls))
        return text(*arguments)

    monkeypatch.setattr(server_module, "metrics_text", preempts_twice)
    monkeypatch.setattr(metrics, "POLL_INTERVAL_S", 0)
    row, _ = on_simulator(scheduler, prompt_tokens_details=True)
    assert row["note"].endswith("preemptions (2)")


def test_the_embedded_engine_computes_all_again_for_each_segment(cli, tiny_model):
    row, later = computed_again(cli, tiny_model(), "--set", "policy.concurrency=1")
    assert (row["tokens"], row["note"]) == (sum(prompt + done - 1 for prompt, done in later), None)
