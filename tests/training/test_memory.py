"""The memory that is foreseen from a config, against that of real tensors."""

import gc
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.models.memory import serving_memory
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.training.examples import Example
from rollmill.pipeline.training.learner import Learner
from rollmill.pipeline.training.memory import Workload, training_memory
from rollmill.pipeline.training.micro_batches import MicroBatch
from rollmill.pipeline.training.networks import policy_outline
from rollmill.pipeline.training.team import Team
from support.tiny_models import load_plain

TOKENS = 64


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """In Qwen3-4B's proportions."""
    sizes = {"hidden_size": 80, "intermediate_size": 304, "num_hidden_layers": 6, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(vocab_size=256, **sizes, **heads)
    transformers.Qwen3ForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("deep"))
    return resolve_model(str(folder), None)


def most_allocated_by(work):
    gc.collect()  # or older tensors would be freed meanwhile
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [own for own in profile.profiler.kineto_results.events() if own.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in events]).cumsum(0).max().item()


@pytest.mark.parametrize(
    ("weights", "dtype", "recomputes"),
    [
        ("lora", "bfloat16", False),
        ("lora", "bfloat16", True),
        ("all", "bfloat16", False),
        ("all", "float32", True),
    ],
)
def test_a_training_takes_more_than_was_foreseen_but_not_double(model, weights, dtype, recomputes):
    settings = TrainSettings(
        weights=weights, dtype=dtype, gradient_checkpointing=recomputes, micro_batch_tokens=TOKENS
    )
    start = Policy.of(0, model.revision, None)
    job = SimpleNamespace(
        base=model, start=start, settings=settings, seed=0, checkpoint_folder=Path(model.name)
    )
    learner = Learner(job, Team("cpu"))
    batch = MicroBatch([Example([1], [2] * TOKENS, [True] * TOKENS)], tree_budget=TOKENS)

    def two_updates():
        for passes in (1, 2):
            for _ in range(passes):
                learner.spread(batch)[0].mean().backward()
            learner.step(1e-5, 0)

    outline, compute_in = policy_outline(model, start, settings)
    foreseen = training_memory(outline, settings, Workload(TOKENS, 2, repeats=True), compute_in)
    assert foreseen.weights == sum(weight.nbytes for weight in learner.scorer.parameters())
    assert foreseen.gradients == sum(weight.nbytes for weight in learner.parameters.values())
    assert 0.5 < foreseen.total / (foreseen.weights + most_allocated_by(two_updates)) <= 1


def test_serving_takes_the_weights_and_the_cache_of_one_sequence(model):
    network = load_plain(model.name)
    cache = network(torch.ones(1, TOKENS, dtype=torch.long), use_cache=True).past_key_values
    foreseen = serving_memory(model, dtype="float32", tokens=TOKENS)
    assert foreseen.weights == sum(weight.nbytes for weight in network.parameters())
    assert foreseen.cache == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
