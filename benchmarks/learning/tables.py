"""One task's results as tables: a row for each arm and seed, and one for the mean of its seeds."""

from collections.abc import Callable, Sequence
from statistics import fmean

from rollmill.flows.display import Block, TextTable

from .curves import Curve, Point, Scores
from .held_out import accuracy_interval, by_prompt, paired_gain

Cells = Callable[[list[Curve]], list[str]]
"""From one seed's curve, or from all of an arm's."""


def tables(task: str, curves: list[Curve], against: Sequence[str]) -> list[Block]:
    blocks: list[Block] = [
        f"{task}: held-out accuracy. Gains are paired, in points. The 95% intervals are over "
        "prompts, and leave out the variation between seeds.",
        _table(
            ["Best blind policy", "Start", "Final", "Gain over start", "Gain over blind"],
            curves,
            _accuracy,
        ),
        f"{task}: cost. Seconds are without start-up and evaluation, and a teacher's training.",
        _table(
            [
                *("Rollouts", "Updates", "Seconds", "CPU seconds", "Start-up seconds"),
                *("Groups kept", "Tokens clipped", "Mean staleness"),
            ],
            curves,
            _cost,
        ),
        f"{task}: accuracy at the evaluated rounds.",
        _table(["Round (rollouts): accuracy"], curves, _by_round),
    ]
    for arm in against:
        blocks += _comparison(task, curves, arm)
    return blocks


def _table(header: list[str], curves: list[Curve], cells: Cells) -> TextTable:
    rows = []
    for arm in dict.fromkeys(curve.arm for curve in curves):
        own = [curve for curve in curves if curve.arm == arm]
        rows += [[arm, str(curve.seed), *cells([curve])] for curve in own]
        if len(own) > 1:
            rows.append([arm, "mean", *cells(own)])
    return TextTable(["Arm", "Seed", *header], rows)


def _accuracy(curves: list[Curve]) -> list[str]:
    blind = _pooled(curves, lambda curve: curve.held_out.baseline_scores)
    start, final = _pooled(curves, lambda curve: curve.points[0].scores), _final(curves)
    name = f" ({curves[0].held_out.baseline})" if len(curves) == 1 else ""
    low, high = accuracy_interval(final)
    return [
        f"{fmean(blind):.1%}{name}",
        f"{fmean(start):.1%}",
        f"{fmean(final):.1%} ({100 * low:.1f} to {100 * high:.1f})",
        _gain(start, final),
        _gain(blind, final),
    ]


def _cost(curves: list[Curve]) -> list[str]:
    def figure(name: str, form: str) -> str:
        values = [curve.figures[name] for curve in curves if name in curve.figures]
        return format(fmean(values), form) if values else ""

    last = [curve.points[-1] for curve in curves]
    rollouts, wall, cpu = _mean_costs(last)
    totals = rollouts, fmean(own.updates for own in last), wall, cpu
    return [
        *(f"{total:,.0f}" for total in (*totals, fmean(own.start_up.wall for own in curves))),
        figure("kept_share", ".0%"),
        figure("clipped_share", ".1%"),
        figure("staleness", ".1f"),
    ]


def _by_round(curves: list[Curve]) -> list[str]:
    points = [{point.round: point for point in curve.evaluated} for curve in curves]
    shown = []
    for number in sorted(set(points[0]).intersection(*points)):
        these = [own[number] for own in points]
        accuracy = fmean(fmean(point.scores) for point in these)
        shown.append(f"{number} ({_mean_costs(these)[0]:,.0f}): {accuracy:.1%}")
    return ["; ".join(shown)]


def _comparison(task: str, curves: list[Curve], arm: str) -> list[Block]:
    targets = {(own.seed, own.held_out.name): own for own in curves if own.arm == arm}
    paired = [own for own in curves if (own.seed, own.held_out.name) in targets]
    if len(paired) == len(targets):
        return []

    def cells(these: list[Curve]) -> list[str]:
        theirs = [targets[own.seed, own.held_out.name] for own in these]
        gain = "" if these[0].arm == arm else _gain(_final(theirs), _final(these))
        reached = list(filter(None, map(first_to_reach, these, theirs)))
        if len(reached) < len(these):
            missed = f"reached on {len(reached)} of {len(these)}" if reached else "not reached"
            return [gain, missed, "", ""]
        whole = _mean_costs(list(filter(None, map(first_to_reach, theirs, theirs))))
        costs = zip(_mean_costs(reached), whole, strict=True)
        return [gain, *(f"{own:,.0f}" + (f" ({own / of:.2f}×)" if of else "") for own, of in costs)]

    return [
        f"{task}: against {arm}. The costs are those of the first evaluated round that has the "
        f"final accuracy of {arm} on the same seed. A round in between may have had it sooner.",
        _table([f"Final gain over {arm}", "Rollouts", "Seconds", "CPU seconds"], paired, cells),
    ]


def first_to_reach(curve: Curve, target: Curve) -> Point | None:
    wanted = fmean(target.points[-1].scores)
    return next((point for point in curve.evaluated if fmean(point.scores) >= wanted), None)


def _mean_costs(points: list[Point]) -> list[float]:
    costs = [(own.rollouts, own.seconds.wall, own.seconds.cpu) for own in points]
    return [fmean(column) for column in zip(*costs, strict=True)]


def _pooled(curves: list[Curve], scores_of: Callable[[Curve], Scores]) -> Scores:
    return [unit for curve in curves for unit in by_prompt(scores_of(curve), curve.held_out)]


def _final(curves: list[Curve]) -> Scores:
    return _pooled(curves, lambda curve: curve.points[-1].scores)


def _gain(before: Scores, after: Scores) -> str:
    gain, (low, high) = paired_gain(before, after)
    return f"{100 * gain:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
