"""A model and optimizer that stay in memory between rounds."""

import gc
import weakref

import pytest
import torch

from rollmill.pipeline.training import networks
from rollmill.pipeline.training.train_state import TrainState
from support.rounds import opened, play
from support.training import steps_of, weights_of


@pytest.fixture
def loaded(monkeypatch):
    """A weak reference to each network that the trainer loads."""
    found, load = [], networks.load_network

    def watched(*arguments):
        found.append(weakref.ref(network := load(*arguments)))
        return network

    monkeypatch.setattr(networks, "load_network", watched)
    return found


@pytest.fixture
def fields(cli, counter):
    slowly = {"train.batch_size": 16, "train.learning_rate": 3e-4}  # so that groups stay mixed
    return {"policy.model": str(counter), "rounds": 3, "groups": 4} | slowly


def test_a_cached_state_makes_the_policies_of_a_run_that_resumes_each_round(fields, loaded):
    with opened("kept", fields) as plan:
        play(plan)
    assert len(loaded) == 1 and loaded[0]() is None
    for number in range(3):
        with opened("resumed", fields) as plan:
            play(plan, [number])
    assert len(loaded) == 4
    torch.testing.assert_close(weights_of("kept", 3), weights_of("resumed", 3), atol=1e-5, rtol=0)
    for kept, resumed in zip(steps_of("kept", 3), steps_of("resumed", 3), strict=True):
        assert kept == pytest.approx(resumed, abs=1e-4)


@pytest.mark.parametrize(
    "own", [{"take_turns": True}, {"train.kl_weight": 0.1}, {"train.weights": "all"}]
)
def test_nothing_is_cached_where_the_memory_is_needed(fields, loaded, own):
    with opened("run", fields | own) as plan:
        play(plan, [0])
        assert loaded and not any(network() for network in loaded)


def test_a_training_that_failed_halfway_is_not_reused(fields, loaded, monkeypatch):
    with opened("whole", fields) as plan:
        play(plan, [0, 1])
    with opened("broken", fields) as plan:
        play(plan, [0])
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(TrainState, "write_policy", lambda *_: 1 / 0)
            play(plan, [1])
        gc.collect()
        assert not any(network() for network in loaded)
        play(plan, [1])
    torch.testing.assert_close(weights_of("broken", 2), weights_of("whole", 2), atol=1e-5, rtol=0)
