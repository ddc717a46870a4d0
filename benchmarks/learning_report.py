"""The learning benchmark's results as tables."""

from statistics import fmean

from learning_arms import CONTROL, COUPLED, DECOUPLED, GRPO, Result

from rollmill.flows.display import Block, TextTable
from rollmill.pipeline.statistics import paired_interval

_WARM_START, _LAST = 0, -1


def report(results: list[Result]) -> list[Block]:
    by_arm = {(result["arm"], result["seed"]): result for result in results}
    pairs = [(run, by_arm[CONTROL, seed]) for (arm, seed), run in by_arm.items() if arm == GRPO]
    stale_seeds = {seed for arm, seed in by_arm if arm in (DECOUPLED, COUPLED)}
    stale = [run for run in results if run["arm"] != CONTROL and run["seed"] in stale_seeds]
    blocks: list[Block] = []
    if pairs:
        blocks += ["Held-out accuracy. Gains are paired, in points, with 95% intervals over tasks:"]
        blocks += [_gains(pairs), "Sampling and training time, evaluations aside:", _times(pairs)]
    if stale:
        blocks += ["Staleness, in versions, of the rows that were learnt from:", _staleness(stale)]
    if curves := [run for run in results if run["arm"] != CONTROL]:
        blocks += ["Accuracy by round:", _curves(curves)]
    return blocks


def _gains(pairs: list[tuple[Result, Result]]) -> TextTable:
    def row(label: str, these: list[tuple[Result, Result]]) -> list[str]:
        warm, last = ([run["curve"][at] for run, _ in these] for at in (_WARM_START, _LAST))
        control = [run["curve"][_LAST] for _, run in these]
        return [
            label,
            _share(warm, "constant_baseline"),
            *map(_share, (warm, last, control)),
            _gain(warm, last),
            _gain(control, last),
        ]

    header = ["Seed", "Best constant answer", "Warm start", "GRPO", "More SFT"]
    header += ["GRPO over warm start", "GRPO over more SFT"]
    return TextTable(
        header, [*(row(str(pair[0]["seed"]), [pair]) for pair in pairs), row("all", pairs)]
    )


def _times(pairs: list[tuple[Result, Result]]) -> TextTable:
    rows = [
        [
            str(grpo["seed"]),
            *(f"{seconds:.0f} s" for seconds in (grpo["sft_s"], grpo["grpo_s"], control["sft_s"])),
            f"{control['demonstrations']:,}",
        ]
        for grpo, control in pairs
    ]
    return TextTable(["Seed", "Warm start", "GRPO", "More SFT", "Its worked answers"], rows)


def _staleness(runs: list[Result]) -> TextTable:
    rows = []
    for run in runs:
        warm, last = [run["curve"][_WARM_START]], [run["curve"][_LAST]]
        ages = [run["mean_staleness"], run["most_staleness"]]
        shown = ["" if age is None else f"{age:.2g}" for age in ages]
        rows.append([run["arm"], *shown, _share(warm), _share(last), _gain(warm, last)])
    return TextTable(["Arm", "Mean", "Most", "Warm start", "GRPO", "Gain"], rows)


def _curves(runs: list[Result]) -> TextTable:
    rounds = sorted({point["round"] for run in runs for point in run["curve"]})
    rows = []
    for run in runs:
        shown = {point["round"]: _share([point]) for point in run["curve"]}
        rows.append([run["arm"], str(run["seed"]), *(shown.get(number, "") for number in rounds)])
    return TextTable(["Arm", "Seed", *(str(number or "Warm start") for number in rounds)], rows)


def _share(points: list[Result], figure: str = "accuracy") -> str:
    return f"{fmean(point[figure] for point in points):.1%}"


def _gain(before: list[Result], after: list[Result]) -> str:
    changes = [
        new["scores"][task] - old["scores"][task]
        for old, new in zip(before, after, strict=True)
        for task in old["scores"].keys() & new["scores"].keys()
    ]
    (low, high), _ = paired_interval(changes)
    return f"{100 * fmean(changes):+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
