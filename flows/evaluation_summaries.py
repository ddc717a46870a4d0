"""An evaluation in words, tables and figures."""

from dataclasses import asdict
from typing import Any

from rollmill.flows.display import Block, TextTable
from rollmill.flows.summaries import percent, statistics_table
from rollmill.pipeline.evaluation.figures import BETTER, UNDECIDED, WORSE, Accuracy
from rollmill.pipeline.evaluation.results import Evaluated
from rollmill.pipeline.paths import BEST_SUFFIX
from rollmill.pipeline.run.rounds import Milestone
from rollmill.pipeline.store.policies import BestPolicy
from rollmill.pipeline.text import shortened

_MEASURE_OF = {"binary": "accuracy", "graded": "mean score", "relative": "win rate"}
_IN_WORDS = {
    BETTER: "better than its opponent",
    WORSE: "worse than its opponent",
    UNDECIDED: "not distinguishable from its opponent on these tasks",
}


def evaluated_blocks(result: Evaluated, trained_on: int = 0) -> list[Block]:
    overall = result.overall
    each = f", with {result.samples} answers to each" * (result.samples > 1)
    lines = [
        f"{_MEASURE_OF[result.kind].capitalize()}: {overall.accuracy:.1%} on {overall.tasks:,} "
        f"{'held-out ' * (not trained_on)}tasks{each} (95% interval {_span(overall.interval)}).",
        *[f"{trained_on:,} of the tasks are in this policy's training data."] * bool(trained_on),
        _against_constant(overall),
        *_against_opponent(result),
        *_left_out(result),
    ]
    rows = [
        [
            str(level),
            str(part.tasks),
            f"{part.accuracy:.1%}",
            _span(part.interval),
            percent(part.constant_baseline),
        ]
        for level, part in result.by_level.items()
    ]
    by_level = TextTable(["level", "tasks", "accuracy", "95% interval", "best constant"], rows)
    tables = [by_level, _pass_at_k_table(result), _comparison_table(result)]
    return ["\n".join(lines), *(t for t in tables if t.rows), statistics_table(result.statistics)]


def milestone_blocks(milestones: list[Milestone]) -> list[Block]:
    if not milestones:
        return []
    last = milestones[-1].result
    ks = [last.samples] if last.samples > 1 and last.overall.pass_at_k else []
    header = ["stage", "policy", _MEASURE_OF[last.kind], "95% interval", "stage's gain (points)"]
    rows = [
        [
            milestone.stage,
            str(milestone.result.version),
            f"{overall.accuracy:.1%}",
            _span(overall.interval),
            _gain(milestone.gain),
            *(f"{overall.pass_at_k[k].estimate:.1%}" if k in overall.pass_at_k else "" for k in ks),
        ]
        for milestone in milestones
        for overall in [milestone.result.overall]
    ]
    closing = f"On {last.overall.tasks:,} held-out tasks. {_against_constant(last.overall)}"
    return [
        TextTable([*header, *(f"pass@{k}" for k in ks)], rows),
        "\n".join([closing, *_against_opponent(last)]),
    ]


def best_policy_text(best: BestPolicy, newest: int, run: str) -> str:
    """`run` is the folder as the user would type it."""
    which = f"{best.version}, the newest" if best.version == newest else str(best.version)
    text = f"The best policy is {which}, with {best.score:.1%} on {best.tasks:,} held-out tasks."
    if best.version != newest:
        text += f" {run}{BEST_SUFFIX} names it, and {run} alone the newest."
    return f"{text} {best.caveat}".rstrip()


def _against_opponent(result: Evaluated) -> list[str]:
    if result.verdict is None:
        unmatched = "Its opponent has no verdict on these tasks, so nothing is compared."
        return [unmatched] if result.opponent_policy_id else []
    lines = [f"This policy is {_IN_WORDS[result.verdict]}."]
    if paired := result.overall.comparison:
        lines.append(
            f"On the {paired.tasks:,} tasks where both have a verdict, it gets "
            f"{paired.accuracy:.1%} and its opponent {paired.opponent_accuracy:.1%}: "
            f"{100 * paired.difference:+.1f} points (95% interval {_points(paired.interval)}, "
            f"p-value {_p_value(paired.p_value)})."
        )
    if duel := result.duel:
        lines.append(
            f"Against its opponent: {duel.wins} wins, {duel.ties} ties and {duel.losses} losses, "
            f"a win rate of {duel.win_rate:.1%} (95% interval {_span(duel.win_rate_interval)})."
        )
    return lines


def _left_out(result: Evaluated) -> list[str]:
    lines = []
    if result.errors:
        lines.append(f"{result.errors:,} more tasks got no verdict, and are left out.")
    if failed := result.failed_answers - result.errors * result.samples:
        lines.append(f"{failed:,} answers got no verdict, so their tasks count by their others.")
    if result.samples > 1 and not result.overall.pass_at_k:
        lines.append("These verdicts do not say right or wrong, so there is no pass@k.")
    return lines


def _pass_at_k_table(result: Evaluated) -> TextTable:
    levels = result.by_level if len(result.by_level) > 1 else {}
    rows = [
        [str(level), str(k), str(passed.tasks), f"{passed.estimate:.1%}", _span(passed.interval)]
        for level, part in [("all", result.overall), *levels.items()]
        for k, passed in part.pass_at_k.items()
        if result.samples > 1
    ]
    return TextTable(["level", "k", "tasks", "pass@k", "95% interval"], rows)


def _comparison_table(result: Evaluated) -> TextTable:
    rows = [
        [
            str(level),
            str(paired.tasks),
            f"{paired.accuracy:.1%}",
            f"{paired.opponent_accuracy:.1%}",
            f"{100 * paired.difference:+.1f}",
            _points(paired.interval),
            _p_value(paired.p_value),
            paired.verdict,
        ]
        for level, part in result.by_level.items()
        if (paired := part.comparison) and len(result.by_level) > 1
    ]
    header = ["level", "tasks", "policy", "opponent", "points", "95% interval", "p-value"]
    return TextTable([*header, "policy is"], rows)


def _against_constant(result: Accuracy) -> str:
    if result.constant_baseline is None:
        return "These tasks have no fixed answers, so there is no constant baseline."
    lead = 100 * (result.accuracy - result.constant_baseline)
    return (
        f"The best constant answer, {shortened(result.constant_answer or '', 40)}, gets "
        f"{result.constant_baseline:.1%}: this policy is {abs(lead):.1f} points "
        f"{'above' if lead >= 0 else 'below'} it."
    )


def _span(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}"


def _points(interval: tuple[float, float]) -> str:
    return f"{100 * interval[0]:+.1f} to {100 * interval[1]:+.1f}"


def _p_value(value: float) -> str:
    return "< 0.001" if value < 0.001 else f"{value:.3f}"


def _gain(gain: tuple[float, float | None] | None) -> str:
    if gain is None:
        return ""
    return f"{100 * gain[0]:+.1f}" + ("" if gain[1] is None else f" ± {100 * gain[1]:.1f}")


def evaluated_figures(result: Evaluated) -> dict[str, Any]:
    return {
        **asdict(result.overall),
        **({"accuracy": None, "interval": None} if result.kind == "relative" else {}),
        **(asdict(result.duel) if result.duel else {}),
        "verdict": result.verdict,
        "samples": result.samples,
        "errors": result.errors,
        "failed_answers": result.failed_answers,
        "by_level": {level: asdict(accuracy) for level, accuracy in result.by_level.items()},
        "statistics": result.statistics,
        "policy_id": result.policy_id,
        "opponent_policy_id": result.opponent_policy_id,
    }
