import json
from pathlib import Path

import pytest
import torch

from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.store import lock
from rollmill.pipeline.training import checkpoints
from rollmill.pipeline.training.logprob_store import LogprobStore
from rollmill.pipeline.training.train_state import TrainState
from support.runs import read
from support.training import settings, stale_rows, steps_of, weights_of, write_rows

LONG = settings(batch_size=4, epochs=3, schedule="cosine", warmup_steps=2, learning_rate=0.003)
ALWAYS = settings(checkpoint_every_s=0)


@pytest.fixture(autouse=True)
def data(cli, tiny_model):
    rows = stale_rows(tiny_model(), groups=4)
    write_rows("data/a.parquet", rows[:8])
    write_rows("data/b.parquet", rows[8:])


def saved(run):
    return sorted(path.name for path in Path(run).glob("checkpoints/step-*"))


def assert_identical(one, other):
    torch.testing.assert_close(weights_of(one), weights_of(other), atol=0, rtol=0)
    assert steps_of(one) == steps_of(other)
    stored = [
        sorted((m["step"], m["name"], m["value"]) for m in read(run, "metrics") if m["step"])
        for run in (one, other)
    ]
    assert stored[0] == stored[1] and not Path(other, "checkpoints").exists()


@pytest.mark.parametrize(
    "fields", [{"kl_weight": 0.1}, {"algo": "dpo"}, {"algo": "sft", "weights": "all", "epochs": 9}]
)
def test_a_training_stopped_twice_ends_with_the_same_weights(cli, interrupted, fields):
    command = ["train", "data", *LONG, *settings(**fields), "--out"]
    cli(*command, "unbroken")
    interrupted(TrainState, "step", 4, *command, "broken", *ALWAYS)
    assert saved("broken") == ["step-00000002", "step-00000003"]
    assert len(cli("query", "broken", "updates", "--format", "json").json()) == 3
    interrupted(checkpoints, "publish", 2, *command, "broken", *settings(keep_checkpoints=1))
    assert saved("broken") == ["step-00000004"]  # the half-written one is not among them
    said = cli(*command, "broken", *settings(checkpoint_every_s=600)).err
    assert "Going on" in said and "after update 4" in said
    assert_identical("unbroken", "broken")


def test_a_resume_ignores_what_its_run_has_sampled_since(cli, sample, interrupted):
    sample(out="growing")
    command = ["train", "growing", *LONG, "--out"]
    cli(*command, "unbroken")
    interrupted(TrainState, "step", 3, *command, "broken", *ALWAYS)
    sample("--groups", 24, out="growing")
    cli(*command, "broken")
    assert_identical("unbroken", "broken")


@pytest.mark.parametrize("is_first_releases", [False, True])
def test_a_checkpoint_outlasts_a_change_of_defaults(
    cli, interrupted, monkeypatch, is_first_releases
):
    def noted(job, real=checkpoints.resume_or_start):
        jobs.append(job)
        return real(job)

    jobs, own = [], {"batch_size": 8, "learning_rate": 0.003}
    monkeypatch.setattr(checkpoints, "resume_or_start", noted)
    command = ["train", "data", *settings(**own), *ALWAYS, "--out", "run"]
    interrupted(TrainState, "step", 2, *command)
    if is_first_releases:
        [job], file = jobs, Path("run/checkpoints/job.json")
        names = [file.name for file in job.files]
        fingerprint = stable_hash(names, job.start.policy_id, job.seed, job.oldest_version, own)
        file.write_text(
            json.dumps({"round": job.round, "fingerprint": fingerprint, "files": names})
        )
    monkeypatch.setattr(TrainSettings.model_fields["max_grad_norm"], "default", 0.5)
    try:
        TrainSettings.model_rebuild(force=True)
        assert TrainSettings().max_grad_norm == 0.5
        assert "after update 1" in cli(*command).err
    finally:
        monkeypatch.undo()
        TrainSettings.model_rebuild(force=True)


def test_weights_that_are_not_numbers_reach_no_checkpoint(cli):
    wild = settings(learning_rate=1e20, weight_decay=1e30, warmup_steps=0)
    assert (
        "not a number" in cli("train", "data", "--out", "t", *LONG, *ALWAYS, *wild, code=1).message
    )
    assert not Path("t").exists()


def test_checkpoints_may_lie_on_another_disk_and_a_full_one_is_named(cli, interrupted, monkeypatch):
    command = ["train", "data", *LONG, *ALWAYS, "--out"]
    cli(*command, "unbroken")
    interrupted(TrainState, "step", 2, *command, "run")
    Path("run/checkpoints").symlink_to(Path("run/checkpoints").rename("scratch").absolute())
    with monkeypatch.context() as patch:
        patch.setattr(
            torch, "save", lambda content, path, save=torch.save: save(content, "/dev/full")
        )
        assert "If the disk is full" in cli(*command, "run", code=1).message
    cli(*command, "run")
    assert steps_of("run") == steps_of("unbroken") and not list(Path("scratch").iterdir())


def test_ctrl_c_keeps_a_long_reference_pass(cli, interrupted, monkeypatch):
    monkeypatch.setattr(lock, "_QUICKLY_REDONE_BYTES", 0)
    command = ["train", "data", "--algo", "dpo", "--out", "run"]
    interrupted(TrainState, "step", 1, *command)
    monkeypatch.setattr(LogprobStore, "add", lambda _, kind, entries: added.extend(entries))
    added = []
    cli(*command)
    assert not added
