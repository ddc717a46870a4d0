import random
from collections import Counter

import pytest
import torch

from rollmill.pipeline.engines.embedded import sampling
from rollmill.pipeline.engines.embedded.decoder import Completion, Decoder, Job
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.models.prefix_tree import supports_trees
from rollmill.pipeline.recipe.engine import SamplingSettings
from support.tiny_models import (
    ARCHITECTURES,
    load_plain,
    plain_logprobs,
)

STOP_IDS = frozenset(range(0, 256, 8))  # so that random replies end at many lengths


def job(prompt, count, seed=0, **fields):
    settings = SamplingSettings(**{"max_tokens": 12, **fields})
    completions = [Completion(random.Random(seed + i)) for i in range(count)]
    return Job(prompt, settings, settings.max_tokens, completions)


def decode(network, jobs, *, stop_ids=STOP_IDS, batch_tokens=4096, join_every=0):
    decoder = Decoder(network, stop_ids, batch_tokens)
    for next_job in jobs:
        decoder.waiting.append(next_job)
        for _ in range(join_every):
            if decoder.busy:
                decoder.step()
    while decoder.busy:
        decoder.step()
    assert all(each.done.done() for each in jobs)
    return [[completion.token_ids for completion in each.completions] for each in jobs]


def varied_jobs():
    rng = random.Random(0)
    ends = [rng.choices(range(256), k=rng.randint(0, 40)) * bool(i) for i in range(8)]
    return [job([0, 1, 2, *end], 6, 10 * i, temperature=0.4) for i, end in enumerate(ends)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("join_every", [0, 3])
def test_logprobs_are_those_of_a_plain_forward_pass(tiny_model, architecture, join_every):
    network, jobs = load_plain(tiny_model(architecture)), varied_jobs()
    assert supports_trees(network) == (architecture != "windowed")
    decode(load_plain(tiny_model(architecture)), jobs, join_every=join_every)
    for each in jobs:
        for completion in each.completions:
            expected = plain_logprobs(network, each.prompt, completion.token_ids, 0.4)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert (completion.finish_reason == "stop") == (completion.token_ids[-1] in STOP_IDS)
    assert {a.finish_reason for each in jobs for a in each.completions} == {"stop", "length"}


def test_a_completion_does_not_depend_on_its_batch(tiny_model):
    together, alone = (
        decode(load_plain(tiny_model()), varied_jobs(), batch_tokens=most) for most in (4096, 1)
    )
    assert together == alone


@pytest.mark.parametrize("logits_at_once", [1, 1000, 1 << 23])
def test_jobs_in_one_batch_keep_their_own_settings(tiny_model, monkeypatch, logits_at_once):
    def jobs():
        kinds = [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.3}, {"temperature": 0.4}]
        return [job([1, i % 2], 1 + i % 4, 10 * i, **kind) for i, kind in enumerate(kinds * 3)]

    network = load_plain(tiny_model())
    alone = [decode(network, [each])[0] for each in jobs()]
    monkeypatch.setattr(sampling, "_MAX_LOGITS_PER_CHUNK", logits_at_once)
    assert decode(network, jobs()) == alone


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.3}])
def test_one_logit_that_is_not_a_number_is_an_error(settings):
    logits = torch.arange(16.0).reshape(2, 8)
    logits[1, 5] = torch.nan
    with pytest.raises(RollmillError, match="not a number"):
        sampling.sample_tokens(logits, [SamplingSettings(**settings)] * 2, [[0.5], [0.5]])


@pytest.mark.parametrize("vocabulary", [100, 256, 1000])
def test_a_uniform_number_picks_the_token_of_a_running_sum_and_never_an_impossible_one(vocabulary):
    torch.manual_seed(0)
    logits = torch.randn(vocabulary)
    logits[:3] = logits[40:90] = logits[120:300] = logits[-2:] = -torch.inf
    uniforms = [0.0, 1 - 2**-53, *torch.rand(500).tolist()]
    [sampled] = sampling.sample_tokens(logits[None], [SamplingSettings()], [uniforms])
    ends = logits.double().softmax(0).cumsum(0)
    points = torch.tensor(uniforms, dtype=torch.float64) * ends[-1]
    assert [token for token, _ in sampled] == torch.searchsorted(ends, points, right=True).tolist()
    assert all(logprob > -torch.inf for _, logprob in sampled)


def test_the_cache_grows_no_larger_than_its_completions_can_fill(tiny_model):
    decoder = Decoder(load_plain(tiny_model()), frozenset(), 4096)
    decoder.waiting.append(job([1, 2], 16, max_tokens=40))
    for _ in range(39):
        decoder.step()
    rows, _, width, _ = decoder._cache._layers[0].buffers[0].shape
    assert rows == 16 and width <= 42


def test_greedy_completions_are_those_of_transformers(tiny_model):
    network, prompt = load_plain(tiny_model()), [4, 5, 6, 7]
    expected = network.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=12, eos_token_id=list(STOP_IDS)
    )
    assert decode(network, [job(prompt, 2, temperature=0)]) == [[expected[0, 4:].tolist()] * 2]


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.3}, {}])
def test_tokens_are_sampled_with_their_stored_probabilities(tiny_model, cut):
    network, many = (
        load_plain(tiny_model()),
        job([4, 5], 4000, max_tokens=1, temperature=0.5, **cut),
    )
    decode(network, [many])
    sampled = Counter(
        (completion.token_ids[0], completion.logprobs[0]) for completion in many.completions
    )
    for (_, logprob), count in sampled.items():
        assert count / 4000 == pytest.approx(torch.tensor(logprob).exp().item(), abs=0.025)
    if cut:
        ranked = (
            (network(torch.tensor([[4, 5]])).logits[0, -1] / 0.5).softmax(0).sort(descending=True)
        )
        allowed = cut.get("top_k") or int((ranked.values.cumsum(0) < 0.3).sum()) + 1
        assert {token for token, _ in sampled} == set(ranked.indices[:allowed].tolist())


@pytest.mark.parametrize(("requests", "count"), [(1, 16), (16, 1)])
def test_shared_prefixes_and_identical_completions_are_computed_once(tiny_model, requests, count):
    network, computed = load_plain(tiny_model()), []
    decoder = Decoder(network, frozenset(), 4096)
    network.model.embed_tokens.register_forward_hook(lambda _, i, o: computed.append(i[0].numel()))
    prompts = [[*range(50), end] for end in (70, 71)] * requests
    decoder.waiting.extend(job(prompt, count, temperature=0, max_tokens=3) for prompt in prompts)
    while decoder.busy:
        decoder.step()
    assert computed == [52, 2, 2]


def test_a_short_request_ends_while_a_long_one_goes_on(tiny_model):
    decoder = Decoder(load_plain(tiny_model()), frozenset(), 4096)
    long, short = job([1, 2], 2, max_tokens=50), job([3, 4], 2, max_tokens=2)
    decoder.waiting.append(long)
    decoder.step()
    decoder.waiting.append(short)
    decoder.step()
    decoder.step()
    assert short.done.done() and not long.done.done()


@pytest.mark.parametrize("architecture", ["llama", "windowed"])
def test_requests_for_one_long_prompt_compute_it_once(tiny_model, monkeypatch, architecture):
    monkeypatch.setattr("rollmill.pipeline.engines.embedded.kv_cache._PREFILL_TOKENS", 16)
    monkeypatch.setattr(f"{Decoder.__module__}._MAX_PREFILL_TOKENS_PER_STEP", 32)
    network, prompt, lengths = load_plain(tiny_model(architecture)), list(range(100)), []
    [together] = decode(network, [job(prompt, 4)])
    network.get_input_embeddings().register_forward_hook(
        lambda module, given, output: lengths.append(given[0].shape[1])
    )
    apart = decode(network, [*(job(prompt, 1, seed) for seed in range(4)), job([1, 2], 1)])
    assert [completion for [completion] in apart[:4]] == together
    assert sum(length >= len(prompt) for length in lengths) == 1
