import pytest
import torch

from rollmill.pipeline.models.products import prefers_onednn, use_onednn_in_training
from support.tiny_models import load_plain, plain_logprobs, with_biases


@pytest.mark.parametrize("learns", ["", "bias", "embed_tokens"])
def test_values_and_gradients_are_those_of_plain_layers(tiny_model, either_cpu, learns):
    network = with_biases(load_plain(tiny_model()))
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(learns in name)
    learning = [parameter for parameter in network.parameters() if parameter.requires_grad]

    def results():
        values = plain_logprobs(network, [1, 2, 3], [4, 5, 6])
        return values, torch.autograd.grad(values.mean(), learning)

    expected = results()
    use_onednn_in_training(network)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = results()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert any("mkldnn" in event.name for event in profile.events()) == prefers_onednn()


def test_intels_processors_stay_with_mkl(either_cpu, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"cpu_name": "Intel Xeon Gold 6248"})
    assert not prefers_onednn()
