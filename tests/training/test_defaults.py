import json
from pathlib import Path

import pytest

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.store.run_settings import Invocation, describe, resolve
from rollmill.pipeline.training import checkpoints, example_loader
from rollmill.pipeline.training.train_state import TrainState
from support.paths import FIXTURES
from support.training import settings, stale_rows, steps_of, write_rows


@pytest.mark.parametrize(
    ("fields", "hidden_size", "rate", "batch"),
    [
        ({}, 576, 2e-4, 64),
        ({}, 64, 2e-4, 64),
        ({}, 2560, 4.5e-5, 64),
        ({"algo": "distill"}, 1152, 1e-4, 64),
        ({"weights": "all"}, 2560, 2.25e-6, 64),
        ({"algo": "sft"}, 2560, 1e-5, 256),
        ({"algo": "dpo"}, 576, 1e-5, 256),
        ({"learning_rate": 3e-3, "batch_size": 8}, 2560, 3e-3, 8),
    ],
)
def test_the_rate_and_batch_go_by_algorithm_weights_and_width(fields, hidden_size, rate, batch):
    own = TrainSettings(**fields)
    assert (own.peak_rate(hidden_size), own.rollouts_per_update) == (pytest.approx(rate), batch)


@pytest.mark.parametrize(
    ("algo", "batch", "sizes", "rate"),
    [("grpo", 12, [12, 8, 8], 2e-4), ("grpo", 64, [28], 2e-4), ("dpo", 12, [12, 2], 1e-5)],
)
def test_grpo_leaves_no_group_alone_in_its_last_update(cli, tiny_model, algo, batch, sizes, rate):
    write_rows("data/rows.parquet", stale_rows(tiny_model(), groups=7))
    cli("train", "data", "--out", "run", *settings(algo=algo, batch_size=batch))
    assert [step["rollouts"] for step in steps_of("run")] == sizes
    assert {step["learning_rate"] for step in steps_of("run")} == {rate}


def test_a_checkpoint_from_before_even_ends_trains_each_group_once(cli, tiny_model, monkeypatch):
    def commit_and_stop(checkpoint, keep):
        commit(checkpoint, keep)
        raise RollmillError("stopped")

    write_rows("data/rows.parquet", stale_rows(tiny_model(), groups=4))
    command = "train", "data", "--out", "run", *settings(batch_size=12, checkpoint_every_s=0)
    commit = checkpoints.commit
    with monkeypatch.context() as earlier:
        earlier.setattr(example_loader, "_with_even_end", lambda batches: batches)
        earlier.setattr(checkpoints, "commit", commit_and_stop)
        cli(*command, code=1)
    [file] = Path("run/checkpoints").glob("step-*/position.json")
    position = json.loads(file.read_text())
    del position["even_end"]
    file.write_text(json.dumps(position))
    cli(*command)
    assert [step["rollouts"] for step in steps_of("run")] == [12, 4]


def test_a_training_keeps_the_defaults_that_a_later_release_computes_otherwise(
    cli, tiny_model, interrupted, monkeypatch
):
    write_rows("data/rows.parquet", stale_rows(tiny_model(), groups=4))
    command = "train", "data", "--out", "run", *settings(checkpoint_every_s=0)

    def release(rate, batch):
        monkeypatch.setattr(TrainSettings, "peak_rate", lambda own, _: own.learning_rate or rate)
        per_update = property(lambda own: own.batch_size or batch)
        monkeypatch.setattr(TrainSettings, "rollouts_per_update", per_update)

    release(1e-3, 4)
    interrupted(TrainState, "step", 2, *command)
    release(5e-3, 8)
    assert "after update 1" in cli(*command).err
    assert [(own["learning_rate"], own["rollouts"]) for own in steps_of("run")] == [(1e-3, 4)] * 4


def test_a_run_begun_with_the_first_defaults_keeps_them():
    stored = json.loads(Path(FIXTURES, "first-release/splits/run.json").read_text())
    given = Invocation("generate", str(FIXTURES / "first-release/splits.yaml"))
    for _ in range(2):
        invocation, recipe = resolve(given, stored)
        assert (recipe.train.learning_rate, recipe.train.batch_size) == (1e-5, 256)
        stored = describe(invocation, recipe, {}, stored)


def test_a_run_keeps_the_rate_that_a_built_in_recipe_no_longer_states(tmp_path):
    (file := tmp_path / "own.yaml").write_text("extends: letter-counting")
    invocation, recipe = resolve(Invocation("run", str(file)), None)
    stored = describe(invocation, recipe, {"adapter_hash": None}, None)
    stored["recipe"]["train"]["learning_rate"] = 3e-4
    del stored["recipe"]["train"]["loss"], stored["inherited"]  # as before the defaults changed
    assert resolve(invocation, stored)[1].train.learning_rate == 3e-4
