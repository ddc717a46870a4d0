"""`rollmill run`, with no Prefect server started first."""

import json
from pathlib import Path

import psutil
import pytest

from support.runs import groups_of, read, start, wait_until
from support.tiny_models import largest_logprob_gap, load_plain

pytestmark = pytest.mark.slow

SMALL = """
extends: quickstart
env: {thinking: optional}
sampling: {prefill: <answer>, max_tokens: 4}
groups: 12
rounds: 2
warm_start: {demonstrations: 32}
filter: {min_pass_rate: 0, max_pass_rate: 1}
train: {learning_rate: 0.0003}
evaluation: {tasks: 30, every: 25}
"""


def test_rounds_survive_a_kill_and_each_samples_from_the_policy_before(cli, counter):
    Path("small.yaml").write_text(SMALL)
    command = ["run", "small.yaml", "--model", counter, "--out", "run"]
    process = start(*command, "--rounds", 50)
    wait_until(lambda: Path("run/policies/0002").exists() or process.poll() is not None)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    assert children and not psutil.wait_procs(children, timeout=30)[1]

    summary = cli(*command, "--rounds", 5).out
    for words in ("start", "warm start (SFT)", "rounds 1-5 (GRPO)", "best constant answer"):
        assert words in summary
    rows = read("run")
    groups = groups_of(rows)
    assert sorted(group[0]["task_index"] for group in groups) == list(range(32 + 5 * 12))
    worked = [row for row in rows if row["round"] == 0]
    assert [(r["source"], r["correct"], r["kept"]) for r in worked] == [
        ("demonstration", True, False)
    ] * 32

    for number in range(1, 6):
        policy = Path(f"run/policies/{number:04d}")
        policy_id = json.loads((policy / "policy.json").read_text())["policy_id"]
        sampled = [row for row in rows if row["round"] == number]
        assert {(r["version_start"], r["version_end"], r["policy_id"]) for r in sampled} == {
            (number, number, policy_id)
        }
        assert largest_logprob_gap(load_plain(counter, policy), sampled) < 1e-3
    assert largest_logprob_gap(load_plain(counter), sampled) > 0.01

    curve = cli("query", "run", "learning_curve", "--format", "json").json()
    assert [(point["version"], point["tasks"]) for point in curve] == [(0, 30), (1, 30), (6, 30)]
    training = cli("query", "run", "training", "--format", "json").json()
    assert [row["algo"] for row in training] == ["sft"] + ["grpo"] * 5
    texts = [
        {json.loads(r["metadata"])["text"] for r in read("run", t)} for t in ("rollouts", "evals")
    ]
    assert not texts[0] & texts[1]

    again = cli("evaluate", "small.yaml", "--policy", "run", "--json").json()
    assert round(again["accuracy"], 4) == curve[-1]["accuracy"]


def test_a_fault_inside_the_flow_is_one_message(tmp_path):
    process = start("run", "quickstart", "--model", "./nowhere", "--out", "run", cwd=tmp_path)
    errors = process.communicate(timeout=200)[1]
    assert process.returncode == 2 and not (tmp_path / "run").exists()
    assert errors.splitlines() == [
        "Starting a temporary Prefect server",
        "rollmill: There is no model folder ./nowhere.",
    ]
