"""Which modules an adapter changes, and which of them vLLM can apply."""

import re

import torch
from peft.tuners.lora import LoraLayer
from transformers import Conv1D

from rollmill.pipeline.models.loading import Network

_LINEAR = (torch.nn.Linear, Conv1D)
_EXPERT_OR_ROUTER = re.compile(r"expert|router|\.gate$")
# Asked for one of these by name, PEFT adapts the experts' stacked weights too.
_NAMED_LIKE_EXPERTS = re.compile(r"\.(gate_proj|up_proj|down_proj|w[123])$")
# The model types whose classes have `embedding_modules` in vLLM 0.32.
_WITH_EMBEDDING_LORA = re.compile(
    r"llama$|qwen3($|_moe|_5)|mixtral|granite|exaone|apertus|falcon_h1|hyperclovax|jamba|lfm2"
    r"|minicpm3?$|nemotron|phi3|phimoe|ernie4_5$|solar$"
)


def default_layers(network: Network) -> list[str]:
    """The language model's linear layers but the output, as far as vLLM applies them.

    Of a mixture of experts, that leaves the attention.
    """
    has_experts = any(name.endswith(".experts") for name, _ in network.named_modules())
    head, decoder = network.get_output_embeddings(), set(network.get_decoder().modules())
    return [
        name
        for name, module in network.named_modules()
        if isinstance(module, _LINEAR) and module in decoder and module is not head
        if not (
            _EXPERT_OR_ROUTER.search(name) or (has_experts and _NAMED_LIKE_EXPERTS.search(name))
        )
        if not _why_misapplied(network, name)
    ]


def unfit_for_vllm(network: Network) -> dict[str, str]:
    """Of a network with an adapter: the modules that vLLM would refuse or misapply, and why."""
    embeddings = network.get_input_embeddings(), network.get_output_embeddings()
    decoder, reasons = set(network.get_decoder().modules()), {}
    adapted = {name: m for name, m in network.named_modules() if isinstance(m, LoraLayer)}
    known = {name.rpartition(".")[2] for name, module in adapted.items() if module in decoder}
    for name, module in adapted.items():
        if module in embeddings:
            if not _WITH_EMBEDDING_LORA.match(network.config.model_type):
                reasons[name] = "vLLM has no LoRA for this architecture's embeddings and output"
        elif module not in decoder:
            # Under a name that it knows, vLLM ignores it. That is harmless, as it learns nothing.
            if name.rpartition(".")[2] not in known:
                reasons[name] = "it is not part of the language model, so text never reaches it"
        elif type(module.get_base_layer()) not in _LINEAR and _EXPERT_OR_ROUTER.search(name):
            reasons[name] = "vLLM refuses or ignores PEFT's adapters of experts and routers"
        elif why := _why_misapplied(network, name):
            reasons[name] = why
    return reasons


def _why_misapplied(network: Network, name: str) -> str | None:
    """vLLM loads an adapter of these, and then computes something other than what was trained."""
    if name.endswith(".kv_b_proj"):
        return "vLLM folds its base weights into the attention, and decodes without the adapter"
    if ".indexer." in name:
        return "it only chooses tokens, so it gets no gradient, and vLLM lays it out otherwise"
    if network.config.model_type.startswith("llama4") and name.endswith((".q_proj", ".k_proj")):
        return "vLLM reorders its rows, but not the adapter's"
    return None
