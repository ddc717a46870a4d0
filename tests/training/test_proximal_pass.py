"""A round on the embedded engine saves the proximal pass only where that changes nothing."""

import logging

import pytest

from rollmill.pipeline.training import trainer
from support.rounds import opened
from support.training import steps_of

SEVERAL_UPDATES = {"groups": 6, "train.batch_size": 8, "train.learning_rate": 0.01}


@pytest.fixture
def has_pass(counter, tmp_path, caplog):
    """Whether the last round had one."""

    def run(name, fields):
        caplog.set_level(logging.INFO, "rollmill")
        with opened(
            tmp_path / name, {"policy.model": str(counter)} | SEVERAL_UPDATES | fields
        ) as plan:
            for number in plan.unfinished():
                caplog.clear()
                plan.sample_ahead(number)
                plan.generate(number)
                assert len(plan.train(number).steps) > 1
        return "proximal pass" in caplog.text

    return run


def test_the_updates_are_the_same_without_it(has_pass, tmp_path, monkeypatch):
    fields = {"train.epochs": 2, "sampling.temperature": 0.8}
    assert not has_pass("without", fields)
    monkeypatch.setattr(trainer._Trainer, "_sampler_is_proximal", lambda _: False)
    assert has_pass("with", fields)
    without, with_it = steps_of(tmp_path / "without"), steps_of(tmp_path / "with")
    assert max(step["clipped_share"] for step in with_it) > 0
    for name in ("loss", "grad_norm", "clipped_share"):
        expected = pytest.approx([step[name] for step in with_it], rel=1e-2, abs=1e-4)
        assert [step[name] for step in without] == expected
    assert without[0]["logprob_gap"] < 1e-4 and "logprob_gap" not in without[1]


@pytest.mark.parametrize(
    "fields",
    [
        {"max_staleness": 1, "rounds": 2},
        {"policy.dtype": "bfloat16"},
        {"train.dtype": "bfloat16"},
        {"train.assume_on_policy": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_it_stays_where_the_samplers_values_are_not_the_trainers(has_pass, fields):
    assert has_pass("run", fields)
