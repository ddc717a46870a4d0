"""Measures the speed table of docs/benchmarks.md, prints it, and draws it."""

import argparse
import dataclasses
import importlib
import json
import sys
from pathlib import Path

from speed.rows import Row

PARTS = (
    *("scripted", "long_replies", "real_vllm", "grpo_step", "long_grpo_step", "embedded"),
    *("screening", "start_up"),
)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def verdict(row: Row) -> str:
    if row.target is None:
        return ""
    return f"{row.target:g}×, {'met' if row.ratio >= row.target else '**missed**'}"


def table(rows: list[Row]) -> str:
    lines = ["| Work | rollmill | Against | Ratio | Target |", "|---|---|---|---|---|"]
    for row in rows:
        ours, theirs = f"{number(row.ours)} {row.unit}", f"{row.other}: {number(row.theirs)}"
        lines.append(f"| {row.work} | {ours} | {theirs} | {row.ratio:.2f}× | {verdict(row)} |")
    return "\n".join([*lines, "", *(f"- {row.work}: {row.note}" for row in rows if row.note)])


def draw(rows: list[Row], file: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row.target is not None]
    figure = Figure(figsize=(10, 0.4 * len(rows) + 1), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    colours = ["#3b5bdb" if row.ratio >= row.target else "#e8590c" for row in rows]
    bars = axes.barh(places, [row.ratio / row.target for row in rows], color=colours)
    axes.bar_label(bars, [f"{row.ratio:.2f}× of {row.target:g}×" for row in rows], padding=4)
    axes.set_yticks(places, [row.work for row in rows])
    axes.axvline(1, color="#495057", linestyle="--", zorder=0)
    axes.set_xlabel("measured ratio over its target")
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "bench"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS, help="others are kept")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--long-groups", type=int, default=8, help="in the long GRPO step")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for part in options.only:
        print(f"Measuring {part}", file=sys.stderr, flush=True)
        size = {"groups": options.long_groups} if part == "long_grpo_step" else {}
        rows = importlib.import_module(f"speed.{part}").measure(options.repeats, **size)
        (options.out / f"{part}.json").write_text(json.dumps([*map(dataclasses.asdict, rows)]))
    files = [file for part in PARTS if (file := options.out / f"{part}.json").exists()]
    rows = [Row(**own) for file in files for own in json.loads(file.read_text())]
    print(table(rows))
    draw(rows, options.out / "speed.svg")
    print(f"The chart is {options.out / 'speed.svg'}", file=sys.stderr)


if __name__ == "__main__":
    main()
