"""Property tests of what is read out of a server's reply."""

import json
import time
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill.pipeline.engines.base import RequestError
from rollmill.pipeline.engines.http.client import PARSE_ERRORS
from rollmill.pipeline.engines.http.config import ClientConfig
from rollmill.pipeline.engines.http.errors import TransientError, classify
from rollmill.pipeline.engines.openai.response import read_samples
from rollmill.pipeline.engines.vllm.protocol import read_choices
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.recipe.engine import EngineSettings
from support.strategies import damaged, json_values, soup

KEY = "a-key-of-some-length"
CHAT = {
    "choices": [{"message": {"content": "So.", "reasoning": "Hm."}, "finish_reason": "stop"}],
    "usage": {"completion_tokens": 3, "prompt_tokens": 5},
}
CHOICE = {
    "index": 0,
    "finish_reason": "stop",
    "token_ids": [7],
    "logprobs": {"token_logprobs": [0]},
}


def fault(status=429, headers=None, content=b""):
    config = ClientConfig("http://localhost", EngineSettings(model="any"))
    config.key = KEY
    return classify(status, headers or {}, content, config)


@given(
    st.lists(st.text("ab \né", min_size=1), min_size=1, max_size=4),
    st.integers(0, 10**6),
    st.booleans(),
)
def test_chat_replies_come_back_and_share_out_their_tokens(texts, tokens, thinks):
    choices = [{"message": {"content": text, "reasoning": "Hm." * thinks}} for text in texts]
    samples = read_samples({"choices": choices, "usage": {"completion_tokens": tokens}}, "", str)
    assert [one.completion for one in samples] == ["<think>Hm.</think>" * thinks + t for t in texts]
    assert sum(one.completion_tokens for one in samples) == tokens


@settings(max_examples=300)
@given(damaged(CHAT, json_values(("text", "content")) | st.sampled_from([-1, 2**70, True])))
def test_a_damaged_chat_reply_is_storable_or_unreadable(reply):
    try:
        samples = read_samples(reply, "", str)
    except PARSE_ERRORS:
        return
    for sample in samples:
        assert (sample.status == "ok") == isinstance(sample.completion, str)
        for count in (sample.prompt_tokens, sample.completion_tokens):
            assert count is None or (type(count) is int and 0 <= count < 2**31)


@settings(max_examples=300)
@given(damaged(CHOICE, json_values()))
def test_a_damaged_vllm_reply_is_storable_or_unreadable(choice):
    try:
        [(token_ids, logprobs, _)] = read_choices({"choices": [choice]})
    except (*PARSE_ERRORS, InputError):
        return
    assert isinstance(token_ids, list) and len(token_ids) == len(logprobs)
    assert all(type(token) is int and 0 <= token < 2**31 for token in token_ids)


@pytest.mark.parametrize("logprobs", [None, {"content": []}, {"token_logprobs": [None]}])
def test_another_kind_of_server_is_told_from_vllm_whatever_its_logprobs(logprobs):
    reply = {"choices": [{"index": 0, "finish_reason": "stop", "logprobs": logprobs}]}
    with pytest.raises(InputError, match="--engine openai"):
        read_choices(reply)


bodies = json_values(("error", "message", "code"), soup(KEY, " ", "\ud800", "x" * 300) | st.none())


@given(st.integers(300, 599), bodies.map(json.dumps).map(str.encode) | st.binary())
def test_any_error_body_gives_a_short_message_without_the_key(status, content):
    error = fault(status, content=content)
    assert isinstance(error, RollmillError | RequestError | TransientError)
    assert KEY not in str(error) and len(str(error)) < 500 and str(error).encode()


@given(st.integers(0, 10**6))
def test_retry_after_comes_back_in_each_form(seconds):
    date, started = formatdate(int(time.time()) + seconds, usegmt=True), time.time()
    assert fault(headers={"retry-after": str(seconds)}).retry_after_s == seconds
    in_ms = fault(headers={"retry-after-ms": f"{seconds}000"})
    assert in_ms.retry_after_s == pytest.approx(seconds)
    wait = fault(headers={"retry-after": date}).retry_after_s
    assert seconds - 2 - (time.time() - started) <= wait <= seconds


@settings(max_examples=300)
@given(
    soup("Mon, ", "31 ", "Feb ", "Dec ", "9999 ", "0 ", "23:59 ", "GMT", "-", ":", "9" * 30, ".")
)
def test_any_retry_after_is_a_wait_or_ignored(value):
    wait = fault(headers={"retry-after": value}).retry_after_s
    assert wait is None or wait >= 0
