"""Marks a group as kept or dropped. It reads `score`, never `reward`, and deletes nothing."""

from collections.abc import Sequence
from math import fsum

from rollmill.pipeline.recipe.schema import FilterSettings
from rollmill.schemas.records import Rollout


def mark_group(rows: Sequence[Rollout], settings: FilterSettings) -> None:
    scores = [row.score for row in rows if row.status == "ok" and row.score is not None]
    pass_rate, reason = judge_group(scores, len(rows), rows[0].score_kind, settings)
    if any(row.drop_reason == "screened_out" for row in rows):  # too short for any filter to keep
        reason = "screened_out"
    for row in rows:
        row.pass_rate = pass_rate
        row.drop_reason = reason if row.status == "ok" else "error"
        row.kept = row.drop_reason is None


def mark_without_removed(rows: Sequence[Rollout], settings: FilterSettings) -> str:
    """Rows that curation removed keep their reason, and the group is judged without them.

    Its pass rate counts them, as does the outcome that is returned: `kept`, or a drop reason.
    """
    whole = [row.with_columns({}) for row in rows]
    mark_group(whole, settings)
    if rest := [row for row in rows if not row.removed]:
        mark_group(rest, settings)
    for row in rows:
        row.pass_rate = whole[0].pass_rate
    return next((row.drop_reason or "kept" for row in whole if row.status == "ok"), "error")


def judge_group(
    scores: Sequence[float], size: int, score_kind: str, settings: FilterSettings
) -> tuple[float | None, str | None]:
    """The pass rate, and any reason to drop the group. `size` also counts rows with no score."""
    # A relative score says who won within the group, and nothing of how hard the task is.
    pass_rate = fsum(scores) / len(scores) if scores and score_kind != "relative" else None
    if len(scores) < 2:
        return pass_rate, "error" if len(scores) < size else "no_signal"
    if pass_rate is not None and pass_rate > settings.max_pass_rate:
        return pass_rate, "too_easy"
    if pass_rate is not None and pass_rate < settings.min_pass_rate:
        return pass_rate, "too_hard"
    return pass_rate, "no_signal" if min(scores) == max(scores) else None


def mark_too_stale(rows: Sequence[Rollout], oldest_version: int) -> None:
    """The whole group goes, as its other rows' advantages would rest on the stale ones."""
    if any(row.kept and (row.version_start or 0) < oldest_version for row in rows):
        for row in rows:
            row.kept, row.drop_reason = False, row.drop_reason or "too_stale"
