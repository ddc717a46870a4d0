"""Checks of what training did to the policy."""

from statistics import fmean

from rollmill.pipeline.datasets.report.checks.finding import CheckResult, Finding, Passed
from rollmill.pipeline.datasets.report.database import ReportDatabase
from rollmill.pipeline.datasets.report.elements import percent

_MIN_TASKS = 50
_MIN_UPDATES = 20


def regression(database: ReportDatabase) -> CheckResult:
    curve = [row for row in database.newest_set("learning_curve") if row["tasks"] >= _MIN_TASKS]
    if len(curve) < 2:
        return None
    *earlier, last = sorted(curve, key=lambda row: row["version"])
    best = max(earlier, key=lambda row: row["accuracy"])
    fell_in_a_step = any(
        (row["eval_set"], row["version"], row["against"], row["level"], row["verdict"])
        == (last["eval_set"], last["version"], f"version {best['version']}", None, "worse")
        for row in database.named("comparison")
    )
    if not (fell_in_a_step or last["high"] < best["low"]):
        return Passed("no earlier policy is clearly better than the newest")
    return Finding(
        "regression",
        "problem",
        "Training made the policy worse",
        f"Policy {last['version']} scores {percent(last['accuracy'])} on {last['tasks']:,} "
        f"held-out tasks, and policy {best['version']} scored {percent(best['accuracy'])}.",
        f"Use policy {best['version']}, and try a lower train.learning_rate or train.kl_weight.",
    )


def lost_to_opponent(database: ReportDatabase) -> CheckResult:
    last = max(database.newest_set("win_rate"), key=lambda row: row["version"], default=None)
    if not last or last["tasks"] < 20:
        return None
    if last["high"] >= 0.5:
        text = f"the win rate against the opponent is {percent(last['win_rate'])}"
        return Passed(text) if last["win_rate"] >= 0.5 else None
    return Finding(
        "lost_to_opponent",
        "problem",
        "The judge prefers the opponent",
        f"Policy {last['version']} has a win rate of {percent(last['win_rate'])} over "
        f"{last['tasks']:,} held-out tasks.",
        "Read the judge's reasons. If the opponent is where training began, lower "
        "train.learning_rate.",
        "held out",
    )


def no_gain(database: ReportDatabase) -> CheckResult:
    curve = sorted(database.newest_set("learning_curve"), key=lambda row: row["version"])
    if len(curve) < 2 or min(curve[0]["tasks"], curve[-1]["tasks"]) < 2 * _MIN_TASKS:
        return None
    first, last = curve[0], curve[-1]
    movement = f"from {percent(first['accuracy'])} to {percent(last['accuracy'])}"
    if last["accuracy"] > first["high"]:
        return Passed(f"the held-out score rose {movement}")
    moved_in_a_step = any(
        row["verdict"] != "not distinguishable"
        for row in database.named("comparison")
        if (row["eval_set"], row["level"]) == (last["eval_set"], None)
        and row["against"] != "opponent"
    )
    if moved_in_a_step or last["accuracy"] < first["low"]:
        return None
    return Finding(
        "no_gain",
        "suspect",
        "Training has brought no measurable gain",
        f"Between policies {first['version']} and {last['version']}, the score on "
        f"{last['tasks']:,} held-out tasks went {movement}, which is within the noise.",
        "Train on more kept groups or with a higher train.learning_rate. To measure a small gain, "
        "raise evaluation.tasks.",
    )


def below_baseline(database: ReportDatabase) -> CheckResult:
    curve = database.newest_set("learning_curve")
    last = max(curve, key=lambda row: row["version"], default=None)
    if not last or last["tasks"] < _MIN_TASKS or last["constant_baseline"] is None:
        return None
    accuracy, baseline = percent(last["accuracy"]), percent(last["constant_baseline"])
    if last["accuracy"] > last["constant_baseline"]:
        clearly = last["low"] > last["constant_baseline"]
        return Passed(f"{accuracy} beats the constant answer's {baseline}") if clearly else None
    return Finding(
        "below_baseline",
        "suspect",
        "The policy does no better than a constant answer",
        f"Policy {last['version']} scores {accuracy} on {last['tasks']:,} held-out tasks. Giving "
        f"the same answer to all of them scores {baseline}.",
        "Read its wrong answers. A warm start or easier tasks give it something to build on.",
        "held out, wrong",
    )


def entropy_collapse(database: ReportDatabase) -> CheckResult:
    # SFT lowers entropy by design.
    by_grpo = {row["version"] for row in database.named("training") if row["algo"] == "grpo"}
    updates = (row for row in database.named("updates") if row["version"] in by_grpo)
    entropies = [row["entropy"] for row in updates if row["entropy"] is not None]
    if len(entropies) < _MIN_UPDATES:
        return None
    span = max(5, len(entropies) // 10)
    before, after = fmean(entropies[:span]), fmean(entropies[-span:])
    if not after < before / 5:
        return Passed(f"entropy went from {before:.2g} to {after:.2g}")
    return Finding(
        "entropy_collapse",
        "suspect",
        "The policy has almost stopped exploring",
        f"Over {len(entropies):,} updates of GRPO, a token's entropy fell from {before:.2g} to "
        f"{after:.2g} nats.",
        "If it has not mastered the tasks, raise train.clip_high or sampling.temperature, or set "
        "train.kl_weight.",
    )
