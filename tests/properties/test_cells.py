"""What is read out of a row: JSON in a cell, conversations, tests, labels and Atropos's lines."""

import json
from contextlib import suppress
from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rollmill.pipeline.datasets.export.verl_tests import apart_from_tests
from rollmill.pipeline.datasets.importing.conversations import marked_turns
from rollmill.pipeline.datasets.importing.groups import read_group
from rollmill.pipeline.datasets.importing.letter_dumps import read_dump
from rollmill.pipeline.envs.math_code.cells import nested
from rollmill.pipeline.envs.math_code.judge_cases import judge_suite
from rollmill.pipeline.envs.registry import environment_class
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.evaluation.calibration import read_labels
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.scoring.code.suites import CallSuite
from rollmill.pipeline.scoring.judges.conversations import turns_in
from support.strategies import damaged, json_values, scalars, soup

cell_soup = soup(*"[]{}(),:'\"\\\n\r 1#", "'a'", "1j", '"\\ud800"', "'role'", "None", "1e999")
oddities = json_values(("role", "content", "text"), scalars | cell_soup)
words = soup("word", " ", "\n", "'", '"', "}", "\\", "é").map("a{}z".format)
conversations = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": words}),
    min_size=1,
    max_size=4,
)
TURNS = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
CALLS = {"inputs": [[1]], "outputs": [[2]], "fn_name": "f"}
ROWS = [
    ("letter-counting", {"Prompt": "How many?", "Answer": {"a": 1}, "DifficultyLevel": 2}),
    ("math", {"prompt": TURNS, "solutions": ["\\boxed{2}"], "extra_info": {"answer": "2"}}),
    ("math", {"prompt": "1 + 1?", "reward_model": {"ground_truth": ["2"]}}),
    ("code", {"question": "Add.", "input_output": CALLS, "solutions": ["pass"]}),
    ("code", {"text": "Add.", "test_list": ["assert f(1)"], "test_imports": [], "code": "f = id"}),
    ("code", {"prompt": "def f():", "test": "def check(f): assert f()", "entry_point": "f"}),
    ("humor", {"messages": TURNS, "system": "Be brief.", "style": "dry"}),
]
GROUP = {
    "tokens": [[1, 2]],
    "masks": [[-100, 2]],
    "scores": [1.0],
    "messages": [TURNS],
    "inference_logprobs": [[1.0, -0.5]],
}
ROLLOUT = {"conversation": TURNS, "score": 1, "expected_counts": {"a": 1}, "difficulty_level": 1}
DUMP = {"item_id": "a", "group_average_score": 0.5, "rollouts": [ROLLOUT]}


@cache
def environment(name):
    kind = environment_class(name)
    return kind(kind.Settings(name=name))


@given(st.lists(json_values()), st.sampled_from([json.dumps, repr]))
def test_a_cell_comes_back_from_json_and_from_pythons_syntax(value, write):
    assert nested(write(value)) == value


@settings(max_examples=300)
@given(cell_soup.map("[{}]".format))
@example("[1,\r2]")
def test_any_cell_is_json_or_stays_text(text):
    with suppress(BadRowError):
        value = nested(text)
        assert value == text or json.loads(json.dumps(value)) == value


@given(conversations, st.sampled_from([json.dumps, repr, list]))
def test_a_conversation_comes_back_from_a_cell(turns, write):
    assert turns_in(write(turns)) == turns


@pytest.mark.parametrize(("name", "row"), ROWS)
@given(st.data(), st.booleans())
def test_a_damaged_row_gives_a_storable_task_or_its_reason(name, row, data, as_text):
    assert environment(name).task_from(Row(row, "")).prompt
    column = data.draw(st.sampled_from(list(row)))
    value = data.draw(damaged(row[column], oddities))
    with suppress(BadRowError):
        fields = row | {column: json.dumps(value) if as_text else value}
        task = environment(name).task_from(Row(fields, ""))
        assert task.prompt[-1]["role"] == "user"
        assert json.dumps([task.prompt, task.answer, task.payload], ensure_ascii=False).encode()


@pytest.mark.parametrize("name", ["math", "humor"])
def test_half_an_emoji_in_a_cells_json_is_replaced(name):
    row = {"messages": json.dumps([{"role": "user", "content": "\ud83d?"}]), "answer": "1"}
    assert environment(name).task_from(Row(row, "")).prompt[0]["content"].startswith("\ufffd?")


@given(damaged({"prompt": TURNS[:1], "output_1": "A.", "output_2": "B.", "label": 1}, oddities))
def test_a_damaged_label_is_one_of_three_or_refused(tmp_path_factory, row):
    path = tmp_path_factory.getbasetemp() / "labels.jsonl"
    path.write_text(json.dumps(row))
    with suppress(InputError):
        assert {pair.label for pair in read_labels(Source(path=str(path)))} <= {-1, 0, 1}


@given(st.lists(st.tuples(st.lists(json_values(), max_size=3), json_values()), min_size=1))
def test_calls_come_back_from_verls_form(cases):
    written = [(json.dumps(arguments), [json.dumps(result)]) for arguments, result in cases]
    payload = json.dumps({"tests": CallSuite(function="f", cases=written).model_dump()})
    suite = judge_suite(json.loads(apart_from_tests(None, payload)[0]))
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
    assert marked_turns("".join(template.format(**turn) for turn in turns)) == turns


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
