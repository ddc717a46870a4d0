"""What is taken for a key before Prefect sees it, and what is not."""

import traceback

import pytest

from rollmill.flows.orchestration.keys import failures_without_keys, parameters_without_keys
from rollmill.pipeline.errors import InputError, RollmillError

KEY = "k3y0f1no2known3shape"


@pytest.mark.parametrize(
    "parameters",
    [
        {"base_url": f"https://me:{KEY}@example.com/v1"},
        {"base_url": ["https://example.com/v1", f"https://example.com/v1?code={KEY}"]},
        {"model": f"sk-{KEY}"},
        {"set": {"policy.api_key": KEY}},
        {"set": {"judge": {"api_key_env": KEY}}},
        {"set": {"policy.extra_body.headers": {"Authorization": f"Basic {KEY}"}}},
        {"set": {"policy.extra_body": {"sources": [{"auth": {"key": KEY}}]}}},
        {"set": {"policy.extra_body.extra_headers.X-Gateway": KEY}},
        {"set": {"policy.headers": {"X-Gateway": KEY}}},
        {"set": {"policy.server.env.HF_TOKEN": KEY}},
        {"set": {"policy.server.args": ["--api-key", KEY]}},
        {"set": {"policy.server.args": [f"--hf-token={KEY}"]}},
    ],
)
def test_a_key_is_hidden_wherever_it_was_put(parameters):
    hidden = parameters_without_keys(parameters)
    assert KEY not in str(hidden)
    assert parameters_without_keys(hidden) == hidden


def test_other_parameters_stay_as_they_are(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    fields = {
        "policy.api_key_env": "TEACHER_KEY",
        "policy.headers": {"Authorization": "GATEWAY_KEY"},
        "judge.headers.Authorization": "GATEWAY_KEY",
        "policy.extra_body": {"search": {"api_key": "${SEARCH_KEY}"}},
        "policy.chat_template_kwargs": {"eos_token": "<|im_end|>"},
        "policy.server.args": ["--tokenizer", "owner/tokenizer", "--max-num-batched-tokens=819200"],
        "env.answer_key": "solution",
        "sampling.max_tokens": 4096,
    }
    parameters = {"runs": ["hf://datasets/me/mine@main"], "out": "runs/postgres", "set": fields}
    assert parameters_without_keys(parameters) == parameters


@pytest.mark.parametrize("raised, shown", [(InputError, InputError), (OSError, RollmillError)])
def test_a_failure_and_its_causes_show_no_key(monkeypatch, raised, shown):
    monkeypatch.setenv("TEACHER_API_KEY", KEY)
    with pytest.raises(shown) as failure, failures_without_keys():
        raise raised(f"refused {KEY}") from ValueError(KEY)
    assert "refused [hidden-key]" in str(failure.value)
    assert KEY not in "".join(traceback.format_exception(failure.value))
