import json
import math
from collections import Counter
from pathlib import Path

import pytest

from rollmill.pipeline.statistics import wilson_interval
from support.runs import read
from support.scripted_server import counts_with, error


@pytest.fixture
def evaluate(cli, on_server):
    return lambda *arguments, **options: cli("evaluate", *on_server, *arguments, **options)


def test_a_constant_answer_scores_exactly_the_baseline(evaluate, server):
    server.reply = lambda *_: "<think></think><answer>1</answer>"
    figures = evaluate("--level", 1, "--json", "--out", "run").json()
    assert figures["accuracy"] == figures["constant_baseline"] == pytest.approx(0.5, abs=0.06)
    assert (figures["constant_answer"], figures["tasks"]) == ("1", 500)
    assert figures["interval"][0] < figures["accuracy"] < figures["interval"][1]
    assert {body["temperature"] for body in server.bodies} == {0.6}
    text = evaluate("--out", "run").out
    assert "95% interval" in text and "The best constant answer, 1," in text
    assert len(server.bodies) == 500


def test_accuracy_by_level_and_statistics(evaluate, server):
    def lost_in_long_texts(prompt, rng):
        return counts_with(1)(prompt, rng) if len(prompt.rpartition(" ")[2]) < 40 else "no idea"

    server.reply = lost_in_long_texts
    figures = evaluate("--set", "evaluation.tasks=50", "--json", "--out", "run").json()
    assert {
        level: (part["tasks"], part["accuracy"]) for level, part in figures["by_level"].items()
    } == {str(level): (5, level <= 5) for level in range(1, 11)}
    tasks = [json.loads(row["metadata"]) for row in read("run", "evals")]
    asked = Counter(letter for task in tasks for letter in task["letters"])
    entropy = -sum(n / asked.total() * math.log2(n / asked.total()) for n in asked.values())
    statistics = figures["statistics"]
    assert statistics["letter_entropy_bits"] == pytest.approx(entropy)
    assert statistics["text_length_max"] == max(len(task["text"]) for task in tasks)
    assert (statistics["think_format_error_rate"], statistics["answer_format_error_rate"]) == (
        0.5,
        0,
    )
    assert not read("run")


def test_errors_are_left_out_and_tried_again_on_resuming(evaluate, server):
    async def every_fourth_fails(request, body):
        return error(500, "oops") if len(server.bodies) % 4 == 0 else None

    server.reply, server.intercept = counts_with(1), every_fourth_fails
    arguments = [
        "--set",
        "evaluation.tasks=20",
        "--set",
        "policy.retries=0",
        "--json",
        "--out",
        "e",
    ]
    figures = evaluate(*arguments).json()
    assert (figures["accuracy"], figures["tasks"], figures["errors"]) == (1, 15, 5)
    server.intercept = None
    assert (evaluate(*arguments).json()["tasks"], len(server.bodies)) == (20, 25)


@pytest.mark.parametrize(
    "content",
    [
        b"Prompt,Answer,DifficultyLevel\nHow many a in banana?,3,1\n"
        b'Count a and n,"{""a"": 3, ""n"": 2}",2\n',
        (
            "Letters\r\n\r\nprompt;ANSWER;Difficulty Level\r\nHow many a in banana?; 3.0;1\r\n"
            'Count a and n;"<answer>{""a"":3,""n"":2}</answer>";2.0\r\n'
        ).encode("utf-16"),
    ],
)
def test_tasks_from_a_file(evaluate, server, content):
    Path("tasks.csv").write_bytes(content)
    server.reply = lambda *_: "<think></think><answer>3</answer>"
    figures = evaluate("--set", "evaluation.file=tasks.csv", "--json").json()
    assert {level: part["accuracy"] for level, part in figures["by_level"].items()} == {
        "1": 1,
        "2": 0,
    }
    for body in server.bodies:
        assert "<think>" in body["messages"][0]["content"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "tasks.csv"),
        ("Prompt,Answer\n", "tasks.csv"),
        ("Prompt,Answer\na,1\nb,true\n", "line 3"),
        ("Prompt,Reply\na,1\n", "no Answer"),
    ],
)
def test_a_missing_or_faulty_set_is_an_error_and_not_0_percent(evaluate, server, content, said):
    if content is not None:
        Path("tasks.csv").write_text(content)
    result = evaluate("--set", "evaluation.file=tasks.csv", code=2)
    assert said in result.message and not result.out and not server.bodies


def test_the_wilson_interval_matches_published_values():
    assert wilson_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
