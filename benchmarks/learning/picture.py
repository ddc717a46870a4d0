"""Held-out accuracy against seconds and against rollouts, with a line for each arm and seed."""

from operator import attrgetter
from pathlib import Path
from statistics import fmean

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from .curves import Curve

# The background is the page's, so these are tones that show on white and on black.
_GREY = "#7d8590"
_COLOURS = ("#2f81f7", "#e16f24", "#2da44e", "#a371f7", "#db61a2", "#1b9aaa", "#bf8700")
_MARKERS = "os^Dv"
_STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _GREY),
    **dict.fromkeys(("axes.edgecolor", "grid.color"), _GREY),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right"), False),
    "font.size": 11,
    "svg.hashsalt": "learning",  # the same results give the same file
}


def draw(curves: list[Curve], path: Path, *, cpu: bool = False) -> None:
    seconds = "CPU seconds" if cpu else "Seconds"
    costs = {
        f"{seconds} of sampling and training": attrgetter("seconds.cpu" if cpu else "seconds.wall"),
        "Rollouts sampled": attrgetter("rollouts"),
    }
    arms = list(dict.fromkeys(curve.arm for curve in curves))
    blind = fmean({own.seed: fmean(own.held_out.baseline_scores) for own in curves}.values())
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 3.6), layout="constrained")
        panels, lines = figure.subplots(1, 2, sharey=True, gridspec_kw={"wspace": 0.06}), {}
        for panel, (label, cost) in zip(panels, costs.items(), strict=True):
            for curve in curves:
                place, points = arms.index(curve.arm), curve.evaluated
                [lines["TRL" if curve.arm == "trl" else curve.arm]] = panel.plot(
                    [cost(point) for point in points],
                    [point.accuracy for point in points],
                    color=_COLOURS[place % len(_COLOURS)],
                    marker=_MARKERS[place % len(_MARKERS)],
                    markersize=3.5,
                    linewidth=1.5,
                    alpha=0.9,
                    clip_on=False,
                )
            lines["best blind policy"] = panel.axhline(blind, color=_GREY, ls="--", linewidth=1)
            panel.set(xlabel=label, xlim=(0, None), ylim=(0, 1))
            panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
            panel.grid(axis="y", alpha=0.2)
        panels[0].set_ylabel("Held-out accuracy")
        panels[0].yaxis.set_major_formatter(PercentFormatter(1))
        figure.legend(lines.values(), lines, loc="outside upper center", ncols=4, frameon=False)
        metadata = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
        figure.savefig(path, transparent=True, metadata=metadata)
