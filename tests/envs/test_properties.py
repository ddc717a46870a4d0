"""Property tests of what environments read out of a row or a reply."""

import json
import re
import unicodedata
from contextlib import suppress
from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rollmill.pipeline.envs.columns.cells import nested
from rollmill.pipeline.envs.columns.conversations import turns_in
from rollmill.pipeline.envs.humor import is_same, similarity
from rollmill.pipeline.envs.letter_counting import (
    FormatError,
    answer_text,
    parse_counts,
)
from rollmill.pipeline.envs.registry import environment_class
from rollmill.pipeline.envs.splits import shuffled_position
from rollmill.pipeline.inputs.rows import BadRowError, Row
from support.strategies import (
    TURNS,
    cell_soup,
    conversations,
    damaged,
    json_values,
    oddities,
    scalars,
    soup,
)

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


tags = soup("<think>", "</think>", "</THINK>", "<answer>", "</answer>", "3", " ", "\n", most=7)


@settings(max_examples=300)
@given(st.builds("{}<think>{}</think><answer>3</answer>{}".format, tags, tags, tags) | tags)
def test_the_letter_counting_format_agrees_with_its_grammar(text):
    grammar = (
        r"\s*(?:<think>(?:(?!</?think>).)*</think>\s*|(?!.*</?think>))"
        r"<answer>((?:(?!</?(?:answer|think)>).)*)</answer>\s*"
    )
    expected, found = re.fullmatch(grammar, text, re.DOTALL | re.IGNORECASE), None
    with suppress(FormatError):
        found = answer_text(text, thinking_required=False)
    assert found == (expected and expected[1].strip())


@given(st.integers(-3, 10**8) | st.dictionaries(st.text(max_size=1), scalars) | json_values())
def test_counts_come_back_and_nothing_else_passes(value):
    counts = value.values() if isinstance(value, dict) else [value]
    is_valid = all(type(n) is int and n >= 0 for n in counts)
    try:
        assert parse_counts(json.dumps(value)) == value and is_valid
    except FormatError:
        assert not is_valid or value >= 10**9


@given(soup("é", "e", " ", "각", "\n", "ệ").map("a{}".format), st.integers(1, 300))
def test_a_joke_is_itself_however_its_accents_are_stored(text, times):
    composed, decomposed = (unicodedata.normalize(form, text * times) for form in ("NFC", "NFD"))
    assert is_same(composed, decomposed)
    assert similarity(composed, decomposed) == 1


def test_the_order_of_tasks_is_the_released_one():
    places = [(index, size) for size in (7, 70_001) for index in (0, 1, 6, 7, 10**6)]
    found = [shuffled_position(index, size, 3, "train", 1) for index, size in places]
    assert found == [5, 3, 1, 6, 6, 57372, 52488, 61512, 23763, 58140]
