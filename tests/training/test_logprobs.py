import pytest
import torch

from rollmill.pipeline.training import logprobs
from rollmill.pipeline.training.examples import Example
from rollmill.pipeline.training.logprobs import Scorer
from rollmill.pipeline.training.micro_batches import micro_batches
from support.tiny_models import ARCHITECTURES, load_plain, plain_logprobs

UNITS = [
    (Example([*range(1, 12), *own], reply, [True] * len(reply), temperature),)
    for own, temperature in (([20], 1.0), ([21, 22], 1.0), ([20], 0.7))
    for reply in ([5, 6, 7], [5, 6, 7], [5, 9], [8])
]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("budget", [1, 30, 1000])
def test_trees_and_chunks_give_the_plain_values_and_gradients(
    tiny_model, monkeypatch, architecture, budget
):
    monkeypatch.setattr(logprobs, "_LOGITS_AT_ONCE", 1000)  # three positions at a time
    network = load_plain(tiny_model(architecture))
    scorer, widths = Scorer(network), []
    batches = list(micro_batches(UNITS, budget, trees=scorer.takes_trees))
    expected = [
        plain_logprobs(network, e.prompt, e.completion, e.temperature)
        for batch in batches
        for e in batch.examples
    ]
    head = network.get_output_embeddings()
    head.register_forward_hook(lambda *call: widths.append(call[-1].shape[:-1].numel()))
    values = [scorer(batch)[0] for batch in batches]

    assert len(expected) == len(UNITS)
    torch.testing.assert_close(torch.cat(values), torch.cat(expected), atol=1e-4, rtol=0)
    ours, plain = (
        torch.autograd.grad(torch.cat(parts).mean(), list(network.parameters()))
        for parts in (values, expected)
    )
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-3)
    assert max(widths) == 3  # the full logits never existed


@pytest.mark.parametrize(("trees", "passes"), [(True, 2), (False, 6)])
def test_a_micro_batch_fills_its_budget_and_stays_within_it(tiny_model, trees, passes):
    network = load_plain(tiny_model())
    batches = list(micro_batches(UNITS, 30, trees=trees))
    assert max(batch.inputs(network)[0]["input_ids"].numel() for batch in batches) <= 30
    assert len(batches) == passes
