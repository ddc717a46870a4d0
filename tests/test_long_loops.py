"""Inputs so long that work which grew with their square would take minutes."""

import json
import runpy
import signal
import unicodedata

import pytest

from rollmill.pipeline.datasets.export.prompts import split_off_tests
from rollmill.pipeline.datasets.importer.conversations import parse_chat_text
from rollmill.pipeline.envs.humor import similarity
from rollmill.pipeline.inputs.rows import read_rows
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.scoring.code.extraction import last_program
from rollmill.pipeline.scoring.code.suites import CallSuite
from rollmill.pipeline.scoring.math.comparison import equivalent
from rollmill.pipeline.scoring.math.extraction import final_answer
from rollmill.pipeline.scoring.verdict import after_thinking
from support.paths import ROOT

MATCHING = runpy.run_path(str(ROOT / "benchmarks" / "matching.py"))
CPU_LIMIT_S = 15


@pytest.fixture(autouse=True)
def cpu_limit():
    """Each test takes a second or so. Load on the machine does not count as CPU time."""
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("The work is not linear."))
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_LIMIT_S)
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


@pytest.mark.parametrize("name", MATCHING["MATCHERS"])
def test_no_loop_makes_a_matcher_raise(name):
    for loop in MATCHING["LOOPS"]:
        for text in MATCHING["looping"](*loop, 5000):  # past Python's limits on digits and depth
            MATCHING["match"](MATCHING["MATCHERS"][name], text)


@pytest.mark.parametrize("unit", ["<think>", "\\boxed{", "```\n```\n", " ", "1"])
def test_an_answer_is_found_after_a_long_loop(unit):
    loop = unit * (1_000_000 // len(unit)) + ("</think>" if unit == "<think>" else "\n")
    assert after_thinking(f"{loop}</think>18") == "18"
    assert final_answer(f"{loop}\\boxed{{18}}") == "18"
    assert last_program(f"{loop}```python\npass\n```") == "pass\n"


@pytest.mark.parametrize("unit", [" ", "1", "#", "*", "\n", "A:\n", "answer is ", "answer *"])
def test_an_answer_without_a_box_is_found_after_a_long_loop(unit):
    """A box ends the search at once, so only a reply without one has its sentences read."""
    assert final_answer(f"So{unit * (1_000_000 // len(unit))}\nThe answer is 18.") == "18"


def test_a_reply_that_repeats_its_end_mark():
    reply = "<|im_end|>\n" * 500_000 + "more"
    assert parse_chat_text(f"<|im_start|>assistant\n{reply}<|im_end|>")[0]["content"] == reply


def test_a_reply_of_combining_marks():
    marks = "\u0315\u0300"
    assert unicodedata.normalize("NFD", marks) != marks
    assert 0 < similarity("A joke " + marks * 200_000, "A joke") < 1e-4


def test_a_long_name_in_a_gold_equation():
    assert not equivalent("x" * 80 + "+1 = 3", "3", lambda gold, answer: False)


def test_a_call_with_many_arguments():
    suite = CallSuite(function="f", cases=[(json.dumps(["x" * 40] * 300_000), ["1"])])
    truth, _ = split_off_tests(None, json.dumps({"tests": suite.model_dump()}))
    assert json.loads(truth)["inputs"][0].count("\n") == 299_999


def test_a_table_in_which_every_line_leaves_a_quote_open(tmp_path):
    (path := tmp_path / "rows.csv").write_text("prompt,answer\nWhy?,So.\n" + 'a","b\n' * 100_000)
    source, skipped = Source(path=str(path), skip_bad_rows=True), []
    rows = read_rows(source, lambda row: row.fields, expected=["prompt"], on_skip=skipped.append)
    assert (list(rows), len(skipped)) == ([{"prompt": "Why?", "answer": "So."}], 100_000)
