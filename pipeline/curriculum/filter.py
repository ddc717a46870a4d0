"""Marks a group as kept or dropped. It reads `score`, never `reward`, and deletes nothing."""

from collections.abc import Callable, Sequence
from math import fsum
from typing import NamedTuple

from rollmill.pipeline.recipe.schema import FilterSettings
from rollmill.schemas.records import Rollout

NOT_IN_FILE = "not_in_file"
"""The `drop_reason` of a group whose row was edited or removed."""


class FilterColumns(NamedTuple):
    """What a filter may read of a rollout. `curate` reads these again where a group loses rows."""

    status: str
    score: float | None
    score_kind: str
    correct: bool | None
    format_error: str | None
    finish_reason: str | None
    completion_tokens: int | None


class ScoredGroup(NamedTuple):
    rollouts: Sequence[Rollout | FilterColumns]
    """Those with a score, of which there are two or more."""
    scores: Sequence[float]
    pass_rate: float | None
    """None for relative scores, which say who won and not how hard the task is."""


class GroupFilter(NamedTuple):
    drops: Callable[[ScoredGroup, FilterSettings], bool]
    advice: str
    """For a user who has lost most groups to it."""


# By `drop_reason`. A group gets the first that applies.
GROUP_FILTERS = {
    "too_easy": GroupFilter(
        lambda group, limits: (
            group.pass_rate is not None and group.pass_rate > limits.max_pass_rate
        ),
        "Give harder tasks or a higher --level, or `rescore` with a higher filter.max_pass_rate.",
    ),
    "too_hard": GroupFilter(
        lambda group, limits: (
            group.pass_rate is not None and group.pass_rate < limits.min_pass_rate
        ),
        "Give easier tasks or a lower --level, begin with a warm start, or `rescore` with a lower "
        "filter.min_pass_rate.",
    ),
    "no_signal": GroupFilter(
        lambda group, _: min(group.scores) == max(group.scores),
        "The answers of a group score alike. Raise --group-size or sampling.temperature.",
    ),
}


def filter_group(
    rollouts: Sequence[Rollout | FilterColumns], settings: FilterSettings
) -> tuple[float | None, str | None]:
    """The pass rate, and any reason to drop the group."""
    scored = [own for own in rollouts if own.status == "ok" and own.score is not None]
    scores = [own.score for own in scored if own.score is not None]
    has_pass_rate = scores and rollouts[0].score_kind != "relative"
    group = ScoredGroup(scored, scores, fsum(scores) / len(scores) if has_pass_rate else None)
    if settings.keep != "signal":
        return group.pass_rate, None
    if len(scored) < 2:
        return group.pass_rate, "error" if len(scored) < len(rollouts) else "no_signal"
    reasons = (reason for reason, own in GROUP_FILTERS.items() if own.drops(group, settings))
    return group.pass_rate, next(reasons, None)


def mark_group(rows: Sequence[Rollout], settings: FilterSettings) -> None:
    pass_rate, reason = filter_group(rows, settings)
    if any(row.drop_reason == "screened_out" for row in rows):  # too short for any filter to keep
        reason = "screened_out"
    for row in rows:
        row.pass_rate = pass_rate
        row.drop_reason = reason if row.status == "ok" else "error"
        if settings.keep == "passed":
            row.drop_reason = row.drop_reason or why_not_passed(row)
        row.kept = row.drop_reason is None


def why_not_passed(row: Rollout | FilterColumns) -> str | None:
    if row.finish_reason == "length":
        return "cut_off"
    if row.correct is not None or row.score is None:
        return "not_passed" if row.correct is False else None
    passed = row.score > 0 if row.score_kind == "relative" else row.score >= 0.5
    return None if passed else "not_passed"


def mark_without_removed(rows: Sequence[Rollout], settings: FilterSettings) -> str:
    """Rows that curation removed keep their reason, and the group is judged without them.

    Its pass rate counts them, as does the outcome that is returned: `kept`, a drop reason, or
    `passed` where each row has its own.
    """
    whole = [row.with_columns({}) for row in rows]
    mark_group(whole, settings)
    if rest := [row for row in rows if not row.removed]:
        mark_group(rest, settings)
    for row in rows:
        row.pass_rate = whole[0].pass_rate
    if settings.keep == "passed":
        return "passed"
    return next((row.drop_reason or "kept" for row in whole if row.status == "ok"), "error")


def mark_too_stale(rows: Sequence[Rollout], oldest_version: int) -> None:
    """Only a group with no token that is fresh enough. In others, the trainer masks the stale."""
    versions = [row.version_end or 0 for row in rows if row.kept]
    if versions and max(versions) < oldest_version:
        for row in rows:
            row.kept, row.drop_reason = False, row.drop_reason or "too_stale"
