"""The model's folder, the servers and the trainer of a simulated run."""

import asyncio
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import polars as pl

from rollmill.pipeline.models.policy import ADAPTER_FILES, RECORD_FILE, Policy
from support.simulated_vllm.command import from_arguments
from support.simulated_vllm.serving import serving

TRAINER_START_S = 10  # assumed, for loading the model and saving the adapter
QWEN3_4B = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}


def write_model(folder):
    """Qwen3-4B's sizes, by which rollmill plans. It has no weights, and a byte-level tokenizer."""
    from support.tiny_models import make_tokenizer

    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder)
    config = QWEN3_4B | {"eos_token_id": tokenizer.eos_token_id}
    (folder / "config.json").write_text(json.dumps(config))


class Servers:
    """In place of `PrivateServer`. They answer on real sockets, from the clock's loop."""

    def __init__(self, clock, card, folder):
        self._clock, self._card, self._folder = clock, card, folder
        self.started = []

    def __call__(self, name, command_for_socket, **_):
        command = command_for_socket(Path(tempfile.mkdtemp(dir=self._folder), "s"))
        server, address = from_arguments(command[3:], self._card)
        self.started.append(server)
        return _Process(self._clock, serving(server, **address))

    async def totals(self):
        totals = Counter(seconds=time.monotonic(), cpu_s=self._clock.cpu_seconds())
        for server in self.started:
            server.catch_up()
            own = server.counters
            totals.update(own.again, again=own.again.total(), generated=own.generated)
            totals.update(busy_s=own.busy_s, preemptions=own.preemptions)
            totals.update(requests=server.requests, delivered=server.delivered)
        return totals


class _Process:
    def __init__(self, clock, context):
        self._context = context
        self.url = clock.run(context.__aenter__())

    def exit_code(self, *_):
        return None

    wait_until_ready = raise_if_dead = stop = exit_code


class Trainer:
    """In place of `launch`. It waits by the kept rows' tokens, and saves a dummy adapter."""

    def __init__(self, clock, tokens_per_gpu_second, on_trained):
        self._clock, self._rate, self._on_trained = clock, tokens_per_gpu_second, on_trained

    def __call__(self, job, *_, **__):
        kept, tokens = pl.col("kept"), pl.col("completion_tokens")
        rows = pl.scan_parquet(job.policy_folder.parents[1] / "rollouts/**/*.parquet")
        counts = rows.filter(round=job.round).select(
            kept_tokens=tokens.filter(kept).sum(),
            kept_replies=kept.sum(),
            prompt_tokens=pl.col("prompt_tokens").filter(kept, sample_index=0).sum(),
            stale_tokens=tokens.filter(drop_reason="too_stale").sum(),
        )
        counts, gpus = counts.collect().row(0, named=True), len(job.settings.all_devices)
        work = counts["kept_tokens"] + counts.pop("prompt_tokens")
        seconds = TRAINER_START_S + work / self._rate / gpus
        self._clock.run(asyncio.sleep(seconds))
        self._save(job, seconds, counts["kept_replies"])
        print(f"Trained round {job.round}: {counts}", file=sys.stderr)
        self._on_trained(counts | {"training_s": seconds}, gpus)

    def _save(self, job, seconds, rollouts):
        version, folder = job.start.version + 1, job.policy_folder
        draft = Path(tempfile.mkdtemp(dir=folder.parents[2]))
        (draft / ADAPTER_FILES[0]).write_text(json.dumps({"r": job.settings.lora_rank}))
        (draft / ADAPTER_FILES[1]).write_text(str(version))
        record = {"version": version, "round": job.round, "algo": "grpo", "seconds": seconds}
        record["policy_id"] = Policy.of(version, job.base.revision, draft).policy_id
        record["steps"] = [{"rollouts": rollouts, "learning_rate": 1e-4, "entropy": 1, "tokens": 1}]
        (draft / RECORD_FILE).write_text(json.dumps(record))
        folder.parent.mkdir(exist_ok=True)
        draft.rename(folder)
