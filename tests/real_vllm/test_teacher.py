"""A teacher's adapter on a real vLLM, against transformers. `make test-vllm` runs this."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from support.exact_episodes import generate
from support.runs import read
from support.tiny_models import load_plain, make_tokenizer, plain_logprobs

pytestmark = pytest.mark.vllm


@torch.no_grad()
def test_it_scores_episodes_as_transformers_does(tiny_model, tmp_path):
    tokenizer, model, adapter = make_tokenizer(), tmp_path / "model", tmp_path / "adapter"
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=320, num_hidden_layers=2, initializer_range=0.1, **sizes)
    config.eos_token_id = tokenizer.eos_token_id
    AutoModelForCausalLM.from_config(config).save_pretrained(model)
    tokenizer.save_pretrained(model)
    lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(load_plain(model), lora).save_pretrained(adapter)

    teacher = {"policy": str(adapter), "engine": "vllm", "dtype": "float32"}
    teacher["server"] = {"args": ["--enforce-eager"], "env": {"VLLM_CPU_KVCACHE_SPACE": "1"}}
    fields = {"groups": 3, "sampling.group_size": 4, "sampling.max_tokens": 12, "teacher": teacher}
    generate(tmp_path / "run", tiny_model(), fields)

    rows = read(tmp_path / "run")
    assert len(rows) == 12 and all(row["status"] == "ok" for row in rows)

    def largest_gap(network):
        gaps = []
        for row in rows:
            plain = plain_logprobs(network, row["prompt_token_ids"], row["completion_token_ids"])
            gaps.append(
                plain * torch.tensor(row["loss_mask"]) - torch.tensor(row["teacher_logprobs"])
            )
        return torch.cat(gaps).abs().max().item()

    with_adapter, without = largest_gap(load_plain(model, adapter)), largest_gap(load_plain(model))
    print(f"\nLargest gap: {with_adapter}; to the model without the adapter: {without}")
    assert with_adapter < 1e-3 and without > 0.1
