"""`rollmill show`, on runs whose rows are dictated."""

from pathlib import Path

import pytest

import rollmill
from rollmill.pipeline.store.journal import has_unsealed_rows
from support.paths import TESTS
from support.runs import wait_until
from support.synthetic_runs import (
    as_episode,
    called,
    evaluation,
    groups,
    new_run,
    said,
    use_tools,
    write_run,
)

CONVERSATION = """\
tools offered:
    add(a: integer, b: integer): Does add.
    search(query: string, sites: array): Does search.

user (prompt):
    Answer briefly. What is puzzle 0?

--- turn 1: 7 tokens, version 2 ---

thinking:
    Try it.

call of add:
    a: "1"
    code:
      x = 1
      print(x)

error of add:
    Error: no code

--- turn 2: 9 tokens, versions 2 to 3 ---

assistant:
    Is it 0?

user:
    Go on.
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rows = groups(3, change=use_tools, size=12, rounds=3)
    for row in rows[-12:]:
        row.status, row.error, row.score = "env_error", "KeyError: 'door'", None
    [first, *_] = rows
    code = {"a": "1", "code": "x = 1\nprint(x)"}
    turns = called("add", code, "Error: no code", "<think>Try it.</think>")
    as_episode(
        first, [*turns, said("Is it 0?"), {"role": "user", "content": "Go on."}], "max_turns"
    )
    first.version_start, first.version_end, first.completion_tokens = 2, 3, 16
    first.segments = [
        {"length": length, "origin": "sampled" if version else "environment", "version": version}
        for length, version in [(7, 2), (20, None), (4, 2), (5, 3)]
    ]
    return write_run(tmp_path_factory.mktemp("shown") / "run", rows + evaluation(1, 0.5, 2))


def test_the_whole_conversation_and_then_its_verdict(cli, run):
    shown = cli("show", run, "g0-0").out
    assert shown.startswith(CONVERSATION)
    facts = [" ".join(line.split()) for line in shown.removeprefix(CONVERSATION).splitlines()]
    assert {
        "policy versions 2 to 3",
        "tool calls 1, of which 1 failed",
        "stop reason max_turns",
        "usage 10 prompt tokens, 16 sampled tokens",
        "verdict right, score 1, reward 1",
    } <= set(facts)
    failed = rollmill.show(run, "g2-0").summary
    assert "env_error:\n    KeyError: 'door'" in failed and "none (env_error)" in failed


@pytest.mark.parametrize(
    ("part", "found"), [(None, "g1-0"), ("g1-1", "g1-1"), ("2-1", "g2-1"), ("e1-0", "e1-0-0")]
)
def test_which_rollout_is_shown(cli, run, part, found):
    row = cli("show", run, *[part] * bool(part), "--json").json()
    assert row["rollout_id"] == found
    assert row["messages"][0] == row["prompt"][0] and "logprobs" not in row


@pytest.mark.parametrize(
    ("part", "phrase"),
    [("g1", "of 12 rollouts' ids: g1-0, "), ("g_-0' OR 1=1", "no rollout with 'g_-0' OR 1=1'")],
)
def test_an_id_that_is_unknown_or_ambiguous(cli, run, part, phrase):
    assert phrase in cli("show", run, part, code=2).message


def test_a_run_in_progress_whose_text_would_command_a_terminal(cli):
    text = "\x1b[2J\x1b]0;title\x07\r\x9b\u202e[red]\n--- turn 9 ---\nassistant:"
    [row] = groups(1, size=1)
    as_episode(row, [*called(text, '{"a": "\\u001b\\ud800\\n"}', text, text), said(text)])
    row.given_answer = text
    writer = new_run("run")
    try:
        assert "no finished rollout" in cli("show", "run", code=2).message
        writer.commit([row])
        wait_until(lambda: has_unsealed_rows(Path("run/journal")))
        shown = cli("show", "run").out
    finally:
        writer.close()
    assert all(line.isprintable() for line in shown.split("\n"))
    assert shown.count(r"    \x1b[2J\x1b]0;title\x07\r\x9b\u202e[red]") == 3
    assert "\n--- turn 9" not in shown and shown.count("\nassistant:") == 2


def test_a_run_of_format_1():
    shown = rollmill.show(TESTS / "fixtures/format-1/run")
    assert "Why 32?\n\n--- turn 1: 4 tokens, version 0 ---\n\nassistant:\n" in shown.summary
    assert shown.figures["messages"][-1]["content"] == shown.figures["completion"]
