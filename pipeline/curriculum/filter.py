"""Marks a group as kept or dropped. It reads `score`, never `reward`, and deletes nothing."""

from collections.abc import Sequence
from math import fsum

from rollmill.pipeline.recipe.fields import FilterSettings
from rollmill.schemas.records import Rollout


def mark_group(rows: Sequence[Rollout], settings: FilterSettings) -> None:
    scores = [row.score for row in rows if row.status == "ok" and row.score is not None]
    # A relative score says who won within the group, and nothing of how hard the task is.
    has_rate = bool(scores) and rows[0].score_kind != "relative"
    pass_rate = fsum(scores) / len(scores) if has_rate else None

    if len(scores) < 2:
        reason = "error" if len(scores) < len(rows) else "no_signal"
    elif pass_rate is not None and pass_rate > settings.max_pass_rate:
        reason = "too_easy"
    elif pass_rate is not None and pass_rate < settings.min_pass_rate:
        reason = "too_hard"
    elif min(scores) == max(scores):
        reason = "no_signal"
    else:
        reason = None

    for row in rows:
        row.pass_rate = pass_rate
        row.drop_reason = reason if row.status == "ok" else "error"
        row.kept = row.drop_reason is None


def mark_too_stale(rows: Sequence[Rollout], oldest_version: int) -> None:
    """The whole group goes, as its other rows' advantages would rest on the stale ones."""
    if any(row.kept and (row.version_start or 0) < oldest_version for row in rows):
        for row in rows:
            row.kept, row.drop_reason = False, row.drop_reason or "too_stale"
