"""Property tests of what `export` writes and `import` reads."""

import json
from contextlib import suppress

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill.pipeline.datasets.export import replies
from rollmill.pipeline.datasets.export.prompts import split_off_tests
from rollmill.pipeline.datasets.importer.atropos import read_dump, read_group
from rollmill.pipeline.datasets.importer.conversations import parse_chat_text
from rollmill.pipeline.envs.math_code.suite_readers import input_output_suite
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.scoring.code.suites import CallSuite
from rollmill.pipeline.scoring.verdict import after_thinking
from support.strategies import TURNS, conversations, damaged, json_values, oddities, soup

GROUP = {
    "tokens": [[1, 2]],
    "masks": [[-100, 2]],
    "scores": [1.0],
    "messages": [TURNS],
    "inference_logprobs": [[1.0, -0.5]],
}
ROLLOUT = {"conversation": TURNS, "score": 1, "expected_counts": {"a": 1}, "difficulty_level": 1}
DUMP = {"item_id": "a", "group_average_score": 0.5, "rollouts": [ROLLOUT]}


@given(st.lists(st.tuples(st.lists(json_values(), max_size=3), json_values()), min_size=1))
def test_calls_come_back_from_verls_form(cases):
    written = [(json.dumps(arguments), [json.dumps(result)]) for arguments, result in cases]
    payload = json.dumps({"tests": CallSuite(function="f", cases=written).model_dump()})
    suite = input_output_suite(json.loads(split_off_tests(None, payload)[0]))
    assert [(json.loads(given), json.loads(wanted)) for given, [wanted] in suite.cases] == cases


@pytest.mark.parametrize(
    "template",
    [
        "<|im_start|>{role}\n{content}<|im_end|>\n",
        "<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|><|end_of_text|>",
        "<start_of_turn>{role}\n{content}<end_of_turn>\n",
    ],
)
@given(conversations)
def test_a_conversation_comes_back_from_a_chat_template(template, turns):
    assert parse_chat_text("".join(template.format(**turn) for turn in turns)) == turns


ids = st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=5)


@given(st.lists(st.tuples(ids, ids, st.floats(-9, 9)), min_size=1, max_size=4))
def test_an_atropos_group_comes_back(rollouts):
    line = {
        "tokens": [prompt + reply for prompt, reply, _ in rollouts],
        "masks": [[-100] * len(prompt) + reply for prompt, reply, _ in rollouts],
        "scores": [score for _, _, score in rollouts],
    }
    read = read_group(Row(line, ""), None, None).rollouts
    assert [
        (r["prompt_token_ids"], r["completion_token_ids"], r["reward"]) for r in read
    ] == rollouts


@settings(max_examples=200)
@pytest.mark.parametrize(
    ("line", "read"), [(GROUP, lambda row: read_group(row, None, 0.5)), (DUMP, read_dump)]
)
@given(st.data())
def test_a_damaged_atropos_line_gives_rollouts_or_its_reason(line, read, data):
    column = data.draw(st.sampled_from(list(line)))
    with suppress(BadRowError):
        fields = line | {column: data.draw(damaged(line[column], oddities))}
        [rollout] = read(Row(fields, "")).rollouts
        assert rollout["score"] in (0, 1)
        assert json.dumps(rollout, allow_nan=False)


tags = soup("<think>", "</think>", "</THINK>", "<answer>", "</answer>", "3", " ", "\n", most=7)


@given(tags)
def test_thinking_agrees_with_a_plain_reading_and_with_the_exports(text):
    closed = text.lower().rfind("</think>")
    rest = text if closed < 0 else text[closed + len("</think>") :]
    assert after_thinking(text) == (None if "<think>" in rest else rest)
    [stripped] = replies.strip_thinking(pl.DataFrame({"completion": [text]}))["completion"]
    assert stripped.strip() == rest.strip()
