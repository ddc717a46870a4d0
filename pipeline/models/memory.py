"""The least GPU memory that serving a model takes, from its config alone."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.gpus import gib
from rollmill.pipeline.models.identity import PinnedModel

__all__ = ["ServingMemory", "gib", "serving_memory"]


@dataclass(frozen=True)
class ServingMemory:
    """Bytes on each GPU."""

    weights: int
    cache: int
    """The keys and values of one sequence."""

    @property
    def total(self) -> int:
        return self.weights + self.cache


def serving_memory(
    model: PinnedModel, *, dtype: str = "auto", tokens: int | None = None, tensor_parallel: int = 1
) -> ServingMemory | None:
    """A lower bound, or None where the config does not tell. `tokens` defaults to the context."""
    if not all(map(find_spec, ("torch", "peft"))):
        return None
    from rollmill.pipeline.models.loading import context_length, is_quantised, meta_network

    try:
        network = meta_network(model)
    except InputError:  # vLLM serves models that transformers cannot build
        return None
    if is_quantised(network):
        return None
    size = 4 if dtype in ("float32", "float") else 2
    cached = _kv_cache_elements(network, tokens or context_length(network) or 0)
    return ServingMemory(
        network.num_parameters() * size // tensor_parallel, cached * size // tensor_parallel
    )


def _kv_cache_elements(network: Any, tokens: int) -> int:
    """A kind of layer that is not known here counts for nothing."""
    from rollmill.pipeline.models.loading import decoder_layers

    config, layers = network.config.get_text_config(), decoder_layers(network)
    window = getattr(config, "sliding_window", None)
    usual = "sliding_attention" if window else "full_attention"
    kinds = getattr(config, "layer_types", None) or [usual] * len(layers)
    lengths = {"full_attention": tokens, "sliding_attention": min(tokens, window or 0)}
    with_own_cache = layers[: len(layers) - (getattr(config, "num_kv_shared_layers", 0) or 0)]
    return sum(
        lengths.get(kind, 0) * _kv_elements_per_token(getattr(layer, "self_attn", None))
        for layer, kind in zip(with_own_cache, kinds, strict=False)
    )


def _kv_elements_per_token(attention: Any) -> int:
    if hasattr(attention, "qkv_proj") and hasattr(attention, "o_proj"):
        return int(attention.qkv_proj.out_features - attention.o_proj.in_features)
    parts = (getattr(attention, name, None) for name in ("k_proj", "v_proj", "kv_a_proj_with_mqa"))
    return sum(getattr(part, "out_features", 0) for part in parts)
