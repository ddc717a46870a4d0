"""What a section of the page is made of. page/charts.js turns a chart into Plotly's terms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from rollmill.pipeline.datasets.report.database import Row

_MOST_POINTS = 400
_MOST_ROWS = 30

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
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left_out: int = 0
    text_columns: Sequence[int] = ()


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    summary: str
    charts: Sequence[Chart] = field(default_factory=list)
    tables: Sequence[Table] = field(default_factory=list)


def series(name: str, rows: Sequence[Row], x: str, y: str, **looks: Any) -> Series:
    """Neighbouring points are averaged where there are more than a chart can show."""
    points = [(row[x], row[y]) for row in rows if row[y] is not None and math.isfinite(row[y])]
    span = math.ceil(len(points) / _MOST_POINTS) or 1
    spans = [points[start : start + span] for start in range(0, len(points), span)]
    means = [round(fmean(value for _, value in part), 6) for part in spans]
    return Series(name, [part[0][0] for part in spans], means, **looks)


def table(
    title: str, rows: Sequence[Row], *columns: tuple[str, str, Callable[[Any], str]]
) -> Table:
    """A column is a heading, a key and its wording. Of many rows, the last are shown."""
    cells = [[show(row[key]) for _, key, show in columns] for row in rows[-_MOST_ROWS:]]
    texts = [
        place
        for place, (_, key, _) in enumerate(columns)
        if any(isinstance(row[key], str) for row in rows[-_MOST_ROWS:])
    ]
    return Table(title, [column[0] for column in columns], cells, len(rows) - len(cells), texts)
