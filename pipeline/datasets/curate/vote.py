"""Majority vote: a task's samples stand in for its gold answer."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import polars as pl

from rollmill.pipeline.datasets.answers import ANSWER_COLUMNS, answer_of, normalized_value
from rollmill.pipeline.datasets.curate.database import CurationDatabase
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.recipe.schema import CurateSettings
from rollmill.pipeline.scoring.math.pool import NoVerdictError
from rollmill.pipeline.scoring.math.verifier import MathVerifier
from rollmill.pipeline.text import json_column

log = logging.getLogger(__name__)

_TASKS_AT_ONCE = 256

# A row that was removed for its length, or as a duplicate, still says what the model thinks.
# A group that was all cut off does not: `generate` samples it again under a higher limit.
_BALLOTS = """
CREATE TABLE ballots AS
SELECT row_id, own_task AS task, answer
FROM answers JOIN row_info USING (row_id) LEFT JOIN removals USING (row_id)
WHERE ok AND NOT is_demonstration
  AND coalesce(removals.reason, row_info.drop_reason) IS DISTINCT FROM 'condition'
QUALIFY bool_or(is_whole) OVER (PARTITION BY seq)
"""
_DISPUTED = """
CREATE TABLE disputed AS
SELECT min(first) AS first, list(answer ORDER BY votes DESC, length(answer), answer) AS answers
FROM (
    SELECT task, answer, count(*) AS votes, min(row_id) AS first
    FROM ballots WHERE answer IS NOT NULL GROUP BY ALL
)
GROUP BY task HAVING count(*) > 1
"""
_COUNT_TOGETHER = """
UPDATE ballots SET answer = equal.counts_as
FROM (SELECT own_task AS task, aliases.* FROM aliases JOIN row_info ON row_id = first) AS equal
WHERE ballots.task = equal.task AND ballots.answer = equal.answer
"""
# A sample without an answer counts against agreement. One that failed does not.
_VOTES = """
CREATE TABLE votes AS
WITH counts AS (
    SELECT task, answer, count(answer) AS votes, sum(count(*)) OVER (PARTITION BY task) AS voters
    FROM ballots GROUP BY task, answer
), tally AS (
    SELECT *, max(votes) OVER own AS most,
           count(*) OVER (PARTITION BY task, votes) AS equals,
           row_number() OVER (own ORDER BY votes DESC, md5(concat($seed, task, answer))) AS place
    FROM counts WHERE answer IS NOT NULL WINDOW own AS (PARTITION BY task)
)
SELECT row_id, task, votes = most AND equals > 1 AS is_tied, CASE
    WHEN answer IS NULL THEN 'no_answer'
    WHEN most < 2 OR round(most / voters, 9) < round($least::DOUBLE, 9) THEN 'low_agreement'
    WHEN votes < most THEN 'outvoted'
    WHEN equals > 1 AND ($ties = 'remove' OR ($ties = 'random' AND place > 1)) THEN 'tied_vote'
END AS reason
FROM ballots LEFT JOIN tally USING (task, answer)
"""
_TIES_THAT_STAY = "SELECT count(DISTINCT task) FROM votes WHERE is_tied AND reason IS NULL"


def remove_by_vote(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    """One vote gives four steps their rows."""
    if not db.count("SELECT count(*) FROM duckdb_tables() WHERE table_name = 'votes'"):
        _vote(db, settings)
    db.remove(reason, "SELECT row_id FROM votes WHERE reason = $reason")


def _vote(db: CurationDatabase, settings: CurateSettings) -> None:
    on = str(settings.majority_vote)
    as_math = on == "answer" if settings.vote_as_math is None else settings.vote_as_math
    db.connection.execute("CREATE TABLE answers (row_id BIGINT, is_whole BOOL, answer VARCHAR)")
    for rows in db.frames("Reading answers", ANSWER_COLUMNS):
        rows = rows.filter(pl.col("completion").is_not_null())
        answers = [_ballot(answer_of(row, on), as_math) for row in rows.iter_rows(named=True)]
        is_whole = pl.col("finish_reason").ne_missing("length")
        db.append("answers", rows.select("row_id", is_whole, pl.Series(answers, dtype=pl.String)))
    db.connection.execute(_BALLOTS)
    _refuse_empty_vote(db, on)
    if as_math:
        try:
            _count_equal_answers_together(db)
        except NoVerdictError as error:
            raise RollmillError(f"The vote could not compare two answers: {error}") from error
    rules = {"seed": str(settings.seed), "least": settings.min_agreement}
    db.connection.execute(_VOTES, rules | {"ties": settings.vote_ties})
    if tied := db.count(_TIES_THAT_STAY):
        log.warning("%s tasks stay though their vote was tied.", f"{tied:,}")


def _ballot(answer: Any, as_math: bool) -> str | None:
    """Text that is the same for the same answer. A hash, unless the verifier has to read it."""
    if answer is None or (plain := normalized_value(answer)) == "":
        return None
    if as_math:
        return answer.strip() if isinstance(answer, str) else json_column(plain)
    return stable_hash(plain)


def _refuse_empty_vote(db: CurationDatabase, on: str) -> None:
    if not db.count("SELECT count(*) FROM ballots"):
        return
    if not db.count("SELECT count(*) - count(DISTINCT task) FROM ballots"):
        raise InputError(
            "A vote needs several samples of a task, and each task has one. Generate with "
            "--group-size 5, or name several runs of the same tasks."
        )
    if not db.count("SELECT count(answer) FROM ballots"):
        fields = [f"fields.{name}" for name in db.json_keys("rollouts", "fields")]
        others = [name for name in (*fields, "answer", "reply") if name != on]
        what = "a boxed or stated answer" if on == "answer" else f"a value for {on}"
        raise InputError(f"No whole reply has {what}. Vote on one of: {', '.join(others)}.")


def _count_equal_answers_together(db: CurationDatabase) -> None:
    db.connection.execute(_DISPUTED)
    db.connection.execute("CREATE TABLE aliases (first BIGINT, answer VARCHAR, counts_as VARCHAR)")
    total, done = db.count("SELECT count(*) FROM disputed"), 0
    with (
        ThreadPoolExecutor(os.cpu_count(), "vote") as threads,
        closing(MathVerifier()) as verifier,
        Progress("Comparing answers", total, "tasks") as progress,
    ):
        for frame in db.stream("FROM disputed"):
            for tasks in frame.iter_slices(_TASKS_AT_ONCE):
                found = threads.map(lambda own: [*_aliases(verifier, *own)], tasks.iter_rows())
                aliases = [alias for own in found for alias in own]
                db.append("aliases", pl.DataFrame(aliases, orient="row"))
                progress.update(done := done + len(tasks))
    db.connection.execute(_COUNT_TOGETHER)


def _aliases(
    verifier: MathVerifier, first: int, answers: list[str]
) -> Iterator[tuple[int, str, str]]:
    """Equality is not transitive (5 cm, 5, 5 m), so each joins the commonest that it equals."""
    distinct: list[str] = []
    for answer in answers:
        for other in distinct:
            if normalized_value(answer) == normalized_value(other) or verifier.are_equal(
                other, answer
            ):
                yield first, answer, other
                break
        else:
            distinct.append(answer)
