"""Tiny random models of the families whose adapters vLLM names or lays out in its own way."""

import torch
import transformers

from support.tiny_models import make_tokenizer

_TEXT = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED = {**_EXPERTS, "shared_expert_intermediate_size": 64}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LATENT = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_SIGLIP = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
_QWEN_TOWER = {**_TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": 128}

FAMILIES = {
    "qwen3": _TEXT,
    "phi3": _TEXT,
    "qwen3_moe": _TEXT | _EXPERTS,
    "qwen2_moe": _TEXT | _SHARED,
    "mixtral": _TEXT | _LOCAL,
    "gpt_oss": _TEXT | _LOCAL,
    "deepseek_v3": _TEXT | _LATENT,
    "gemma3": {"text_config": _TEXT, "vision_config": _SIGLIP, "mm_tokens_per_image": 4},
    "qwen3_5": {"text_config": _TEXT | _HYBRID, "vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {"text_config": _TEXT | _HYBRID | _SHARED, "vision_config": _QWEN_TOWER},
    "llama4": {
        "text_config": _TEXT | _LOCAL | {"intermediate_size_mlp": 256},
        "vision_config": _SIGLIP,
    },
}


def make_family(folder, family):
    """Saved as its makers publish it, with the vision tower if it has one."""
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    sees = "vision_config" in FAMILIES[family]
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    kind.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder
