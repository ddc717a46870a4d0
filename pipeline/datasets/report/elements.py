"""What a section is made of: charts (drawn by page/charts.js), tables and formatted numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from rollmill.pipeline.datasets.report.database import QueryRow

_MISSING = "–"

_MAX_POINTS = 400
_MAX_ROWS = 30

Colour = Literal["main", "second", "good", "bad", "warn", "muted"]


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float | str]
    y: Sequence[float | None]
    colour: Colour | None = None
    style: Literal["solid", "dashed", "steps"] = "solid"
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    kind: Literal["lines", "columns", "bars"]
    series: Sequence[Series]
    x_title: str = ""
    x_unit: Literal["whole", "percent"] = "whole"
    y_unit: Literal["whole", "percent", "number"] = "number"
    bin_width: float | None = None


@dataclass(frozen=True)
class PageTable:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left_out: int = 0
    text_columns: Sequence[int] = ()


@dataclass(frozen=True)
class PageSection:
    name: str
    title: str
    summary: str
    charts: Sequence[Chart] = field(default_factory=list)
    tables: Sequence[PageTable] = field(default_factory=list)
    advice: str = ""


def series(name: str, rows: Sequence[QueryRow], x: str, y: str, **style: Any) -> Series:
    """Neighbouring points are averaged where there are more than a chart can show."""
    points = [(row[x], row[y]) for row in rows if row[y] is not None and math.isfinite(row[y])]
    span = math.ceil(len(points) / _MAX_POINTS) or 1
    spans = [points[start : start + span] for start in range(0, len(points), span)]
    means = [round(fmean(value for _, value in part), 6) for part in spans]
    return Series(name, [part[0][0] for part in spans], means, **style)


def table(
    title: str, rows: Sequence[QueryRow], *columns: tuple[str, str, Callable[[Any], str]]
) -> PageTable:
    """A column is a heading, a key and its formatter. Of many rows, the last are shown."""
    cells = [[show(row[key]) for _, key, show in columns] for row in rows[-_MAX_ROWS:]]
    texts = [
        place
        for place, (_, key, _) in enumerate(columns)
        if any(isinstance(row[key], str) for row in rows[-_MAX_ROWS:])
    ]
    return PageTable(title, [column[0] for column in columns], cells, len(rows) - len(cells), texts)


def percent(share: float | None) -> str:
    if share is None:
        return _MISSING
    if 0 < share < 0.0005:
        return "under 0.1%"
    return "over 99.9%" if 0.9995 <= share < 1 else f"{share:.1%}".replace(".0%", "%")


def whole(number: float | None) -> str:
    return _MISSING if number is None else f"{number:,.0f}"


def decimal(number: float | None) -> str:
    return _MISSING if number is None else f"{number:.3g}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dollars(amount: float | None) -> str:
    if amount is None:
        return _MISSING
    return f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return _MISSING
    if seconds < 90:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def spaced(name: str | None) -> str:
    return (name or "no reason given").replace("_", " ")
