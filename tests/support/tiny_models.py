"""Small random models of real architectures, with a byte-level tokenizer."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}
ARCHITECTURES = {
    "llama": ("LlamaConfig", _SIZES),
    "qwen": ("Qwen3Config", {**_SIZES, "head_dim": 8}),
    "gpt2": ("GPT2Config", {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}),
    "windowed": ("MistralConfig", {**_SIZES, "sliding_window": 8}),
    "scaled_logits": ("GraniteConfig", {**_SIZES, "logits_scaling": 3.0}),
}


def make_tokenizer(extra_tokens=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>"]})
    tokenizer.add_tokens(["<answer>", "</answer>", "<think>", "</think>", *extra_tokens])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def make_model(folder, architecture="llama", tokenizer=None):
    tokenizer = tokenizer or make_tokenizer()
    name, sizes = ARCHITECTURES[architecture]
    config = getattr(transformers, name)(
        vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, bos_token_id=None, **sizes
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_model_for_vllm(folder, *, is_tied=False):
    """Tiny, but with heads of a size that vLLM's kernels take."""
    tokenizer = make_tokenizer()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=512,
        initializer_range=0.05,
        tie_word_embeddings=is_tied,  # on a CPU, tied weights are refused
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load_plain(model, adapter=None):
    """With transformers and PEFT alone."""
    import peft

    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return (peft.PeftModel.from_pretrained(network, adapter) if adapter else network).eval()


def plain_logprobs(network, prompt, completion, temperature=1.0):
    logits = network(input_ids=torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]


@torch.no_grad()
def largest_logprob_gap(network, rows):
    gaps = [
        plain_logprobs(network, r["prompt_token_ids"], r["completion_token_ids"], r["temperature"])
        - torch.tensor(r["logprobs"])
        for r in rows
    ]
    return torch.cat(gaps).abs().max().item()


def make_counter(folder):
    """A tiny model that keeps the format and guesses 0 or 1, so that groups are mixed."""
    make_model(folder)
    tokenizer, network = make_tokenizer(), load_plain(folder)
    from rollmill.pipeline.envs.letter_counting import LetterCounting
    from rollmill.pipeline.envs.task import TaskKey

    env = LetterCounting(LetterCounting.Settings(name="letter-counting", thinking="optional"))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for index in range(120):
        text = tokenizer.apply_chat_template(
            env.task(TaskKey(99, "train", index, 1)).prompt,
            tokenize=False,
            add_generation_prompt=True,
        )
        prompt = tokenizer.encode(text + "<answer>")
        replies = [tokenizer.encode(f"{guess}</answer><|end|>") for guess in "01"]
        (-sum(plain_logprobs(network, prompt, reply).sum() for reply in replies)).backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(folder)
    return folder
