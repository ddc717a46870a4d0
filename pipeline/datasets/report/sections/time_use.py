"""The section on where the time went: each device's shares, the tokens' fate, and the advice."""

from rollmill.pipeline.datasets.report.database import QueryRow, ReportDatabase, summed
from rollmill.pipeline.datasets.report.elements import (
    Chart,
    Colour,
    PageSection,
    Series,
    duration,
    percent,
    spaced,
    table,
    whole,
)

_STATE_COLOURS: dict[str, Colour] = {
    "sampling": "main",
    "training": "good",
    "loading": "warn",
    "waiting": "muted",
}


def time_use(database: ReportDatabase) -> PageSection | None:
    devices, tokens = database.named("time"), database.named("tokens")
    if not (devices or tokens):
        return None
    charts, tables = [], []
    if devices:
        names = [f"{row['device']} ({row['roles']})" for row in devices]
        bars = [
            Series(state.capitalize(), names, [row[state] for row in devices], colour)
            for state, colour in _STATE_COLOURS.items()
            if any(row[state] for row in devices)
        ]
        charts.append(Chart("Each device's time", "bars", bars, y_unit="percent"))
    if tokens:
        tables.append(
            table(
                "The policy's tokens",
                tokens,
                ("Outcome", "outcome", lambda name: spaced(name).capitalize()),
                ("Tokens", "tokens", whole),
                ("Of those sampled", "share_of_sampled", percent),
                ("Note", "note", lambda text: text or ""),
            )
        )
    if devices:
        tables.append(
            table(
                "By device",
                devices,
                ("Device", "device", str),
                ("Used by", "roles", str),
                ("Time", "seconds", duration),
                *((state.capitalize(), state, percent) for state in _STATE_COLOURS),
                ("Sampling, nearly idle", "nearly_idle", percent),
                ("Mostly waits for", "mostly_waits_for", lambda name: spaced(name or "–")),
            )
        )
    summary = _summary(devices) if devices else "This run has no record of its devices' time."
    return PageSection("time", "Where the time went", summary, charts, tables, _advice(database))


def _advice(database: ReportDatabase) -> str:
    """Empty if no setting would help much."""
    return "".join(
        f"The setting that would help most is {row['setting']}. {row['reason']} {row['change']}"
        for row in database.named("advice")
    )


def _summary(devices: list[QueryRow]) -> str:
    busy = sum(row["seconds"] * (row["sampling"] + row["training"]) for row in devices)
    if not (seconds := summed(devices, "seconds")):
        return "The run took under a tenth of a second."
    subject = "The devices" if len(devices) > 1 else f"The device ({devices[0]['device']})"
    return f"{subject} sampled or trained for {percent(busy / seconds)} of the time."
