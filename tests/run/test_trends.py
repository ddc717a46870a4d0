"""Each way of going wrong gets its warning, and the healthy runs that resemble it get none."""

import random
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest

from rollmill.flows.commands.run import RunCommand
from rollmill.flows.display import as_text
from rollmill.flows.orchestration import ui
from rollmill.pipeline.recipe.engine import SamplingSettings
from rollmill.pipeline.recipe.schema import CurriculumSettings
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.run import trends
from rollmill.pipeline.run.history import History, LearningRates
from rollmill.pipeline.run.rounds import RoundHooks
from support.runs import read
from support.scripted_run import ScriptedRun

RATES = LearningRates(peak=2e-4, usual=2e-4)
RISING = [0.3, 0.4, 0.55, 0.7, 0.85, 0.95, 0.99, 1]


def recipe(rounds=8, retire_solved=False, **train):
    return SimpleNamespace(
        rounds=rounds,
        train=TrainSettings(**train),
        sampling=SamplingSettings(group_size=8, max_tokens=100),
        curriculum=CurriculumSettings(retire_solved=retire_solved),
    )


def history(scores, *, seed=0, groups=16, rate=2e-4, **by_round):
    """Groups of 8. `spread` is how much the tasks differ: at 1, each is all right or all wrong."""
    usual = {"level": 1, "entropy": 1.0, "spread": 0.2, "cut_off": 0.0, "bonus": 0.0, "harms": 1}
    rng, rows, policies = random.Random(seed), [], []
    for number, score in enumerate(scores):
        own = SimpleNamespace(**usual | {name: row[number] for name, row in by_round.items()})
        for _ in range(groups):
            chance = rng.random() < score if rng.random() < own.spread else score
            passed = sum(rng.random() < chance for _ in range(8)) / 8
            cut_off = sum(rng.random() < own.cut_off for _ in range(8)) / 8
            kept, reason = 0 < passed < 1, None
            rows.append((number, number, own.level, passed, passed + own.bonus, kept, kept, reason))
            rows[-1] += (cut_off, cut_off * own.harms)
        step = {"learning_rate": rate, "entropy": own.entropy, "rollouts": 64, "tokens": 500}
        policies.append({"version": number + 1, "round": number, "steps": [step]})
    names = ["round", "version", "level", "score", "reward", "kept", "differs", "drop_reason"]
    table = pl.DataFrame(rows, [*names, "cut_off", "cut_off_and_lost"], orient="row")
    return History(table.cast({"drop_reason": pl.String}), policies, RATES)


def first_warnings(whole, settings=None, same=0.0):
    """By check, the round of its first warning, and the text."""
    settings, found = settings or recipe(), {}
    died = partial(trends.exploration_died, share_of_one_reply=lambda rounds: same)
    checks = {"crashed": trends.crashed, "died": died, "few": trends.few_kept}
    for number in whole.rounds:
        so_far = History(whole.of(range(number + 1)), whole.policies[: number + 1], RATES)
        for name, check in (checks | {"cut_off": trends.more_cut_off}).items():
            if name not in found and (text := check(so_far, settings)):
                found[name] = number, text
    return found


@pytest.mark.parametrize(
    ("scores", "more"),
    [
        (RISING, {"entropy": [1.5, 0.25, 0.2, 0.1, 0.05, 0.02, 0.01, 0.01]}),
        ([0.4] * 20, {"spread": [0.5] * 20}),
        ([0.5] * 10, {"groups": 4}),
        ([0.6, 0.8, 0.9, 0.25, 0.3], {"level": [1, 1, 1, 2, 2]}),
        ([0.4] * 5, {"cut_off": [0.5] * 5}),
        ([0.4] * 5, {"cut_off": [0, 0.3, 0.6, 0.9, 1], "harms": [0] * 5}),
    ],
    ids=["learns it all", "noisy", "tiny rounds", "ladder", "always long", "harmless limit"],
)
def test_a_healthy_run_has_no_warning(scores, more):
    assert first_warnings(history(scores, **more)) == {}


@pytest.mark.parametrize(
    ("scores", "more", "check", "latest", "advice"),
    [
        ([0.5, 0.6, 0.7, 0.15], {}, "crashed", 3, "policy 2 with train.learning_rate=7e-05"),
        ([0.5, 0.5, 0.35], {"entropy": [1, 1, 0.1]}, "crashed", 2, "entropy fell from 1 to 0.1"),
        (
            [0.3, 0.35, 0.4, 0.45, 0.45, 0.45],
            {"entropy": [1, 0.6, 0.3, 0.2, 0.1, 0.1], "spread": [0.2, 0.3, 0.5, 0.6, 1, 1]},
            *("died", 5, "train.learning_rate=7e-05"),
        ),
        ([0.02] * 4, {"seed": 1}, "few", 2, "keep=8 with groups="),
        ([0.4] * 5, {"cut_off": [0, 0.05, 0.1, 0.4, 0.6]}, "cut_off", 4, "max_tokens=200"),
    ],
)
def test_a_fault_is_named_early_with_a_value_to_try(scores, more, check, latest, advice):
    found = first_warnings(history(scores, **more))
    assert found.keys() - {"few"} == {check} - {"few"}
    assert found[check][0] <= latest and advice in found[check][1]


def test_the_policy_before_a_fall_is_found_for_an_evaluation():
    assert trends.lost_peak(history([0.3, 0.5, 0.9, 0.6, 0.2]), 25) == 2
    assert trends.lost_peak(history([0.3, 0.5, 0.9, 0.2, 0.2]), 2) is None
    assert trends.lost_peak(history(RISING), 25) is None
    assert trends.lost_peak(history([0.6, 0.9, 0.2], level=[1, 1, 2]), 25) is None


def test_what_the_settings_explain_is_no_fault():
    assert first_warnings(history([0.7, 0.7, 0.2]), recipe(retire_solved=True)) == {}
    assert first_warnings(history([0.02] * 4, seed=1), recipe(algo="sft")) == {}


def test_without_an_entropy_to_go_by_identical_replies_show_that_exploration_died():
    stuck = history([0.4] * 4, spread=[0.2, 0.2, 1, 1])
    assert "died" not in first_warnings(stuck)
    assert "90% of the groups repeat one reply" in first_warnings(stuck, same=0.9)["died"][1]


def test_where_the_filter_drops_groups_with_signal_it_is_the_setting_to_change():
    whole = history([0.5] * 2)
    groups = whole.groups.with_columns(kept=pl.col("score") == 0.25, drop_reason=pl.lit("too_easy"))
    assert "filter.max_pass_rate=1" in trends.few_kept(History(groups, [], RATES), recipe())


@pytest.mark.parametrize(
    ("entropies", "warns"),
    [
        ([0.5, 0.4, 2.5], True),
        ([0.5, 0.8, 1.2, 1.7], True),
        ([0.05, 0.05, 0.4], False),
        ([2.0, 2.6, 3.1], False),
    ],
)
def test_an_entropy_that_explodes(entropies, warns):
    steps = [{"entropy": value, "rollouts": 32, "tokens": 99} for value in entropies]
    assert bool(trends.entropy_exploded(steps, RATES)) == warns


@pytest.mark.parametrize(
    ("scores", "rate", "peak", "shift", "left", "advice"),
    [
        ([0.3] * 2, 1e-5, 1e-5, 0.002, 6, "Try train.learning_rate=0.0002."),
        ([0.3] * 2, 2e-4, 2e-4, 0.02, 0, "Try rounds=32."),
        ([0.3] * 25, 1e-5, 1e-5, 0.02, 75, "Try train.learning_rate=3e-05."),
        ([0.3] * 4, 1e-5, 1e-5, 0.003, None, "train.learning_rate=0.0002"),
        ([0.3] * 2, 2e-4, 2e-4, 0.03, 6, None),
        ([0.3] * 2, 1e-5, 1e-5, 0.002, 498, None),  # a long run
        ([0.3] * 2, 1e-5, 2e-4, 0.002, 6, None),  # warming up
        ([0.95] * 2, 1e-5, 1e-5, 0.002, 6, None),  # learnt
        ([0.1, 0.1, 0.6, 0.6], 1e-5, 1e-5, 0.002, 4, None),  # learning all the same
    ],
)
def test_a_policy_that_hardly_moves(scores, rate, peak, shift, left, advice):
    so_far = replace(history(scores, rate=rate), rates=RATES._replace(peak=peak))
    text = trends.hardly_moves(so_far, recipe(), shift, left)
    assert advice in text if advice else text is None


def results(*shares, tasks=200):
    """Of policies 0, 3 and 6. Each is right on the first so many tasks."""
    index = pl.int_range(tasks, eager=True)
    return {
        3 * n: pl.DataFrame({"task_index": index, "score": (index < share * tasks).cast(float)})
        for n, share in enumerate(shares)
    }


@pytest.mark.parametrize(
    ("more", "held_out", "name", "words"),
    [
        ({"bonus": [0, 0, 0, 0, 1, 1]}, results(0.4, 0.6, 0.52), "reward_up_accuracy_down", "kl_"),
        ({}, results(0.4, 0.6, 0.45), "accuracy_down", "60.0% (policy 3) to 45.0% (policy 6)"),
        (
            {"bonus": [0, 0, 0, 0, 1, 1], "level": [1, 1, 1, 1, 2, 2]},
            *(results(0.4, 0.6, 0.45), "accuracy_down", "ladder"),
        ),
        ({"bonus": [0, 0, 0, 0, 1, 1]}, results(0.4, 0.6, 0.45, tasks=20), None, ""),
        ({"bonus": [0, 0, 0, 0, 1, 1]}, results(0.4, 0.6, 0.58, tasks=5000), None, ""),
        ({}, results(0.4, 0.5, 0.6), None, ""),
    ],
    ids=["reward up", "reward flat", "ladder", "within noise", "slight", "rises"],
)
def test_held_out_accuracy_that_falls(more, held_out, name, words):
    found = trends.held_out_fell(history([0.5] * 6, **more), recipe(), held_out) or (None, "")
    assert found[0] == name and words in found[1]


def test_a_run_warns_once_across_a_resume_and_its_summary_and_report_say_so(
    cli, tiny_model, monkeypatch, caplog
):
    fields = {"groups": 8, "evaluation.tasks": 40, "evaluation.every": 1}
    fields |= {"train.learning_rate": 1e-7, "train.batch_size": 64}
    scripted = ScriptedRun(
        tiny_model(), [8, 3, 3, 3], fields, lambda version: 0.2 if version else 0.8
    )
    monkeypatch.setattr(ui, "PrefectRoundHooks", lambda context: RoundHooks())
    try:
        scripted.run(Path("run").absolute(), rounds=2)
        output = scripted.run(Path("run").absolute(), RunCommand.parse("x").work, rounds=3)
    finally:
        scripted.server.stop()
    stored = [(m["name"], m["round"]) for m in read("run", "metrics") if m["stage"] == "warning"]
    expected = [("accuracy_down", 0), ("unstable", 1), ("hardly_moves", 1)]
    assert [own for own in stored if own[0] != "logprob_gap"] == expected
    assert caplog.text.count("hardly moves") == 1 and caplog.text.count("not the same model") == 2
    findings = cli("report", "run", "--groups", 0, "--json").json()["findings"]
    summary = as_text(output.blocks)
    assert {own["warning"] for own in output.figures["warnings"]} == {name for name, _ in stored}
    for own in output.figures["warnings"]:
        assert own["message"] in summary and own["message"] in [f["evidence"] for f in findings]
    assert output.figures["best_policy"]["path"].endswith("0003")
    assert "began at 80.0%, so no training has improved" in summary
