"""What each step removes, and what it must leave."""

import json
import math
import random
from collections import Counter
from pathlib import Path

import pytest

from rollmill.pipeline.curriculum.filter import mark_group
from rollmill.pipeline.datasets.curate import curate, steps
from rollmill.pipeline.datasets.curate.steps import STEPS, Step
from rollmill.pipeline.recipe.schema import CurateSettings, FilterSettings
from rollmill.schemas.records import Rollout
from support.published import alter
from support.runs import groups_of

MIXED = [("right", 1), ("wrong", 0)]


def prose(seed, words=120):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(10**6)}" for _ in range(words))


def changed(text, every):
    return " ".join("other" if n % every == every - 1 else w for n, w in enumerate(text.split(), 1))


def all_of(reason, *groups):
    return {f"{group}-{sample}": reason for group in groups for sample in (0, 1)}


def test_the_pass_rate_range_takes_whole_groups_and_leaves_relative_scores(make_run, removed):
    easy, hard = [("a", 1), ("b", 1)], [("a", 0), ("b", 0)]
    make_run([("p", easy), ("q", MIXED), ("r", hard), ("s", hard, {"score_kind": "relative"})])
    assert removed("--min-pass-rate", 0.5, "--max-pass-rate", 0.5) == all_of("pass_rate", 0, 2)
    assert removed("--set", "filter.max_pass_rate=0") == all_of("pass_rate", 0, 1)


def test_cut_off_long_and_looping_replies(make_run, removed):
    counting = "\n".join(f"{n}. {c}: no, so far 0" for n, c in enumerate("floccinaucinihilipil"))
    replies = [
        ("unfinished", 0, {"finish_reason": "length"}),
        ("counted", 1, {"completion_tokens": 11}),
        ("with tokens", 1, {"completion_token_ids": [1] * 11}),
        ("at the limit", 1, {"completion_tokens": 10}),
        (prose(0, 400), 1),
        (prose(1, 30) + " Wait, let me check that again." * 20, 0),
        *[("!" * 300, 0), ("ha" * 600, 0), ("我再想一想。" * 30, 0)],
        *[(counting, 1), ("", 0), (None, None), ("no no no", 0)],
    ]
    make_run([("p", replies)])
    flags = ["--cut-off", "--looping", "--max-reply-tokens", 10, "--max-reply-chars", 2000]
    assert removed(*flags) == {
        "0-0": "cut_off",
        **dict.fromkeys(["0-1", "0-2", "0-4"], "too_long"),
        **dict.fromkeys(["0-5", "0-6", "0-7", "0-8"], "looping"),
    }


def test_a_copied_group_is_not_the_same_task_sampled_again(make_run, removed):
    replies = [("3", 1), ("3", 1), ("4", 0)]
    again = [("3", 1), ("4", 0), ("4", 0)]
    make_run([("p", replies), ("p", replies[::-1]), ("p", again), ("q", replies)])
    assert removed("--copied-groups") == dict.fromkeys(["1-0", "1-1", "1-2"], "copied_group")
    copies = ["0-1", "1-0", "1-1", "1-2", "2-0", "2-1", "2-2", "3-1"]
    assert removed("--exact-duplicates") == dict.fromkeys(copies, "duplicate")


def test_a_copy_stays_if_its_original_failed_or_was_removed(make_run, removed):
    failed = [(text, None) for text, _ in MIXED]
    make_run([("p", failed), ("p", MIXED, {"level": 1}), ("p", MIXED, {"level": 2})])
    flags = ["--where", "level IS DISTINCT FROM 1", "--copied-groups", "--exact-duplicates"]
    assert removed(*flags) == all_of("copied_group", 0) | all_of("condition", 1)


def test_near_duplicates(make_run, removed):
    text = prose(0)
    make_run(
        [
            ("p", [(text, 1), (changed(text, 60), 1), (changed(text, 15), 1), (text + " 7", 0)]),
            ("q", [(text.upper().replace(" ", ",\n"), 1), ("It is 3.", 1), ("it is 3", 1)]),
            ("r", [("It is 3.", 1), ("", 0), ("?", 0), (None, None)]),
            ("s", [(text, 1)], {"answer": "another"}),
        ]
    )
    close = dict.fromkeys(["0-1", "1-0", "1-2"], "near_duplicate")
    assert removed("--near-duplicates") == close
    assert removed("--near-duplicates", "--similarity", 0.6) == close | {"0-2": "near_duplicate"}


def test_likeness_does_not_run_in_chains(make_run, removed):
    words = prose(0, 200).split()
    make_run([("p", [(" ".join(words[start : start + 100]), 1) for start in range(0, 32, 8)])])
    assert removed("--near-duplicates") == dict.fromkeys(["0-1", "0-3"], "near_duplicate")


def test_overlap_with_evaluation_sets(make_run, removed):
    rules = "Solve the following problem step by step, and put your final answer inside a box."
    long, short, tiny = prose(1, 30), "How many legs have nine spiders?", "What is love?"
    asked = [f"{rules} {text}" for text in (long, prose(2, 30), prose(3, 30))]
    Path("a.jsonl").write_text("\n".join(json.dumps({"question": text}) for text in asked))
    Path("b.csv").write_text(f"Frage,answer\n{short},72\n{tiny},\n")

    def part(words):
        return " ".join(long.split()[5 : 5 + words])

    prompts = [f"Now: {part(13).upper()}!", f"Think.\n{short}\nBe brief.", f"Hello\n{tiny}"]
    prompts += [part(12), f"{rules} {prose(4)}", "What is love to a poet?", "?"]
    make_run([*((p, MIXED) for p in prompts), ("p", [(long, 1), (short, 0)])])
    sets = ["--overlap", "a.jsonl", "--overlap", "{path: b.csv, columns: {prompt: Frage}}"]
    found = all_of("eval_overlap", 0, 1, 2) | {"7-0": "eval_overlap"}
    assert removed(*sets) == found
    assert removed(*sets, "--set", "curate.overlap_words=12") == found | all_of("eval_overlap", 3)


def test_limits_per_task_prefer_signal(make_run, curated):
    four = [("a", 1), ("b", 1), ("c", 1), ("d", 0)]
    make_run([*[("p", [("a", 0), ("b", 0)])] * 9, ("p", four), *[("q", four)] * 20])

    def left(*flags):
        return [row for row in curated(*flags) if not row["removed"]]

    p, q = groups_of(left("--max-groups-per-task", 1))
    assert (p[0]["group_seq"], len(p), len(q)) == (9, 4, 4)
    for group in (groups := groups_of(left("--max-per-task", 2))):
        assert sorted((row["score"], row["kept"]) for row in group) == [(0, True), (1, True)]
    assert len(groups) == 2
    assert [row["score"] for row in left("--max-per-task", 1)] == [1, 1]
    other = groups_of(left("--max-groups-per-task", 1, "--seed", 1))[1]
    assert other[0]["group_seq"] != q[0]["group_seq"]


def test_balance_evens_out_kept_groups_and_all_groups(make_run, curated):
    sizes = {("math", 1): (3, 9), ("math", 2): (8, 2), ("code", None): (20, 20)}
    make_run(
        (f"{env} {level} {n}", MIXED if n < kept else MIXED[:1] * 2, {"env": env, "level": level})
        for (env, level), (kept, dropped) in sizes.items()
        for n in range(kept + dropped)
    )

    def counts(*flags):
        left = [row for row in curated(*flags) if not row["removed"]]
        assert {len(group) for group in groups_of(left)} == {2}
        by_class = Counter((row["env"], row["level"], row["kept"]) for row in left[::2])
        return [(by_class[*key, True], by_class[*key, False]) for key in sizes]

    assert counts("--balance", "level", "--balance", "env") == [(3, 2)] * 3
    assert counts("--balance", "env") == [(3, 9), (8, 2), (11, 11)]
    flags = ["--balance", "level", "--set", "curate.balance_ratio=2"]
    assert counts(*flags) == [(3, 9), (6, 2), (6, 10)]


def test_conditions_may_use_windows_subqueries_and_comments(make_run, removed):
    make_run([("p", MIXED, {"level": 1}), ("q", MIXED, {"level": 3}), ("it's $x?", MIXED)])
    above = "level > (SELECT avg(level) FROM rollouts) -- null fails"
    assert removed("--where", above) == all_of("condition", 0, 2)
    best = "score = max(score) OVER (PARTITION BY group_id)"
    assert set(removed("--where", best, "--where", "prompt[1].content <> 'it''s $x?'")) == {
        *("0-1", "1-1", "2-0", "2-1")
    }


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        *[(text, "one SQL expression") for text in ("true; DROP VIEW rollouts", "1) OR (1", "")],
        *[("kept, removed", "one SQL"), ("kept FROM tasks", "one SQL"), ("score", "gives DOUBLE")],
        *[("rewrd > 0", "rewrd"), ("completion::INT > 0", "Conversion"), ("avg(score) > 0", "avg")],
    ],
)
def test_a_bad_condition_is_named_and_leaves_nothing(cli, make_run, condition, cause):
    make_run([("p", MIXED)])
    assert cause in cli("curate", "run", "--where", condition, "--out", "new", code=2).message
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_groups_that_lose_rows_are_judged_by_their_own_runs_filter(make_run, curated):
    rng, bands = random.Random(0), {"run": {"max_pass_rate": 0.6}, "b": {"min_pass_rate": 0.4}}
    for name, band in bands.items():
        scores = ([rng.choice([0, 0, 0.1, 1, 1, None]) for _ in range(5)] for _ in range(150))
        make_run([("p", [(rng.choice("xyy"), s) for s in own]) for own in scores], name, band)
    rows = curated("b", "--where", "completion = 'y'")
    for group in groups_of(rows):
        expected = [Rollout(**row) for row in group if not row["removed"]]
        if expected:
            mark_group(
                expected, FilterSettings(**bands[group[0]["parent_rollout_id"].split("-")[0]])
            )
        scores = [row["score"] for row in group if row["score"] is not None]
        for row in expected:
            row.pass_rate = math.fsum(scores) / len(scores) if scores else None
        assert expected == [Rollout(**row) for row in group if row["completion"] == "y"]
    reasons = {None, "condition", "error", "no_signal", "too_easy", "too_hard"}
    assert {row["drop_reason"] for row in rows} == reasons
    assert not any(row["kept"] for row in rows if row["removed"])


def test_every_setting_belongs_to_a_step():
    used = {name for step in STEPS for name in (*step.enabled_by, *step.options)}
    assert used == CurateSettings.model_fields.keys() - {"seed"}, (
        "Name each field of CurateSettings in an entry of STEPS, in curate/steps.py."
    )


def test_the_funnel_shows_the_steps_in_the_order_of_the_list(cli, make_run):
    make_run([("p", [("x", 0, {"removed": True}) for _ in STEPS])])
    alter("run", "rollouts", lambda row: {"drop_reason": STEPS[row["sample_index"]].reason})
    funnel = cli("query", "run", "funnel", "--format", "json").json()
    assert [row["step"] for row in funnel[1:]] == [step.reason for step in STEPS], (
        "Put a new step where STEPS says, or list its reason in queries/funnel.sql."
    )


def test_a_new_step_needs_only_its_entry(cli, make_run, monkeypatch):
    def remove_wrong(db, reason, settings):
        db.remove(reason, "SELECT _row_id FROM rollouts WHERE NOT correct")

    *filters, task_limit, balance = STEPS
    with_new = (*filters, Step("wrong", remove_wrong, ("cut_off",)), task_limit, balance)
    for module in (curate, steps):
        monkeypatch.setattr(module, "STEPS", with_new)
    make_run([("p", MIXED), ("p", MIXED)])
    result = cli("curate", "run", "--cut-off", "--max-per-task", 1, "--out", "new", "--json").json()
    assert [(row["step"], row["remaining"]) for row in result["funnel"][1:4]] == [
        ("cut_off", 4),
        ("wrong", 2),
        ("task_limit", 1),
    ]


def test_the_funnel_has_every_step_in_the_order_of_running(cli, make_run):
    make_run([("p", [*MIXED, ("right", 1), ("x", None)]), ("q", [("a", 1), ("b", 1)])])
    Path("sets").mkdir()
    Path("sets/eval.txt").write_text("Nothing of this is in the run")
    Path("sets/steps.yaml").write_text(
        "curate: {where: 'true', min_pass_rate: 0, overlap: eval.txt, cut_off: true, looping: true,"
        " max_reply_chars: 99, copied_groups: true, near_duplicates: true, balance: env}"
    )
    flags = ["--exact-duplicates", "--set", "curate.max_per_task=9", "--out", "new", "--json"]
    figures = cli("curate", "run", "--recipe", "sets/steps.yaml", *flags).json()
    assert figures["funnel"] == cli("query", "new", "funnel", "--format", "json").json()
    counts = {row["step"]: (row["dropped"], row["remaining"]) for row in figures["funnel"]}
    assert list(counts) == [
        *("stored", "condition", "pass_rate", "eval_overlap", "cut_off", "too_long", "looping"),
        *("copied_group", "duplicate", "near_duplicate", "task_limit", "balance"),
        *("error", "no_signal"),
    ]
    assert [counts[name] for name in ("looping", "duplicate", "no_signal")] == [
        (0, 6),
        (1, 5),
        (2, 2),
    ]
    assert (figures["rollouts"], figures["removed"], figures["kept"]) == (6, 1, 2)
    before = cli("query", "run", "funnel", "--format", "json").json()
    assert [row["remaining"] for row in before] == [6, 5, 3]


def test_with_no_step_the_runs_recipe_decides_or_else_the_usual_ones(make_run, removed):
    make_run([("p", MIXED), ("p", MIXED), ("q", [("a", 1), ("a", 1), ("so " * 99, 0)])])
    assert removed() == all_of("copied_group", 1) | {"2-2": "looping"}
    description = json.loads(Path("run/run.json").read_text())
    description["recipe"]["curate"] = {"max_reply_chars": 9}
    Path("run/run.json").write_text(json.dumps(description))
    assert removed() == {"2-2": "too_long"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--set", "curate.loopng=true"], "Did you mean 'curate.looping'"),
        (["--set", "sampling.temperature=1"], "`curate.`"),
        (["--min-pass-rate", 0.9, "--max-pass-rate", 0.1], "above max_pass_rate"),
        (["--max-per-task", 0], "greater than 0"),
        (["--similarity", 0.9], "without --near-duplicates"),
        (["--recipe", "math"], "no `curate:` section"),
        (["--overlap", "missing.jsonl"], "does not exist"),
        (["run"], "named twice"),
    ],
)
def test_bad_settings_are_named(cli, make_run, flags, cause):
    make_run([("p", MIXED)])
    assert cause in cli("curate", "run", *flags, "--out", "new", code=2).message
    assert not Path("new").exists()


def test_sql_that_a_run_brings_along_is_not_run_unasked(cli, make_run):
    make_run([("q", [("a", 1), ("b", 0)])])
    description = json.loads(Path("run/run.json").read_text())
    description["recipe"]["curate"] = {"where": "true"}
    Path("run/run.json").write_text(json.dumps(description))
    assert "only used when you name them" in cli("curate", "run", code=2).message
