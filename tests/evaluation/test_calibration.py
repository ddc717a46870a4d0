import asyncio
import dataclasses
import json

import pytest

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.evaluation.calibration import (
    JudgedPair,
    LabelledPair,
    judge_pair,
    read_labels,
    summarise,
)
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.scoring.judges.pairwise import PairwiseJudge, PairwiseResult
from support.paths import shared_data
from support.scripted_judge_client import PROMPT, A, ScriptedJudgeClient, likes_longer

FIRST, SECOND = PairwiseResult(1, (1,), (1,)), PairwiseResult(-1, (-1,), (-1,))
ALWAYS_A = PairwiseResult(0, (1,), (-1,))
UNREADABLE, DOWN = (
    PairwiseResult(None, status=name) for name in ("judge_unreadable", "judge_failed")
)
ROW = {"input": "Why?", "output_1": "one", "output_2": "two", "label": 1}


def cases(count, label, comparison, first="long", second="b"):
    return [JudgedPair(LabelledPair(PROMPT, first, second, label), comparison)] * count


def warns(figures, words):
    return any(words in warning for warning in figures.warnings)


def labels_of(tmp_path, *rows, **options):
    path = tmp_path / "labels.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_labels(Source(path=str(path), **options))


def test_figures_of_a_two_by_two_table():
    # Labels 25:25, verdicts 30:20, so chance is 0.5, and kappa is (0.7 - 0.5) / 0.5.
    figures = summarise(
        cases(20, 1, FIRST) + cases(5, 1, SECOND) + cases(10, -1, FIRST) + cases(15, -1, SECOND)
    )
    assert (figures.agreement, figures.kappa) == pytest.approx((0.7, 0.4))
    assert figures.agreement_interval == pytest.approx([0.5625, 0.8090], abs=1e-4)
    assert (figures.order_consistency, figures.first_position_share) == (1, 0.5)
    assert (figures.longer_answer_share, figures.labels_longer_answer_share) == (0.6, 0.5)
    assert figures.warnings == []


def test_figures_with_ties_failures_and_uneven_labels():
    figures = summarise(
        cases(4, 1, FIRST)
        + cases(2, 1, ALWAYS_A)
        + cases(1, -1, SECOND, first="a")
        + cases(1, -1, FIRST)
        + cases(2, 1, UNREADABLE)
        + cases(3, 1, DOWN)
        + cases(1, 1, PairwiseResult(0), first="b")
    )
    assert (figures.pairs, figures.judged) == (14, 8)
    # Labels and verdicts both name the first 6 times in 8, so chance is 9/16 + 1/16.
    assert (figures.agreement, figures.kappa) == pytest.approx((6 / 8, 1 / 3))
    assert figures.agreement_when_decided == pytest.approx(5 / 6)
    assert (figures.tie_share, figures.order_consistency) == (2 / 8, 6 / 8)
    assert figures.first_position_share == 10 / 16
    assert (figures.longer_answer_share, figures.labels_longer_answer_share) == (1, 4 / 5)
    assert figures.unreadable_share == 2 / 10
    assert figures.failures == {"judge_unreadable": 2, "judge_failed": 3}
    for words in ["no better than chance", "Only 8", "unreadable", "for 3 pairs", "favours longer"]:
        assert warns(figures, words)


def test_uneven_labels_do_not_flatter_a_judge():
    figures = summarise(cases(90, 1, FIRST) + cases(10, -1, FIRST))
    assert (figures.agreement, figures.kappa) == pytest.approx((0.9, 0))
    assert warns(figures, "no better than chance")
    assert summarise(cases(90, 1, FIRST)).kappa is None


@pytest.mark.parametrize("judged", [[], cases(3, 1, UNREADABLE), cases(3, 1, DOWN)])
def test_no_verdicts_give_no_figures(judged):
    figures = summarise(judged)
    assert (figures.agreement, figures.kappa, figures.tie_share) == (None, None, None)
    assert warns(figures, "no usable verdict")
    json.dumps(dataclasses.asdict(figures), allow_nan=False)


def test_biased_judges_are_found_out_on_llmbar():
    path = shared_data("llmbar-natural.jsonl")
    pairs = read_labels(Source(path=str(path)))
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert [pair.label for pair in pairs] == [{1: 1, 2: -1}[row["label"]] for row in rows]

    async def measured(script):
        judge, judge_client = PairwiseJudge("x"), ScriptedJudgeClient(script)
        return summarise([await judge_pair(judge, pair, judge_client) for pair in pairs])

    figures = asyncio.run(measured(lambda _: A))
    assert (figures.agreement, figures.kappa, figures.first_position_share) == (0.5, 0, 1)
    assert warns(figures, "no better than chance") and warns(figures, "shown first")
    figures = asyncio.run(measured(likes_longer))
    assert figures.longer_answer_share == 1 and warns(figures, "favours longer")


@pytest.mark.parametrize(
    ("label", "sign"), [(1, 1), ("2", -1), (2.0, -1), (" a ", 1), ("B", -1), ("model_b", -1)]
)
def test_labels(tmp_path, label, sign):
    assert labels_of(tmp_path, ROW | {"label": label}) == [LabelledPair(PROMPT, "one", "two", sign)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "chosen": "good", "rejected": "bad"},
        {
            "prompt": PROMPT,
            "chosen": [{"role": "assistant", "content": "good"}],
            "rejected": {"from": "gpt", "value": "bad"},
        },
        {
            "chosen": [*PROMPT, {"role": "assistant", "content": "good"}],
            "rejected": [*PROMPT, {"role": "assistant", "content": "bad"}],
        },
    ],
)
def test_the_chosen_answer_takes_each_place_in_turn(tmp_path, row):
    assert labels_of(tmp_path, row, row) == [
        LabelledPair(PROMPT, "good", "bad", 1),
        LabelledPair(PROMPT, "bad", "good", -1),
    ]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"label": "tie"}, "not 1, 2, A or B"),
        ({"label": True}, "not 1, 2, A or B"),
        ({"label": -1}, "not 1, 2, A or B"),
        ({"label": None}, "no label"),
        ({"output_2": " "}, "no output_2"),
        ({"input": None}, "no prompt"),
        ({"output_1": PROMPT}, "does not end with the assistant"),
        ({"output_1": ["Why?", "one"], "output_2": ["How?", "two"]}, "different conversations"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, reason):
    with pytest.raises(InputError, match=f"line 2: .*{reason}"):
        labels_of(tmp_path, ROW, ROW | change)


def test_labels_that_count_from_zero_cannot_be_skipped_into_a_misreading(tmp_path):
    with pytest.raises(InputError, match="line 2: the label 0"):
        labels_of(tmp_path, ROW, ROW | {"label": 0}, skip_bad_rows=True)
