from dataclasses import replace

import pytest
import torch
import transformers

from rollmill.pipeline.models import logprobs
from rollmill.pipeline.models.logprobs import LogprobModel
from rollmill.pipeline.models.micro_batches import MicroBatch, micro_batches
from rollmill.pipeline.training.examples import Example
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
    model, widths = LogprobModel(network), []
    batches = list(micro_batches(UNITS, budget, trees=model.supports_trees))
    expected = [
        plain_logprobs(network, e.prompt, e.completion, e.temperature)
        for batch in batches
        for e in batch.examples
    ]
    head = network.get_output_embeddings()
    head.register_forward_hook(lambda *call: widths.append(call[-1].shape[:-1].numel()))
    values = [model(batch)[0] for batch in batches]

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


def forked(prompt_tokens, reply_tokens, replies):
    """Of unequal lengths. Two are the same, and the last is the start of another."""
    prompt = [*range(1, prompt_tokens + 1)]
    own = [[*range(100 + i, 100 + reply_tokens + i % 2 + i)] for i in range(replies)]
    return [(Example(prompt, r, [True] * len(r)),) for r in [*own, own[0], own[1][:2]]]


def layout_of(inputs):
    if "tree_rows" in inputs:
        return "row attention"
    return "mask" if "attention_mask" in inputs else "rows"


UNRELATED = [(Example([first] * 9, [5, 6, 7], [True] * 3),) for first in (1, 2, 3)]


@pytest.mark.parametrize("architecture", ["llama", "qwen", "gpt2"])
@pytest.mark.parametrize(
    ("units", "attention", "layout"),
    [
        (forked(10, 30, 4), "sdpa", "row attention"),
        (forked(10, 30, 4), "eager", "mask"),
        (forked(60, 3, 8), "sdpa", "mask"),
        (UNRELATED, "sdpa", "rows"),
        (UNRELATED, "eager", "rows"),
    ],
)
def test_the_layout_that_pays_is_chosen_and_gives_the_plain_gradients(
    tiny_model, monkeypatch, architecture, units, attention, layout
):
    network, plain_network = (load_plain(tiny_model(architecture)) for _ in range(2))
    if attention == "eager":
        monkeypatch.setattr(logprobs, "enable_row_attention", lambda _: False)
        network.set_attn_implementation(attention)
    model, given = LogprobModel(network), []
    network.get_decoder().register_forward_pre_hook(
        lambda *call: given.append(call[-1]), with_kwargs=True
    )
    [batch] = micro_batches(units, 1000, trees=model.supports_trees)
    values = model(batch)[0]
    expected = [plain_logprobs(plain_network, e.prompt, e.completion) for e in batch.examples]

    assert layout_of(given[0]) == layout
    torch.testing.assert_close(values, torch.cat(expected), atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 1, len(values)) / len(values)
    ours = torch.autograd.grad(values @ weights, list(network.parameters()))
    plain = torch.autograd.grad(torch.cat(expected) @ weights, list(plain_network.parameters()))
    torch.testing.assert_close(ours, plain, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("units", "trees"),
    [(forked(10, 30, 4), True), (forked(60, 9, 8), True), (forked(10, 30, 4), False)],
    ids=["row attention", "mask", "rows"],
)
def test_tokens_outside_the_mask_get_no_logits(tiny_model, units, trees):
    units = [
        (replace(e, mask=[n % 8 < 2 for n in range(len(e.completion))]),) for (e,) in units[:-2]
    ]
    network, widths = load_plain(tiny_model()), []
    model, [batch] = LogprobModel(network), micro_batches(units, 1000, trees=trees)
    expected = [plain_logprobs(network, e.prompt, e.completion)[e.mask] for e in batch.examples]
    head = network.get_output_embeddings()
    head.register_forward_hook(lambda *call: widths.append(len(call[-1])))
    torch.testing.assert_close(model(batch)[0], torch.cat(expected), atol=1e-4, rtol=0)
    shared = (len(units) - 1) * trees  # one position predicts each reply's first token
    assert widths == [sum(map(len, expected)) - shared]


def test_long_replies_take_memory_in_proportion_to_their_number(tiny_model):
    def saved_bytes(replies):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        rows = [[100 + index] + [5] * 400 for index in range(replies)]
        units = [(Example([*range(1, 21)], row, [True] * len(row)),) for row in rows]
        [batch] = micro_batches(units, 10_000, trees=True)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(batch)
        return sum(storages.values())

    model = LogprobModel(load_plain(tiny_model()))
    assert saved_bytes(8) < 4.1 * saved_bytes(2)


@pytest.mark.parametrize(
    ("family", "options", "is_chunked"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5}, True),
        ("cohere", {"logit_scale": 0.25}, True),
        ("falcon_h1", {"lm_head_multiplier": 0.25, "mamba_d_ssm": 32, "mamba_n_heads": 4}, True),
        ("hyperclovax", {"logits_scaling": 3.0}, False),  # multiplies, where Granite divides
    ],
)
def test_a_model_that_scales_its_logits_keeps_its_values(monkeypatch, family, options, is_chunked):
    monkeypatch.setattr(logprobs, "_LOGITS_AT_ONCE", 3 * 64)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **tokens, **options)
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    example = Example([1, 2], [*range(3, 12)], [True] * 9)
    expected = plain_logprobs(network, example.prompt, example.completion)
    model, widths = LogprobModel(network), []
    head = network.get_output_embeddings()
    head.register_forward_hook(lambda *call: widths.append(call[-1].shape[:-1].numel()))
    values = model(MicroBatch([example], tree_budget=None))[0]
    torch.testing.assert_close(values, expected, atol=1e-5, rtol=0)
    assert max(widths) == (3 if is_chunked else 10)


def test_a_model_that_keeps_the_rows_from_its_attention_gets_a_mask(tiny_model):
    network = load_plain(tiny_model())
    network.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, options: (args, options | {"tree_rows": None}), with_kwargs=True
    )
    [batch] = micro_batches(forked(10, 30, 4), 1000, trees=True)
    expected = [plain_logprobs(network, e.prompt, e.completion) for e in batch.examples]
    torch.testing.assert_close(
        LogprobModel(network)(batch)[0], torch.cat(expected), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_token_logprobs_and_entropy_are_those_of_a_softmax(dtype):
    torch.manual_seed(0)
    logits = (30 * torch.rand(5, 50) + 200).to(dtype)
    logits[:, 7] = -torch.inf
    logits.requires_grad_()
    rows, tokens = torch.tensor([0, 0, 0, 2, 4]), torch.tensor([3, 3, 9, 1, 49])
    pulls = torch.randn(5)
    values, entropy = logprobs.token_logprobs(logits, rows, tokens, 0.7)
    expected = (logits.double() / 0.7).log_softmax(-1)

    torch.testing.assert_close(values, expected[rows, tokens].float())
    torch.testing.assert_close(entropy, torch.special.entr(expected.exp()).sum(-1)[rows].float())
    ours, plain = (
        torch.autograd.grad(own.float() @ pulls, logits) for own in (values, expected[rows, tokens])
    )
    torch.testing.assert_close(ours, plain)
