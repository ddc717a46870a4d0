"""Conversations with tool calls, in each of the shapes that `import` reads."""

import json
from pathlib import Path

import pyarrow as pa
import pytest

from rollmill.pipeline.datasets.importer.episodes import read_conversation
from rollmill.pipeline.inputs.rows import BadRowError
from rollmill.schemas.records import plain_messages
from support.runs import read
from support.synthetic_runs import TOOLS, called, said

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Sum?"}
ADD = {"name": "add", "arguments": {"a": 1, "b": 2}}
SEARCH = {"name": "search", "arguments": {"query": "é", "sites": []}}
WHOLE = [
    *(SYSTEM, USER),
    *called(*ADD.values(), "3", "<think>Add.</think>"),
    *called(*SEARCH.values(), "Error: none", id="call_1"),
    said("It is 3."),
]
FUNCTIONS = [tool["function"] for tool in TOOLS]
HERMES = (
    "Be brief. You are provided with function signatures within <tools></tools> XML tags.\n"
    f"<tools>\n{TOOLS!r}\n</tools>\nReturn each call within <tool_call></tool_call> tags:\n"
    "<tool_call>\n{'arguments': <args-dict>, 'name': <function-name>}\n</tool_call>"
)
QWEN = (
    "Be brief.\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n"
    + "\n".join(map(json.dumps, TOOLS))
    + "\n</tools>\n\nReturn a json object:\n<tool_call>\n{...}\n</tool_call>"
)


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def tagged(system, result_role, write):
    return sharegpt(
        *(("system", system), ("human", "Sum?")),
        ("gpt", f"<think>Add.</think>\n<tool_call>\n{write(ADD)}\n</tool_call>"),
        (result_role, "<tool_response>\n3\n</tool_response>"),
        ("gpt", f"<tool_call>\n{write(SEARCH)}\n</tool_call>\n"),
        (result_role, "<tool_response>\nError: none\n</tool_response>\n"),
        ("gpt", "It is 3."),
    )


LEGACY = [
    SYSTEM,
    {"role": "user", "content": [{"type": "text", "text": "Su"}, {"type": "text", "text": "m?"}]},
    {"role": "assistant", "content": None, "reasoning_content": "Add.", "function_call": ADD},
    {"role": "function", "name": "add", "content": 3},
    {"role": "assistant", "function_call": SEARCH, "refusal": None},
    {"role": "function", "name": "search", "content": "Error: none"},
    said("It is 3.") | {"weight": 1},
]
SHAREGPT = sharegpt(
    *(("human", "Sum?"), ("gpt", "<think>Add.</think>")),
    *(("function_call", json.dumps(ADD)), ("observation", "3")),
    *(("function_call", json.dumps([SEARCH])), ("observation", "Error: none")),
    ("gpt", "It is 3."),
)
SHAPES = [
    {"messages": WHOLE, "tools": TOOLS},
    {"messages": json.dumps(WHOLE), "tools": json.dumps(TOOLS)},
    {"messages": LEGACY, "functions": FUNCTIONS},
    {"conversations": SHAREGPT, "system": "Be brief.", "tools": json.dumps(FUNCTIONS)},
    {"conversations": tagged(HERMES, "tool", repr)},
    {"conversations": tagged(QWEN, "human", json.dumps)},
]


def write(lines):
    Path("lines.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return "lines.jsonl"


def test_every_shape_gives_the_same_row(cli):
    cli("import", write(SHAPES), "--out", "run")
    rows = read("run")
    assert len(rows) == len(SHAPES)
    for row in rows:
        assert (plain_messages(row["messages"]), json.loads(row["tools"])) == (WHOLE, TOOLS)
        assert (row["prompt"], row["completion"]) == ([SYSTEM, USER], "It is 3.")
        counts = [row[name] for name in ("turns", "tool_call_count", "tool_error_count")]
        assert (counts, row["stop_reason"], row["metadata"]) == ([3, 2, 1], "done", "{}")
        assert (row["source"], row["pass_rate"]) == ("demonstration", None)
    originals = [task["original_prompt"] for task in read("run", "tasks")]
    assert [own and own[0]["content"] for own in originals] == [None, HERMES, QWEN]


def test_the_nulls_that_arrow_fills_in_are_no_arguments():
    turns = [USER, said("") | {"tool_calls": [{"function": ADD}, {"function": SEARCH}]}]
    found = read_conversation(pa.array(turns).to_pylist(), pa.array(TOOLS).to_pylist())
    calls = [call["function"] for call in found.messages[1]["tool_calls"]]
    assert [json.loads(own["arguments"]) for own in calls] == [
        ADD["arguments"],
        SEARCH["arguments"],
    ]
    assert found.tools == TOOLS


@pytest.mark.parametrize(
    "results",
    [
        [{"role": "tool", "content": "3"}, {"role": "tool", "content": "[]"}],
        [{"role": "tool", "name": "search", "content": []}, {"role": "tool", "content": "3"}],
        [{"role": "tool", "tool_call_id": "call_0", "content": "[]"}, {"role": "tool", "text": 3}],
        [{"role": "observation", "content": "[3, []]"}],
    ],
)
def test_each_result_finds_its_call(results):
    calls = said("") | {"tool_calls": [ADD, SEARCH | {"id": "call_0"}]}
    _, reply, *answers = read_conversation([USER, calls, *results]).messages
    assert [call["id"] for call in reply["tool_calls"]] == ["call_1", "call_0"]
    assert {own["tool_call_id"]: own["content"] for own in answers} == {
        "call_1": "3",
        "call_0": "[]",
    }


def test_talk_of_tags_is_no_call_and_a_greeting_is_no_reply():
    turns = [
        {"role": "system", "content": "Explain <tools></tools>."},
        *(said("Hello."), USER, said("Write <tool_call>, then JSON."), USER),
    ]
    found = read_conversation(turns)
    assert (found.messages, found.prompt_length, found.columns()["turns"]) == (turns, 3, 1)


@pytest.mark.parametrize(
    ("turns", "tools", "words"),
    [
        ([], None, "not a list of one or more messages"),
        ([SYSTEM, USER], None, "no reply"),
        ([USER, {"role": "critic"}], None, "role of message 2 is 'critic'"),
        ([USER, WHOLE[3], said("3")], None, "message 2 is a tool's result, and no call"),
        ([USER, WHOLE[2], WHOLE[5]], None, "message 3 answers the call 'call_1'"),
        ([USER, WHOLE[2], said("3")], None, "message 3 follows a tool call"),
        ([USER, said("") | {"tool_calls": [{"id": "x"}]}], None, "call in message 2 has no `name`"),
        (
            [USER, said('<tool_call>{"name": </tool_call>')],
            TOOLS,
            "call in message 2 is not a JSON",
        ),
        ([USER, said("3") | {"weight": 0}], None, "`weight`"),
        ([USER | {"content": [{"type": "image_url", "image_url": "x"}]}], None, "'image_url'"),
        ([USER, said("3")], "[{", "`tools` is not a JSON"),
        ([USER, said("3")], [{"type": "web_search"}], "tool 1 is not a function"),
    ],
)
def test_a_bad_conversation_names_its_cause(turns, tools, words):
    with pytest.raises(BadRowError, match=words):
        read_conversation(turns, tools)


def test_a_score_is_not_taken_for_right_unasked(cli):
    lines = [{"messages": WHOLE, "reward": own, "id": own, "by": "me"} for own in (0.2, 0.9)]
    assert "--correct-from" in cli("import", write(lines), "--out", "run", code=2).message
    cli("import", "lines.jsonl", "--out", "run", "--correct-from", 0.5)
    names = ("source", "correct", "reward", "task_id", "metadata")
    assert [tuple(map(row.get, names)) for row in read("run")] == [
        ("imported", False, 0.2, "0.2", '{"by": "me"}'),
        ("imported", True, 0.9, "0.9", '{"by": "me"}'),
    ]
    lines = [{"messages": WHOLE, "label": False}, {"messages": WHOLE, "reward": None}]
    skipping = cli("import", write(lines), "--out", "other", "--skip-bad-lines")
    assert "score is empty" in skipping.err and [row["correct"] for row in read("other")] == [False]
