"""The sections on what was sampled, what became of it, and what it cost."""

from collections.abc import Callable, Iterable
from typing import Any

from rollmill.pipeline.datasets.report.database import Database, Row
from rollmill.pipeline.datasets.report.parts import Chart, Colour, Section, Series, series, table
from rollmill.pipeline.datasets.report.wording import (
    counted,
    dollars,
    duration,
    percent,
    spaced,
    whole,
)
from rollmill.pipeline.text import shortened

_OUTCOME_COLOURS: dict[str, Colour] = {
    "kept": "main",
    "too_easy": "good",
    "too_hard": "warn",
    "error": "bad",
    "no_signal": "muted",
}
_VERDICT_COLOURS: dict[str, Colour] = {
    "right": "good",
    "wrong": "warn",
    "other": "main",
    "cut off": "bad",
}


def pass_rates(database: Database) -> Section | None:
    rows = database.rows("pass_rates")
    [overall] = [row for row in rows if row["per"] == "all"]
    if not overall["groups"]:
        return None
    spread = database.rows("pass_rate_spread")
    kept, dropped = ([row for row in spread if row["kept"] == side] for side in (True, False))
    columns = [
        series("Kept", kept, "score", "groups", colour="main"),
        series("Dropped", dropped, "score", "groups", colour="muted"),
    ]
    width = spread[0]["width"] if spread else 1
    charts = [
        Chart("Groups by pass rate", "columns", columns, "Pass rate", "percent", "whole", width)
    ]
    for per in ("round", "level"):
        part = [row for row in rows if row["per"] == per and row[per] is not None]
        if len(part) > 1:
            line = [series("Pass rate", part, per, "pass_rate")]
            title, axis = f"Pass rate by {per}", per.capitalize()
            charts.append(
                Chart(title, "lines" if per == "round" else "columns", line, axis, y_unit="percent")
            )
    summary = (
        f"The pass rate is {percent(overall['pass_rate'])}: the mean score of a group, averaged "
        f"over {counted(overall['groups'], 'group')}. Errors are left out."
    )
    return Section("pass-rates", "Pass rates", summary, charts)


def funnel(database: Database) -> Section | None:
    steps, outcomes = database.funnel(), database.outcomes()
    stored, kept = steps[0]["remaining"], steps[-1]["remaining"]
    if not stored:
        return None
    if not kept and curation(database):  # a selection for SFT, of which the filter has no say
        steps = [row for row in steps if row["stage"] != "filter"]
    labels = ["Stored"] + [
        f"{'Curation' if row['stage'] == 'curation' else 'Filter'}: {spaced(row['step'])}"
        for row in steps[1:]
    ]
    bars = Series("Rows", labels, [row["remaining"] for row in steps])
    charts = [Chart("Rows left after each step", "bars", [bars])]
    summary = curation(database) or (
        f"{kept:,} of {counted(stored, 'stored row')} are kept for GRPO and DPO."
    )
    if outcomes:
        charts.append(_outcomes_chart(database))
        groups = counted(sum(outcomes.values()), "group")
        summary += f" In sampling, the filter kept {outcomes.get('kept', 0):,} of {groups}."
    return Section("funnel", "Funnel", summary, charts)


def curation(database: Database) -> str | None:
    """What it left, if it removed anything."""
    steps = database.funnel()
    if not (removed := sum(row["dropped"] for row in steps if row["stage"] == "curation")):
        return None
    [left] = database.rows("selected")
    return (
        f"Curation left {steps[0]['remaining'] - removed:,} of "
        f"{counted(steps[0]['remaining'], 'answer')}, to {counted(left['tasks'], 'task')}: "
        f"{left['passed']:,} of them passed, and {left['kept']:,} are kept for GRPO and DPO."
    )


def errors(database: Database) -> Section | None:
    if not (rows := database.named("errors")):
        return None
    causes = table(
        "By cause",
        rows,
        ("Status", "status", str),
        ("Answers", "rollouts", whole),
        ("Groups", "groups", whole),
        ("Commonest message", "commonest", lambda text: shortened(text or "", 300)),
    )
    failed = counted(sum(row["rollouts"] for row in rows), "answer")
    return Section("errors", "Errors", f"{failed} got no score.", tables=[causes])


def lengths(database: Database) -> Section | None:
    if not (spread := database.rows("length_spread")):
        return None
    unit, columns = database.length_unit, []
    for verdict, colour in _VERDICT_COLOURS.items():
        rows = [row for row in spread if row["verdict"] == verdict]
        columns.append(series(verdict.capitalize(), rows, "length", "replies", colour=colour))
    axis, width = unit.capitalize(), spread[0]["width"]
    charts = [Chart("Replies by length", "columns", columns, axis, "whole", "whole", width)]
    rounds = database.rows("lengths_by_round")
    if len(rounds) > 1:
        lines = [
            series("Mean", rounds, "round", "mean"),
            series("95th percentile", rounds, "round", "p95", colour="muted", style="dashed"),
        ]
        charts.append(Chart(f"Length by round, in {unit}", "lines", lines, "Round"))
    last = rounds[-1]
    when = f"In round {last['round']}, a" if len(rounds) > 1 else "A"
    summary = (
        f"{when} reply has {whole(last['mean'])} {unit} on average, and 95% have at most "
        f"{whole(last['p95'])}."
    )
    return Section("lengths", "Lengths", summary, charts)


def cost(database: Database) -> Section | None:
    rows = database.rows("costs")
    columns: list[tuple[str, str, Callable[[Any], str]]] = [
        ("Work", "work", str),
        ("Replies", "replies", whole),
        ("Prompt tokens", "prompt_tokens", whole),
        ("Reply tokens", "completion_tokens", whole),
        ("Time", "seconds", duration),
        ("Dollars", "dollars", dollars),
    ]
    known = [column for column in columns if any(row[column[1]] is not None for row in rows)]
    if len(known) <= 2:
        return None
    sentences = []
    if tokens := total_tokens(database):
        sentences.append(f"{tokens:,} tokens in all, counting a group's prompt once.")
    sampled = _tokens_of(row for row in rows if row["work"] == "Sampling")
    if sampled and (kept := database.outcomes().get("kept")):
        sentences.append(f"Sampling took {whole(sampled / kept)} for each kept group.")
    if (spent := total_dollars(database)) is not None:
        sentences.append(f"The requests that have a price cost {dollars(spent)}.")
    return Section("cost", "Cost", " ".join(sentences), tables=[table("By work", rows, *known)])


def total_tokens(database: Database) -> int:
    return _tokens_of(database.rows("costs"))


def _tokens_of(rows: Iterable[Row]) -> int:
    return sum(row[kind] or 0 for row in rows for kind in ("prompt_tokens", "completion_tokens"))


def total_dollars(database: Database) -> float | None:
    priced = [row["dollars"] for row in database.rows("costs") if row["dollars"] is not None]
    return sum(priced) if priced else None


def _outcomes_chart(database: Database) -> Chart:
    outcomes, rows = database.outcomes(), database.rows("outcomes")
    sizes: dict[int, int] = {}
    for row in rows:
        sizes[row["round"]] = sizes.get(row["round"], 0) + row["groups"]
    if len(sizes) == 1:
        bars = Series(
            "Groups", [spaced(name).capitalize() for name in outcomes], list(outcomes.values())
        )
        return Chart("Groups by outcome", "bars", [bars])
    columns = []
    for name in sorted(outcomes, key=lambda name: name != "kept"):
        groups = {row["round"]: row["groups"] for row in rows if row["outcome"] == name}
        shares = [{"round": n, "share": groups.get(n, 0) / size} for n, size in sizes.items()]
        label, colour = spaced(name).capitalize(), _OUTCOME_COLOURS.get(name)
        columns.append(series(label, shares, "round", "share", colour=colour))
    return Chart("Groups by outcome", "columns", columns, "Round", y_unit="percent")
