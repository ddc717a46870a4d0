"""The sections on what was sampled: levels, pass rates, the funnel, errors and lengths."""

from dataclasses import replace

from rollmill.pipeline.datasets.report.database import ReportDatabase
from rollmill.pipeline.datasets.report.elements import (
    Chart,
    Colour,
    PageSection,
    Series,
    counted,
    percent,
    series,
    spaced,
    table,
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


def ladder(database: ReportDatabase) -> PageSection | None:
    stays = database.named("ladder")
    if not any(stay["moved_to"] is not None for stay in stays):
        return None
    path, groups = [], 0
    for stay in stays:
        path.append({"groups": groups, "level": stay["level"]})
        groups += stay["groups"]
    end = stays[-1]["level"] if stays[-1]["moved_to"] is None else stays[-1]["moved_to"]
    line = series("Level", [*path, {"groups": groups, "level": end}], "groups", "level")
    moves = sum(stay["moved_to"] is not None for stay in stays)
    return PageSection(
        "ladder",
        "Ladder",
        f"The level went from {stays[0]['level']} to {end}, in {counted(moves, 'move')}.",
        [Chart("Level", "lines", [replace(line, style="steps")], "Groups sampled", y_unit="whole")],
        [
            table(
                "Stays at a level",
                stays,
                ("Level", "level", whole),
                ("From round", "first_round", whole),
                ("Groups", "groups", whole),
                ("Moved to", "moved_to", whole),
            )
        ],
    )


def pass_rates(database: ReportDatabase) -> PageSection | None:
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
    return PageSection("pass-rates", "Pass rates", summary, charts)


def funnel(database: ReportDatabase) -> PageSection | None:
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
        f"{kept:,} of {counted(stored, 'stored row')} are {database.kept_for}."
    )
    if outcomes:
        charts.append(_outcomes_chart(database))
        groups = counted(sum(outcomes.values()), "group")
        summary += f" In sampling, the filter kept {outcomes.get('kept', 0):,} of {groups}."
    return PageSection("funnel", "Funnel", summary, charts)


def errors(database: ReportDatabase) -> PageSection | None:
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
    summary = f"{failed} {'failed' if database.is_unscored else 'got no score'}."
    return PageSection("errors", "Errors", summary, tables=[causes])


def lengths(database: ReportDatabase) -> PageSection | None:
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
    subject = "an episode's replies together have" if database.episodes() else "a reply has"
    subject = f"In round {last['round']}, {subject}" if len(rounds) > 1 else subject.capitalize()
    summary = (
        f"{subject} {whole(last['mean'])} {unit} on average, and 95% have at most "
        f"{whole(last['p95'])}."
    )
    return PageSection("lengths", "Lengths", summary, charts)


def curation(database: ReportDatabase) -> str | None:
    """What it left, if it removed anything."""
    steps = database.funnel()
    if not (removed := sum(row["dropped"] for row in steps if row["stage"] == "curation")):
        return None
    [left] = database.rows("selected")
    return (
        f"Curation left {steps[0]['remaining'] - removed:,} of "
        f"{counted(steps[0]['remaining'], 'answer')}, to {counted(left['tasks'], 'task')}: "
        f"{left['passed']:,} of them passed, and {left['kept']:,} are {database.kept_for}."
    )


def _outcomes_chart(database: ReportDatabase) -> Chart:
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
