"""Replies in segments on a real vLLM. `make test-vllm` runs this."""

import asyncio
import shutil
from dataclasses import replace

import pytest
import torch
import yaml

import rollmill
from rollmill.pipeline.engines.base import LaunchPlan, SampleRequest
from rollmill.pipeline.engines.registry import create_engine
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings, SamplingSettings
from rollmill.pipeline.run import round_sampler
from support.runs import SMALL_MODEL, read
from support.simulated_vllm import task
from support.tiny_models import load_plain, make_model_for_vllm, plain_logprobs

pytestmark = pytest.mark.vllm

HAS_GPU = shutil.which("nvidia-smi") is not None
ARGS = ["--enforce-eager", "--max-model-len=512"]
ARGS += ["--no-enable-sleep-mode", "--no-enable-chunked-prefill"] * (not HAS_GPU)
SERVER = {"args": ARGS, "env": {"VLLM_CPU_KVCACHE_SPACE": "1"}}


def test_a_greedy_reply_is_the_same_whole_or_in_segments(tmp_path):
    settings = EngineSettings(
        engine="vllm", model=SMALL_MODEL, dtype="float32", server=SERVER, segment_tokens=10
    )
    messages = [{"role": "user", "content": "Explain why the sky is blue."}]
    whole = SampleRequest(messages, SamplingSettings(temperature=0, max_tokens=45), 1, 0)
    segments, owner = [], create_engine(settings)
    split = replace(whole, on_segment=lambda _, own: segments.append(own))

    async def both_ways(**extra_body):
        own = {"base_url": [owner._managed.started[0].url], "extra_body": extra_body}
        engine = create_engine(settings.model_copy(update=own))
        engine.launch(LaunchPlan(tmp_path))
        await engine.use_policy(Policy(0, "base"))
        [expected], [got] = await engine.sample(whole), await engine.sample(split)
        await engine.close()
        assert got.completion_token_ids == expected.completion_token_ids
        assert got.finish_reason == expected.finish_reason
        assert got.logprobs == pytest.approx(expected.logprobs, abs=2e-2 if HAS_GPU else 1e-3)
        return got.completion_token_ids

    async def session():
        try:
            owner.launch(LaunchPlan(tmp_path))
            tokens = await both_ways()
            assert len(tokens) == 45 and [own.start for own in segments] == [0, 10, 20, 30]
            assert await both_ways(stop=owner.format.decode(tokens[17:22])) == tokens[:22]
            assert await both_ways(repetition_penalty=1.5) != tokens
        finally:
            await owner.close()

    asyncio.run(session())


@pytest.mark.parametrize("take_turns", [False, True])
def test_each_segment_of_a_stored_row_has_the_logprobs_of_its_own_policy(
    tmp_path, monkeypatch, take_turns
):
    monkeypatch.setattr(round_sampler, "_LONG_REPLY_TOKENS", 0)
    model, run = make_model_for_vllm(tmp_path / "model"), tmp_path / "run"
    recipe = {
        "env": {"name": task.__file__},
        "policy": {"engine": "vllm", "model": str(model), "dtype": "float32", "server": SERVER},
        "sampling": {"group_size": 4, "max_tokens": 120},
        "train": {"learning_rate": 1e-2, "dtype": "float32"},
        "evaluation": {"tasks": 1, "every": 9},
        "seed": 0,
        "groups": 4,
        "rounds": 5,
        "max_staleness": 2,
        "take_turns": take_turns,
    }
    recipe["policy"] |= {"segment_tokens": 4, "concurrency": 3}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    rollmill.run(tmp_path / "recipe.yaml", out=run)

    spanning = [row for row in read(run) if row["version_start"] < row["version_end"]]
    versions = {own["version"] for row in spanning for own in row["segments"]}
    networks = {v: load_plain(model, v and run / f"policies/{v:04d}") for v in versions}
    own_gaps, other_gaps = [], []
    for row in spanning:
        tokens = row["prompt_token_ids"], row["completion_token_ids"]
        lengths = [own["length"] for own in row["segments"]]
        for version in {own["version"] for own in row["segments"]}:
            gaps = (
                plain_logprobs(networks[version], *tokens) - torch.tensor(row["logprobs"])
            ).abs()
            for segment, part in zip(row["segments"], gaps.split(lengths), strict=True):
                (own_gaps if segment["version"] == version else other_gaps).append(
                    part.max().item()
                )
    assert spanning
    print(
        f"\n{len(spanning)} rows span policies. Largest gap of a segment to its own: "
        f"{max(own_gaps):.1e}; least to its row's other: {min(other_gaps):.1e}"
    )
    assert max(own_gaps) < (2e-2 if HAS_GPU else 1e-3) < min(other_gaps)
