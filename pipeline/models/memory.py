"""The least GPU memory that serving a model takes, known without its weights."""

from dataclasses import dataclass
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rollmill.pipeline.durable import read_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.gpus import gib
from rollmill.pipeline.models.identity import PinnedModel, files_of

__all__ = ["ModelSize", "ServingMemory", "gib", "model_size", "serving_memory"]


@dataclass(frozen=True)
class ServingMemory:
    """Bytes on each GPU."""

    weights: int
    cache: int
    """The keys and values of one sequence."""

    @property
    def total(self) -> int:
        return self.weights + self.cache


@dataclass(frozen=True)
class ModelSize:
    weights: int
    cache_per_token: float
    """Both in bytes."""
    context: int
    heads: int
    kv_heads: int


def model_size(model: PinnedModel, dtype: str) -> ModelSize | None:
    """Where torch is missing or the model is quantised, its files tell. None if nothing does."""
    try:
        config = read_json(files_of(model) / "config.json")
        config = config.get("text_config") or config
        heads, context = config["num_attention_heads"], config["max_position_embeddings"]
        kv_heads = config.get("num_key_value_heads") or heads
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        per_token = 4 * config["num_hidden_layers"] * kv_heads * head_size
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if memory := serving_memory(model, dtype=dtype, tokens=context):
        return ModelSize(memory.weights, memory.cache / context, context, heads, kv_heads)
    weights = _bytes_of_weights(model)
    return ModelSize(weights, per_token, context, heads, kv_heads) if weights else None


def _bytes_of_weights(model: PinnedModel) -> int:
    from huggingface_hub import HfApi

    if model.hub_revision is None:
        sizes = {path.name: path.stat().st_size for path in Path(model.name).glob("*.safetensors")}
    else:
        try:
            listed = HfApi().list_repo_tree(model.name, revision=model.revision)
            sizes = {file.path: getattr(file, "size", 0) for file in listed}
        except Exception:  # as when offline; the client has many kinds
            return 0
    # Mistral's repositories hold the weights a second time, under another name.
    return sum(size for name, size in sizes.items() if fnmatch(name, "model*.safetensors"))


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
