"""Best-of-n, shortest-correct, the vote and conditions, and where their survivors get to."""

import json
from pathlib import Path

import polars as pl
import pytest

from rollmill.pipeline.training.selection import CHOSEN
from support.runs import read

UNSCORED = {"status": "ok", "score_kind": "none"}
BY_ROW = {"keep": "passed"}
MARKS = "SELECT group_seq, sample_index, kept, drop_reason FROM sampled ORDER BY ALL"


def said(*texts):
    return [(text, None, UNSCORED) for text in texts]


def boxed(*answers):
    return said(*(f"So \\boxed{{{answer}}}." for answer in answers))


def with_fields(*objects):
    return [(text, None, UNSCORED | {"fields": text}) for text in map(json.dumps, objects)]


def outcomes(rows):
    """A list a group: each row's reason, or its text if it is kept."""
    groups = {}
    for row in rows:
        groups.setdefault(row["group_seq"], []).append(row["drop_reason"] or row["completion"])
    return list(groups.values())


def reasons(rows):
    groups = {}
    for row in rows:
        groups.setdefault(row["group_seq"], []).append(row["drop_reason"])
    return list(groups.values())


def test_best_of_n_is_over_all_of_a_tasks_groups_and_never_a_row_that_sft_leaves_out(
    make_run, curated
):
    graded = {"correct": None}
    make_run(
        [
            ("p", [("good", 0.7, graded), ("cut", 1, {"finish_reason": "length"}), (" ", 1)]),
            ("p", [("best", 0.9, graded), ("bad", 0.1, graded), (None, None)]),
            ("q", [("a", 0), ("b", 0)]),
            ("r", [("alone", 1)]),
            ("r", [("another row of the file", 1)], {"task_hash": "f" * 32}),
        ]
    )
    assert outcomes(curated("--best-of-n")) == [
        ["not_best", "not_passed", "not_passed"],
        ["best", "not_passed", "error"],
        *(["not_passed"] * 2, ["alone"], ["another row of the file"]),
    ]
    assert outcomes(curated("--best-of-n", "--top", 2))[0][0] == "good"


def test_shortest_goes_by_tokens_where_one_model_counted_them_all(make_run, curated):
    def reply(text, tokens, score=1, **more):
        return text, score, {"completion_tokens": tokens, **more}

    make_run(
        [
            ("p", [reply("few long words", 3), reply("1+2=3", 5), reply("no", 1, 0)]),
            ("q", [reply("few long words", 3), reply("1+2=3", None)]),
            ("r", [reply("few long words", 3), reply("1+2=3", 5, model="other")]),
            ("s", [reply("thorough", 9), reply("terse", 2, 0.8, correct=None), reply("brief", 4)]),
        ]
    )
    assert outcomes(curated("--shortest-correct")) == [
        ["few long words", "not_shortest", "not_passed"],
        *[["not_shortest", "1+2=3"]] * 2,
        ["not_shortest", "terse", "not_shortest"],
    ]
    both = outcomes(curated("--shortest-correct", "--best-of-n"))
    assert both[3] == ["not_best", "not_best", "brief"]


def test_a_vote_counts_equal_answers_together_and_says_why_each_other_row_goes(make_run, curated):
    cut_off = ("\\boxed{7} but", None, UNSCORED | {"finish_reason": "length"})
    groups = [
        boxed("0.5", "\\frac{1}{2}", "3", "3") + said("The answer is 1/2."),
        boxed(1, 2, 2, 1),
        boxed(7, 7) + said("Who knows?", "<think>\\boxed{7}") + [cut_off],
        boxed(5, 5) + [(None, None)] * 3,
        boxed(-5, 5),
    ]
    first_try = ("q3", [cut_off] * 3)
    make_run([*((f"q{n}", own) for n, own in enumerate(groups)), first_try], band=BY_ROW)
    assert reasons(curated("--majority-vote", "answer")) == [
        [None, None, "outvoted", "outvoted", None],
        ["tied_vote"] * 4,
        ["low_agreement"] * 2 + ["no_answer"] * 3,
        [None, None, *["error"] * 3],
        ["low_agreement"] * 2,
        ["not_passed"] * 3,
    ]
    loose = reasons(curated("--majority-vote=answer", "--min-agreement=0.4", "--vote-ties=keep"))
    assert (loose[1], loose[2][:2]) == ([None] * 4, [None] * 2)
    drawn = reasons(curated("--majority-vote=answer", "--vote-ties=random"))[1]
    assert drawn[:2] == drawn[:1:-1] and set(drawn) == {None, "tied_vote"}


def test_rows_that_other_steps_remove_still_vote_unless_a_condition_did(cli, make_run, curated):
    make_run([("p", said("Yes.", "Yes.", " **yes** ", "Yes.", "no", "<think>hm</think>No!"))])
    cli("curate", "run", "--exact-duplicates", "--out", "once")
    cli("curate", "once", "--majority-vote", "reply", "--max-reply-chars", 4, "--out", "twice")
    assert outcomes(read("twice")) == [
        ["Yes.", "duplicate", "too_long", "duplicate", "outvoted", "too_long"]
    ]
    rows = curated("--majority-vote", "reply", "--where", "sample_index > 2")
    assert reasons(rows) == [[*["condition"] * 3, "outvoted", None, None]]


def test_a_vote_on_fields(make_run, curated):
    objects = [{"code": "007", "n": 1}, {"n": 1.0, "code": "007 "}, {"code": "7", "n": 0}]
    make_run([("p", with_fields(*objects, {"code": None, "n": 0}))], band=BY_ROW)
    for on, expected in {
        "fields.code": [None, None, "outvoted", "no_answer"],
        "fields": [None, None, "outvoted", "outvoted"],
    }.items():
        assert reasons(curated("--majority-vote", on)) == [expected]
    as_math = curated("--majority-vote", "fields.code", "--set", "curate.vote_as_math=true")
    assert reasons(as_math) == [[None, None, None, "no_answer"]]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--best-of-n"], "2 rollouts are unscored"),
        (["--majority-vote", "fields.lable"], "one of: fields.label, answer, reply"),
        (["--majority-vote", "label"], "fields.NAME"),
        (["--majority-vote", "reply", "--where", "sample_index = 0"], "each task has one"),
        (["--top", 2, "--looping"], "without --best-of-n"),
        (["--min-reply-chars", 9, "--max-reply-chars", 3], "no row could stay"),
        (["--where", "lable = 'x'"], "'label', "),
    ],
)
def test_what_cannot_be_chosen_is_refused(cli, make_run, flags, cause):
    make_run([("p", with_fields({"label": "a"}, {"label": "a"}))], band=BY_ROW)
    assert cause in cli("curate", "run", *flags, "--out", "new", code=2).message
    assert not Path("new").exists()


def test_least_lengths_and_shorter_repeats(make_run, removed):
    replies = [("four", 1, {"completion_tokens": 3}), ("two", 1), ("", None)]
    replies += [("one token", 1, {"completion_tokens": 1}), ("it is so " * 5, 1)]
    make_run([("p", replies)])
    flags = ["--min-reply-chars=4", "--min-reply-tokens=3", "--set=curate.looping_words=3"]
    assert removed(*flags, "--looping") == {
        "0-1": "too_short",
        "0-3": "too_short",
        "0-4": "looping",
    }


def test_a_condition_reads_typed_fields(cli, make_run, removed):
    objects = [{"stars": 10, "tags": ["a"], "score": 3, "it's": 1}, {"stars": 9, "tags": []}]
    make_run([("p", with_fields(*objects))], band=BY_ROW)
    conditions = (
        "Stars > 9 AND list_contains(tags, 'a') AND fields.score = 3 AND \"it's\" = 1",
        "rollouts.score IS NULL AND stars = max(stars) OVER () AND (fields->>'score') = '3'",
    )
    for condition in conditions:
        assert removed("--where", condition) == {"0-1": "condition"}
    assert removed("--where", "score > 2") == {"0-1": "condition"}  # the run has no other score


def test_a_condition_reads_the_files_columns(cli, server):
    rows = [{"text": "a", "Year made": year, "level": "high"} for year in (999, 2020)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    on_server = ["--engine=openai", "--model=scripted", "--base-url", server.url]
    cli(
        "generate",
        "prompts",
        "--tasks=rows.jsonl",
        "--template={Year made}",
        *on_server,
        "--out=run",
    )
    [old] = [row["group_seq"] for row in read("run") if row["prompt"][0]["content"] == "999"]
    condition = "\"Year made\" > 1000 AND columns.level = 'high' AND text = 'a'"
    warned = cli("curate", "run", "--where", f"{condition} AND level IS NULL", "--out=new").err
    assert [row["group_seq"] for row in read("new") if row["removed"]] == [old]
    assert "Yours is columns." in warned


RIGHT = [("\\boxed{1}", 1), ("So \\boxed{1}", 1)]
MIXED = [("\\boxed{1}", 1), ("\\boxed{22}", 0)]


@pytest.mark.parametrize(
    ("groups", "band", "flags", "survivors", "kept"),
    [
        ([RIGHT, MIXED, RIGHT[:1]], None, ["--shortest-correct"], 3, 3),
        (
            [boxed(1, 1, 2), MIXED[:1] + MIXED],
            BY_ROW,
            ["--majority-vote=answer", "--best-of-n"],
            2,
            2,
        ),
        ([RIGHT, MIXED], None, ["--max-reply-chars=9"], 2, 0),
    ],
)
def test_survivors_reach_every_consumer_and_the_figures_stay_as_sampled(
    cli, make_run, groups, band, flags, survivors, kept
):
    make_run([(f"q{n}", own) for n, own in enumerate(groups)], band=band)
    assert cli("curate", "run", *flags, "--out", "new", "--json").json()["kept"] == kept
    assert len(pl.read_parquet("new/rollouts/*/*.parquet").filter(CHOSEN["sft"])) == survivors
    cli("export", "new", "--format", "sft", "--out", "sft.parquet")
    assert len(pl.read_parquet("sft.parquet")) == survivors
    cli("export", "new", "--format", "table", "--where", "passed", "--out", "table.parquet")
    assert len(pl.read_parquet("table.parquet")) == survivors

    again = cli("curate", "new", "--max-per-task", 1, "--out", "again", "--json").json()
    assert bool(again["kept"]) == bool(kept)
    assert cli("query", "again", MARKS).out == cli("query", "run", MARKS).out
