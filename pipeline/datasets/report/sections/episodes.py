"""The section on episodes: turns, stop reasons and tools."""

from itertools import groupby
from operator import itemgetter

from rollmill.pipeline.datasets.report.database import QueryRow, ReportDatabase, summed
from rollmill.pipeline.datasets.report.elements import (
    Chart,
    Colour,
    PageSection,
    counted,
    decimal,
    percent,
    series,
    spaced,
    table,
    whole,
)
from rollmill.pipeline.text import shortened

_MAX_TOOLS = 30
_STOP_COLOURS: dict[str, Colour] = {
    "done": "good",
    "max_turns": "warn",
    "max_tokens": "bad",
    "max_tool_calls": "second",
    "timeout": "muted",
}


def episodes(database: ReportDatabase) -> PageSection | None:
    if not (rows := database.episodes()):
        return None
    rounds = [
        _episode_means(list(own)) | {"round": number}
        for number, own in groupby(rows, itemgetter("round"))
    ]
    reasons = [
        _episode_means(own) | {"reason": reason}
        for reason in _STOP_COLOURS
        if (own := [row for row in rows if row["stop_reason"] == reason])
    ]
    overall = _episode_means(rows)
    summary = (
        f"A scored episode has {decimal(overall['turns'])} turns on average, and "
        f"{percent(1 - overall['done'])} ended at a limit."
    )
    counts = (("Episodes", "episodes", whole), ("Turns", "turns", decimal))
    score = ("Mean score", "score", decimal)
    tables = [table("By stop reason", reasons, ("Stop reason", "reason", str), *counts, score)]
    if tools := database.tools():
        failures = ("Calls", "calls", whole), ("Failed", "error_rate", percent)
        error = ("Commonest error", "commonest", lambda text: shortened(text or "", 300))
        tables.append(table("By tool", tools[:_MAX_TOOLS], ("Tool", "tool", str), *failures, error))
    if overall["error_rate"] is not None:
        calls = counted(summed(rows, "calls"), "tool call")
        summary += f" {percent(overall['error_rate'])} of {calls} failed."
    charts = _episode_charts(rounds) if len(rounds) > 1 else []
    return PageSection("episodes", "Episodes", summary, charts, tables)


def _episode_means(rows: list[QueryRow]) -> QueryRow:
    """With each stop reason's share, under its name."""
    count, calls = summed(rows, "episodes"), summed(rows, "calls")
    means = {name: summed(rows, name) / count for name in ("turns", "score", "calls")}
    for reason in _STOP_COLOURS:
        means[reason] = summed((r for r in rows if r["stop_reason"] == reason), "episodes") / count
    error_rate = summed(rows, "errors") / calls if calls else None
    return means | {"episodes": count, "error_rate": error_rate}


def _episode_charts(rounds: list[QueryRow]) -> list[Chart]:
    lines = [series("Turns", rounds, "round", "turns")]
    failed = series("Failed", rounds, "round", "error_rate", colour="bad")
    shares = [
        series(spaced(reason).capitalize(), rounds, "round", reason, colour=colour)
        for reason, colour in _STOP_COLOURS.items()
        if any(row[reason] for row in rounds)
    ]
    charts = [Chart("Stop reasons", "columns", shares, "Round", y_unit="percent")]
    if failed.y:
        lines.append(series("Tool calls", rounds, "round", "calls", style="dashed"))
        charts.append(Chart("Tool calls that failed", "lines", [failed], "Round", y_unit="percent"))
    return [Chart("Turns of an episode", "lines", lines, "Round"), *charts]
