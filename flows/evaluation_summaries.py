"""An evaluation in words, tables and figures."""

from dataclasses import asdict
from typing import Any

from rollmill.flows.display import Block, Table
from rollmill.flows.summaries import percent, statistics_table
from rollmill.pipeline.stages.evaluation_results import Accuracy, Evaluated
from rollmill.pipeline.stages.rounds import Milestone
from rollmill.pipeline.text import shortened

_MEASURE_OF = {"binary": "accuracy", "graded": "mean score", "relative": "win rate"}


def evaluated_blocks(result: Evaluated) -> list[Block]:
    overall = result.overall
    text = (
        f"{_MEASURE_OF[result.kind].capitalize()}: {overall.accuracy:.1%} on {overall.tasks:,} "
        f"held-out tasks (95% interval {_interval(overall)}).\n{_against_constant(overall)}"
    )
    if duel := result.duel:
        low, high = duel.win_rate_interval
        text += (
            f"\nAgainst its opponent: {duel.wins} wins, {duel.ties} ties and {duel.losses} losses, "
            f"a win rate of {duel.win_rate:.1%} (95% interval {low:.1%} to {high:.1%})."
        )
    if result.errors:
        text += f"\n{result.errors:,} more tasks got no verdict, and are left out."
    rows = [
        [str(level), str(a.tasks), f"{a.accuracy:.1%}", _interval(a), percent(a.constant_baseline)]
        for level, a in result.by_level.items()
    ]
    by_level = Table(["level", "tasks", "accuracy", "95% interval", "best constant"], rows)
    return [text, *([by_level] if rows else []), statistics_table(result.statistics)]


def milestone_blocks(milestones: list[Milestone]) -> list[Block]:
    if not milestones:
        return []
    rows = [
        [
            milestone.stage,
            str(milestone.result.version),
            f"{milestone.result.overall.accuracy:.1%}",
            _interval(milestone.result.overall),
            _gain(milestone.gain),
        ]
        for milestone in milestones
    ]
    last = milestones[-1].result.overall
    return [
        Table(
            [
                "stage",
                "policy",
                _MEASURE_OF[milestones[-1].result.kind],
                "95% interval",
                "stage's gain (points)",
            ],
            rows,
        ),
        f"On {last.tasks:,} held-out tasks. {_against_constant(last)}",
    ]


def _against_constant(result: Accuracy) -> str:
    if result.constant_baseline is None:
        return "These tasks have no fixed answers, so there is no constant baseline."
    lead = 100 * (result.accuracy - result.constant_baseline)
    return (
        f"The best constant answer, {shortened(result.constant_answer or '', 40)}, gets "
        f"{result.constant_baseline:.1%}: this policy is {abs(lead):.1f} points "
        f"{'above' if lead >= 0 else 'below'} it."
    )


def _interval(result: Accuracy) -> str:
    return f"{result.interval[0]:.1%} to {result.interval[1]:.1%}"


def _gain(gain: tuple[float, float | None] | None) -> str:
    if gain is None:
        return ""
    return f"{100 * gain[0]:+.1f}" + ("" if gain[1] is None else f" ± {100 * gain[1]:.1f}")


def evaluated_figures(result: Evaluated) -> dict[str, Any]:
    return {
        **asdict(result.overall),
        **({"accuracy": None, "interval": None} if result.kind == "relative" else {}),
        **(asdict(result.duel) if result.duel else {}),
        "errors": result.errors,
        "by_level": {level: asdict(accuracy) for level, accuracy in result.by_level.items()},
        "statistics": result.statistics,
        "policy_id": result.policy_id,
    }
