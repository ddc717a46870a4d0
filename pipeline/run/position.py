"""Where a run stands, read from its stored groups alone."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import duckdb

from rollmill.pipeline.curriculum.ladder import Ladder
from rollmill.pipeline.rollouts.group import UNANSWERED
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import has_unsealed_rows
from rollmill.pipeline.store.views import connect

AGE_NOTE = "age/"
"""With a task index, the journal's key for a version that none of its group's tokens is below."""

_GROUPS = f"""
CREATE TEMP TABLE stored AS
SELECT group_seq, any_value(task_index) AS task_index, any_value(round) AS round,
       any_value(level) AS level, any_value(ladder_level) AS ladder_level,
       {{pass_rate}} AS pass_rate, bool_or(kept) AS kept,
       bool_and({{retried}}) AS worth_retrying,
       bool_or(status NOT IN {UNANSWERED}) AND NOT worth_retrying AS answered,
       coalesce(try_cast(regexp_extract(any_value(group_id), 'r([0-9]+)$', 1) AS INT), 0) AS try
FROM rollouts GROUP BY group_seq
"""
_COUNTS = """
SELECT round, count(*) FILTER (answered), count(*) FILTER (kept) FROM stored GROUP BY round
"""
_GAPS = """
SELECT range, coalesce(max(try) + 1, 0) FROM range(?) LEFT JOIN stored ON task_index = range
GROUP BY range HAVING coalesce(bool_and(worth_retrying), true) ORDER BY range
"""
_SINCE_LAST_MOVE = """
SELECT pass_rate FROM stored
WHERE level = $level AND ladder_level = $level AND pass_rate IS NOT NULL
  AND group_seq > (SELECT coalesce(max(group_seq), -1) FROM stored WHERE ladder_level <> $level)
ORDER BY group_seq DESC LIMIT $window
"""


class Counts(NamedTuple):
    answered: int = 0
    kept: int = 0


@dataclass
class Position:
    groups: defaultdict[int, Counts]
    """By round."""
    next_seq: int
    free: Iterator[tuple[int, int]]
    """Task indices without a stored answer, lowest first, each with its count of failed tries."""


def run_position(
    folder: RunFolder,
    ladder: Ladder | None = None,
    first: int | None = None,
    retried: str = "status = 'request_failed'",
) -> Position:
    """Also puts the ladder where the stored groups, or their `first` answers, left it.

    A group whose rows all meet the condition `retried` leaves its task free.
    """
    if not folder.parts("rollouts") and not has_unsealed_rows(folder.journal):
        return Position(defaultdict(Counts), 0, zip(itertools.count(), itertools.repeat(0)))
    with connect(folder) as database:
        of_first = f"avg(score) FILTER (sample_index < {first})"
        pass_rate = of_first if first else "any_value(pass_rate)"
        database.execute(_GROUPS.format(pass_rate=pass_rate, retried=retried))
        if ladder is not None:
            _restore(ladder, database)
        return _position(database)


def _position(database: duckdb.DuckDBPyConnection) -> Position:
    counts = {number: Counts(*own) for number, *own in database.execute(_COUNTS).fetchall()}
    [(next_seq, next_index)] = database.execute(
        "SELECT coalesce(max(group_seq) + 1, 0), coalesce(max(task_index) + 1, 0) FROM stored"
    ).fetchall()
    gaps = database.execute(_GAPS, [next_index]).fetchall()
    beyond = ((index, 0) for index in itertools.count(next_index))
    return Position(
        defaultdict(Counts, counts),
        next_seq,
        itertools.chain(gaps, beyond),
    )


def _restore(ladder: Ladder, database: duckdb.DuckDBPyConnection) -> None:
    [(level,)] = database.execute("SELECT arg_max(ladder_level, group_seq) FROM stored").fetchall()
    if level is not None:
        latest = database.execute(_SINCE_LAST_MOVE, {"level": level, "window": ladder.window})
        ladder.restore(level, [pass_rate for (pass_rate,) in reversed(latest.fetchall())])
