import copy

import peft
import pytest
import torch

from rollmill.pipeline.models.fused_lora import fuse_lora


def adapted(dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.Linear(40, 8)).to(dtype)
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0", "1"], **options)
    model = peft.get_peft_model(network, config).eval()
    for weight in trained(model):
        torch.nn.init.normal_(weight, std=0.2)
    fuse_lora(fused := copy.deepcopy(model))
    return fused, model, torch.randn(2, 5, 24, dtype=dtype)


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def test_values_and_gradients_are_those_of_peft_without_its_float32_copies():
    fused, plain, inputs = adapted(lora_dropout=0.5)
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t.dtype) or t, lambda t: t):
        ours = fused(inputs)
    results = [
        (output.float(), *torch.autograd.grad(output.square().sum(), trained(model)))
        for output, model in ((ours, fused), (plain(inputs), plain))
    ]
    assert saved == {torch.bfloat16}
    for own, expected in zip(*results, strict=True):
        assert own.dtype == torch.float32 and (own - expected).norm() < 0.02 * expected.norm()
    with fused.disable_adapter(), plain.disable_adapter():
        assert fused(inputs).equal(plain(inputs))


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"lora_bias": True}, {"dtype": torch.float16}, {"dtype": torch.float32}],
)
def test_other_layers_are_left_to_peft(options):
    fused, plain, inputs = adapted(**options)
    assert fused(inputs).equal(plain(inputs))
