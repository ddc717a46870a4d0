"""A model of random weights, an adapter that changes it, and rows of random tokens."""

import random
from dataclasses import dataclass

import torch
import transformers
from peft import LoraConfig, get_peft_model

from rollmill.pipeline.training.examples import Example


@dataclass(frozen=True)
class Sizes:
    config: dict
    shorter: int
    """Every length in tokens is divided by this."""
    steps: int
    """Timed ones, of each workload."""
    groups: int
    """Of short replies, in a step."""
    layouts: dict
    """For each, a prompt's tokens, its replies and their tokens, at which the trainer picks it."""

    def tokens(self, count):
        return max(2, int(count) // self.shorter)


def _qwen3(vocabulary, hidden, intermediate, layers, heads, head_size):
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "head_dim": head_size,
        "max_position_embeddings": 40_960,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }


QWEN3_4B = Sizes(
    _qwen3(151_936, 2560, 9728, 36, 32, 128),
    shorter=1,
    steps=3,
    groups=4,
    layouts={"mask": (768, 16, 32), "row attention": (64, 8, 256)},
)
SMALL = Sizes(
    _qwen3(256, 32, 64, 2, 4, 8) | {"initializer_range": 0.15},
    shorter=256,
    steps=1,
    groups=1,
    layouts={"mask": (24, 8, 3), "row attention": (6, 3, 10)},
)


def write_model(folder, sizes, device):
    torch.manual_seed(0)
    with torch.device(device):
        network = transformers.AutoModelForCausalLM.from_config(
            transformers.Qwen3Config(**sizes.config), dtype=torch.bfloat16
        )
    network.save_pretrained(folder)
    return network


def write_adapter(folder, network):
    """A new adapter changes nothing, so it could be ignored unnoticed."""
    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(network, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)
    model.save_pretrained(folder)


def random_tokens(rng, count):
    return rng.choices(range(256), k=count)


def group(rng, prompt_tokens, reply_tokens):
    prompt = random_tokens(rng, prompt_tokens)
    return [
        Example(prompt, random_tokens(rng, count), [True] * count, advantage=rng.gauss(0, 1))
        for count in reply_tokens
    ]


def long_replies(sizes, step):
    """As in reasoning: a median of 3,000 tokens and a long tail. No two steps have one shape."""
    rng = random.Random(step)
    lengths = (900, 1500, 2100, 2700, 3300, 4300, 6000, 12_000)
    return group(rng, sizes.tokens(150), [sizes.tokens(n + rng.randrange(128)) for n in lengths])


def short_replies(sizes, step):
    rng, rows = random.Random(step), []
    for _ in range(sizes.groups):
        lengths = [sizes.tokens(rng.randrange(50, 350)) for _ in range(16)]
        rows += group(rng, sizes.tokens(rng.randrange(600, 1000)), lengths)
    return rows
