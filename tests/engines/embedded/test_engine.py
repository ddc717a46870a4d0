import asyncio
import dataclasses
import gc
import weakref

import pytest

from rollmill.pipeline.engines.embedded import engine as embedded
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings
from support.random_policies import gaps_to_each, random_policy, request, under_load
from support.runs import SMALL_MODEL, read
from support.tiny_models import largest_logprob_gap, load_plain

BASE = Policy(0, "base")


@pytest.fixture
def engine(tiny_model):
    made = embedded.EmbeddedEngine(EngineSettings(model=str(tiny_model()), device="cpu"))
    yield made
    asyncio.run(made.close())


def test_every_reply_has_the_logprobs_of_the_policy_that_it_names(engine, tiny_model, tmp_path):
    trained = [random_policy(tiny_model(), tmp_path, n, whole=n == 2) for n in (1, 2, 3)]
    policies = [BASE, *trained, Policy(4, "base")]

    async def swap():
        await engine.use_policy(BASE)
        async with under_load(engine) as (got, change_to):
            for policy in policies:
                await change_to(policy)
        return got

    got = asyncio.run(swap())
    assert all(sample.version_start >= asked_of.version for asked_of, sample in got)
    assert any(sample.version_start > asked_of.version for asked_of, sample in got)
    for own, other in gaps_to_each(tiny_model(), policies, got).values():
        assert own < 1e-3 and other > 0.1


def test_sleep_frees_the_network_and_keeps_requests_waiting(
    engine, tiny_model, tmp_path, monkeypatch
):
    networks, load_network = [], embedded.load_network

    def watched(*arguments):
        networks.append(weakref.ref(network := load_network(*arguments)))
        return network

    async def nap():
        await engine.use_policy(random_policy(tiny_model(), tmp_path, 1, whole=True))
        before = asyncio.create_task(engine.sample(request()))
        await asyncio.sleep(0)
        await engine.sleep()
        await engine.sleep()
        gc.collect()
        assert before.done() and networks[0]() is None
        during = asyncio.create_task(engine.sample(request()))
        await asyncio.sleep(0.05)
        assert not during.done()
        await engine.wake()
        await engine.wake()
        assert await during == await before and len(networks) == 2

    monkeypatch.setattr(embedded, "load_network", watched)
    asyncio.run(nap())


def test_after_a_policy_that_did_not_load_requests_fail_and_do_not_hang(engine, tmp_path):
    async def swap():
        await engine.use_policy(BASE)
        with pytest.raises(InputError, match="does not fit"):
            await engine.use_policy(Policy(1, "broken", tmp_path))
        with pytest.raises(RollmillError, match="did not load"):
            await engine.sample(request())

    (tmp_path / "adapter_config.json").write_text("{}")
    asyncio.run(swap())


def test_a_real_model_stores_the_logprobs_of_a_plain_forward_pass(cli):
    cli("generate", "letter-counting", "--small", "--groups", 4, "--group-size", 4, "--out", "run")
    rows = read("run")
    assert len(rows) == 16
    assert largest_logprob_gap(load_plain(SMALL_MODEL), rows) < 1e-3
    for row in rows:
        assert row["completion"].startswith("<answer>") and "<|im_end|>" not in row["completion"]
        assert (row["finish_reason"] == "stop") == (row["completion_token_ids"][-1] == 2)


def test_a_prompt_beyond_the_context_is_an_error_row(cli, tiny_model):
    arguments = ["letter-counting", "--small", "--model", tiny_model(), "--level", 10]
    assert "prompt_too_long" in cli("generate", *arguments, "--out", "run", code=1).message
    assert {(row["status"], row["reward"]) for row in read("run")} == {("prompt_too_long", None)}


def test_a_seeded_reply_is_the_same_whole_or_in_segments(tiny_model):
    settings = EngineSettings(model=str(tiny_model()), device="cpu", segment_tokens=7)
    engine, whole, segments = embedded.EmbeddedEngine(settings), request(max_tokens=20), []

    async def both():
        await engine.use_policy(BASE)
        split = dataclasses.replace(whole, on_segment=lambda _, own: segments.append(own))
        samples = await engine.sample(whole), await engine.sample(split)
        await engine.close()
        return samples

    for expected, split in zip(*asyncio.run(both()), strict=True):
        assert split.completion_token_ids == expected.completion_token_ids
        assert split.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert {own.start for own in segments} == {0, 7, 14}
