"""The section on the tokens, seconds and dollars of each kind of work."""

from collections.abc import Callable, Iterable
from typing import Any

from rollmill.pipeline.datasets.report.database import QueryRow, ReportDatabase
from rollmill.pipeline.datasets.report.elements import PageSection, dollars, duration, table, whole


def cost(database: ReportDatabase) -> PageSection | None:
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
        prompts = "each turn's prompt" if database.episodes() else "a group's prompt once"
        sentences.append(f"{tokens:,} tokens in all, counting {prompts}.")
    sampled = _tokens_of(row for row in rows if row["work"] == "Sampling")
    if sampled and (kept := database.outcomes().get("kept")):
        sentences.append(f"Sampling took {whole(sampled / kept)} for each kept group.")
    if (spent := total_dollars(database)) is not None:
        sentences.append(f"The requests that have a price cost {dollars(spent)}.")
    return PageSection("cost", "Cost", " ".join(sentences), tables=[table("By work", rows, *known)])


def total_tokens(database: ReportDatabase) -> int:
    return _tokens_of(database.rows("costs"))


def total_dollars(database: ReportDatabase) -> float | None:
    priced = [row["dollars"] for row in database.rows("costs") if row["dollars"] is not None]
    return sum(priced) if priced else None


def _tokens_of(rows: Iterable[QueryRow]) -> int:
    return sum(row[kind] or 0 for row in rows for kind in ("prompt_tokens", "completion_tokens"))
