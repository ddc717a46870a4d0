import peft
import pytest
import torch

from rollmill.pipeline.training.fused_lora import fuse_lora_layers
from support.tiny_models import load_plain, plain_logprobs, with_biases


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({}, True),
        ({"use_rslora": True, "alpha_pattern": {"q_proj": 1}}, True),
        ({"use_dora": True}, False),
        ({"bias": "all"}, False),
    ],
)
def test_values_and_gradients_are_those_of_peft(tiny_model, either_cpu, options, is_fused):
    torch.manual_seed(0)
    network = with_biases(load_plain(tiny_model()))
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(network, config).eval()
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def results():
        values = plain_logprobs(model, [1, 2, 3], [4, 5, 6])
        return values, torch.autograd.grad(values.mean(), learning)

    expected = results()
    fuse_lora_layers(network)
    assert ("forward" in vars(network.model.layers[0].mlp.up_proj)) == is_fused
    torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)
