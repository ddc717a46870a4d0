"""Hand-made rollouts for the trainer, and what it made of them."""

import json
import random
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from rollmill.pipeline.hashing import stable_hash
from rollmill.schemas.records import Rollout
from rollmill.schemas.tables import to_arrow
from support.tiny_models import load_plain, make_tokenizer, plain_logprobs


def settings(**fields):
    return [word for name, value in fields.items() for word in ("--set", f"train.{name}={value}")]


def steps_of(run, version=1):
    return json.loads(Path(run, f"policies/{version:04d}/policy.json").read_text())["steps"]


def weights_of(run, version=1):
    [file] = Path(run, f"policies/{version:04d}").glob("*.safetensors")
    return load_file(file)


def row(group, index, completion, score, *, prompt=None, **columns):
    messages = [{"role": "user", "content": prompt or f"task {group}"}]
    own = {"score": score, "reward": score, "correct": score >= 1, "kept": True}
    return Rollout(
        **dict.fromkeys(("run_id", "task_id", "task_hash", "env"), "x"),
        **dict.fromkeys(("prompt", "task_prompt"), messages),
        **(own | {"finish_reason": "stop"} | columns),
        rollout_id=f"{group}-{index}",
        group_id=str(group),
        task_index=group,
        prompt_hash=stable_hash(messages),
        sample_index=index,
        group_size=4,
        round=0,
        completion=completion,
    )


def assert_same_training(one, other):
    for ours, theirs in zip(steps_of(one), steps_of(other), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    # AdamW blows a gradient that is only rounding noise up to a whole step, so a few may differ.
    first, second = weights_of(one), weights_of(other)
    assert first.keys() == second.keys()
    differences = torch.cat([(first[name] - second[name]).abs().flatten() for name in first])
    assert (differences < 1e-5).float().mean() > 0.99


def write_rows(file, rows):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(file, (batch := to_arrow("rollouts", rows)).schema) as writer:
        writer.write_batch(batch)
    return rows


@torch.no_grad()
def stale_rows(model, groups=3, temperature=0.8):
    """Replies of many lengths, some cut off, from a sampler that was well off the model."""
    rng, network, tokenizer, rows = random.Random(0), load_plain(model), make_tokenizer(), []
    for group in range(groups):
        # Of one length: TRL pads prompts on the left, which would shift GPT-2's positions.
        question = f"task {group}"
        prompt = tokenizer.encode(f"<|start|>user\n{question}<|end|>\n<|start|>assistant\n")
        for index, score in enumerate([1, 0, 0.25, rng.random()]):
            text, cut_off = "".join(rng.choices("abc", k=rng.randint(2, 9))), index == group % 4
            reply = tokenizer.encode(text + "<|end|>" * (not cut_off))
            true = plain_logprobs(network, prompt, reply, temperature).tolist()
            sampled = {
                "prompt_token_ids": prompt,
                "completion_token_ids": reply,
                "logprobs": [value + rng.gauss(0, 1) for value in true],
                "finish_reason": "length" if cut_off else "stop",
                "tokenizer_hash": stable_hash(tokenizer.get_vocab())[:16],
            }
            how = {"temperature": temperature, "top_p": 1, "logprobs_mode": "processed"}
            rows.append(
                row(group, index, text, score, prompt=question, model=str(model), **sampled, **how)
            )
    return rows
