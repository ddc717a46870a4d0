"""Rounds on a real vLLM that rollmill starts. `make test-vllm` runs this."""

import json
from pathlib import Path

import psutil
import pytest

from support.runs import SMALL_MODEL, groups_of, read, start, wait_until
from support.tiny_models import largest_logprob_gap, load_plain

pytestmark = pytest.mark.vllm

RECIPE = """
extends: quickstart
rounds: 2
keep: 2
groups: 64
policy:
  engine: vllm
  dtype: float32
  server:
    args: [--max-model-len, 1024, --enforce-eager]
    env: {VLLM_CPU_KVCACHE_SPACE: 2}
env: {thinking: optional}
sampling: {temperature: 0.8, prefill: <answer>, max_tokens: 8}
filter: {min_pass_rate: 0, max_pass_rate: 1}
warm_start: {demonstrations: 0}
train: {learning_rate: 0.0003, dtype: float32}
evaluation: {tasks: 8}
"""


def finished_run(tmp_path, *arguments):
    (tmp_path / "vllm.yaml").write_text(RECIPE)
    run = tmp_path / "run"
    process = start(
        "run", "vllm.yaml", "--out", run, *arguments, cwd=tmp_path, stdout=None, stderr=None
    )
    try:
        wait_until(lambda: (run / "policies/0001").exists() or process.poll() is not None, 1200)
        assert process.poll() is None
        children = psutil.Process(process.pid).children(recursive=True)
        assert process.wait(1200) == 0
    finally:
        process.kill()
    assert children and not psutil.wait_procs(children, timeout=10)[1]
    assert "/v1/load_lora_adapter" in Path(run, "logs/vllm-0.log").read_text()
    return run


def test_the_second_round_samples_from_the_first_rounds_adapter(tmp_path):
    run = finished_run(tmp_path)
    first, second = ([row for row in read(run) if row["round"] == n] for n in (0, 1))
    for version, rows in enumerate((first, second)):
        assert sum(group[0]["kept"] for group in groups_of(rows)) >= 2
        assert {
            (r["status"], r["engine"], r["logprobs_mode"], r["version_start"]) for r in rows
        } == {("ok", "vllm", "processed", version)}
        assert all(
            (r["finish_reason"] == "stop") == (r["completion_token_ids"][-1] == 2) for r in rows
        )

    base, adapted = load_plain(SMALL_MODEL), load_plain(SMALL_MODEL, run / "policies/0001")
    gaps = [
        largest_logprob_gap(*pair) for pair in ((base, first), (adapted, second), (base, second))
    ]
    print(f"\nLargest gaps: round 0 to base, round 1 to adapter, round 1 to base: {gaps}")
    assert max(gaps[:2]) < 1e-3 and gaps[2] > 0.05


def test_rounds_overlap_at_staleness_1_and_every_version_is_true(tmp_path):
    overlap = ["--rounds", 4, "--max-staleness", 1, "--set", "take_turns=false"]
    # A training must outlast the check of the policy before it, which takes a CPU half a minute.
    overlap += ["--set", "train.epochs=12", "--set", "train.learning_rate=3e-5"]
    run = finished_run(tmp_path, *overlap, "--set", "evaluation.tasks=2")
    assert len(list(run.glob("logs/vllm-*.log"))) == 1  # it was never restarted
    rows = read(run)
    assert {(row["status"], row["version_end"] - row["version_start"]) for row in rows} == {
        ("ok", 0)
    }
    assert {row["round"] - row["version_start"] for row in rows} == {0, 1}

    trainings = []
    for policy in run.glob("policies/*/policy.json"):
        saved = policy.stat().st_mtime
        trainings.append((saved - json.loads(policy.read_text())["seconds"], saved))
    made = [row["created_at"].timestamp() for row in rows]
    assert any(began < moment < ended for moment in made for began, ended in trainings)

    versions = sorted({row["version_start"] for row in rows})
    networks = [load_plain(SMALL_MODEL, v and run / f"policies/{v:04d}") for v in versions]
    assert len(versions) >= 3
    for version in versions:
        own = [row for row in rows if row["version_start"] == version][:48]
        gaps = [largest_logprob_gap(network, own) for network in networks]
        print(f"\nRows of version {version}, largest gap to each version: {gaps}")
        assert gaps.pop(versions.index(version)) < 1e-3 and min(gaps) > 0.01
