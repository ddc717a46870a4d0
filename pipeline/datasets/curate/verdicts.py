"""Judges again each group that has lost rows, with the filter of the run that it came from."""

import itertools
from collections.abc import Iterator
from operator import itemgetter

import polars as pl

from rollmill.pipeline.curriculum.filter import judge_group
from rollmill.pipeline.datasets.curate.ledger import Ledger

_GROUPS_AT_ONCE = 1 << 15

_REST_OF_TOUCHED_GROUPS = """
SELECT seq, parent, score_kind, CASE WHEN ok THEN score END FROM standing
WHERE seq IN (SELECT seq FROM facts JOIN removals USING (place) WHERE reason IS NOT NULL)
ORDER BY seq
"""
# A group that was dropped for a reason that is not the filter's, such as staleness, stays dropped.
_OUTCOMES = """
CREATE OR REPLACE VIEW outcomes AS
SELECT
    place, seq, ok, prompt, env, level,
    removals.place IS NOT NULL AS removed,
    verdicts.seq IS NOT NULL AND ok AND (
        facts.kept OR facts.drop_reason IN ('too_easy', 'too_hard', 'no_signal', 'error')
    ) AS follows_verdict,
    CASE WHEN removed THEN coalesce(removals.reason, facts.drop_reason)
         WHEN follows_verdict THEN verdicts.reason
         ELSE facts.drop_reason
    END AS drop_reason,
    CASE WHEN removed THEN false
         WHEN follows_verdict THEN verdicts.reason IS NULL
         ELSE facts.kept
    END AS kept
FROM facts LEFT JOIN removals USING (place) LEFT JOIN verdicts USING (seq)
"""


def judge_again(ledger: Ledger) -> None:
    """Brings the view `outcomes`, each row as it would be stored now, up to date."""
    ledger.database.execute("CREATE OR REPLACE TABLE verdicts (seq BIGINT, reason VARCHAR)")
    schema = {"seq": pl.Int64, "reason": pl.String}
    verdicts = _verdicts(ledger)
    while some := list(itertools.islice(verdicts, _GROUPS_AT_ONCE)):
        ledger.append("verdicts", pl.DataFrame(some, schema, orient="row"))
    ledger.database.execute(_OUTCOMES)


def _verdicts(ledger: Ledger) -> Iterator[tuple[int, str | None]]:
    filters = [parent.filter for parent in ledger.parents]
    rows = (row for frame in ledger.stream(_REST_OF_TOUCHED_GROUPS) for row in frame.iter_rows())
    for seq, members in itertools.groupby(rows, itemgetter(0)):
        group = list(members)
        _, parent, score_kind, _ = group[0]
        scores = [row[3] for row in group if row[3] is not None]
        _, reason = judge_group(scores, len(group), score_kind, filters[parent])
        yield seq, reason
