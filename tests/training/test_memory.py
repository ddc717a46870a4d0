"""The memory that is estimated from a config, against that of real tensors."""

import gc
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.models.memory import serving_memory
from rollmill.pipeline.models.micro_batches import MicroBatch
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.training.distributed import ProcessGroup
from rollmill.pipeline.training.examples import Example
from rollmill.pipeline.training.memory import Workload, training_memory
from rollmill.pipeline.training.networks import meta_policy
from rollmill.pipeline.training.train_state import TrainState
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


def most_allocated_by(work, trace):
    gc.collect()  # or older tensors would be freed meanwhile
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    profile.export_chrome_trace(str(trace))
    events = [e for e in json.loads(trace.read_text())["traceEvents"] if e["name"] == "[memory]"]
    events.sort(key=lambda event: event["ts"])
    return torch.tensor([event["args"]["Bytes"] for event in events]).cumsum(0).max().item()


@pytest.mark.parametrize(
    ("weights", "dtype", "recomputes"),
    [
        ("lora", "bfloat16", False),
        ("lora", "bfloat16", True),
        ("all", "bfloat16", False),
        ("all", "float32", True),
    ],
)
def test_a_training_takes_more_than_was_estimated_but_not_double(
    model, tmp_path, weights, dtype, recomputes
):
    settings = TrainSettings(
        weights=weights, dtype=dtype, gradient_checkpointing=recomputes, micro_batch_tokens=TOKENS
    )
    start = Policy.of(0, model.revision, None)
    job = SimpleNamespace(
        base=model, start=start, settings=settings, seed=0, checkpoint_folder=Path(model.name)
    )
    state = TrainState(job, ProcessGroup("cpu"))
    batch = MicroBatch([Example([1], [2] * TOKENS, [True] * TOKENS)], tree_budget=TOKENS)

    def two_updates():
        for passes in (1, 2):
            for _ in range(passes):
                state.model(batch)[0].mean().backward()
            state.step(1e-5, 0)

    network, compute_dtype = meta_policy(model, start, settings)
    estimated = training_memory(network, settings, Workload(TOKENS, 2, repeats=True), compute_dtype)
    assert estimated.weights == sum(weight.nbytes for weight in state.model.parameters())
    assert estimated.gradients == sum(weight.nbytes for weight in state.parameters.values())
    peak = estimated.weights + most_allocated_by(two_updates, tmp_path / "trace.json")
    assert 0.5 < estimated.total / peak <= 1


def test_serving_takes_the_weights_and_the_cache_of_one_sequence(model):
    network = load_plain(model.name)
    cache = network(torch.ones(1, TOKENS, dtype=torch.long), use_cache=True).past_key_values
    estimated = serving_memory(model, dtype="float32", tokens=TOKENS)
    assert estimated.weights == sum(weight.nbytes for weight in network.parameters())
    assert estimated.cache == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
