"""Best-of-n and shortest-correct: the few rows of each task that are worth imitating."""

import logging

import polars as pl

from rollmill.pipeline.datasets.curate.database import CurationDatabase
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.schema import CurateSettings
from rollmill.pipeline.store.views import quoted
from rollmill.pipeline.training.selection import CHOSEN, REPLIES

log = logging.getLogger(__name__)

_UNSCORED = "SELECT count(*) FROM remaining_rows WHERE ok AND score IS NULL"
# Tokens compare only where one model counted them all.
_RANKED = """
SELECT row_id FROM (
    SELECT *, if(
        count(tokens) OVER own = count(*) OVER own AND min(model) OVER own = max(model) OVER own,
        tokens, characters
    ) AS length
    FROM remaining_rows JOIN passed USING (row_id) WINDOW own AS (PARTITION BY own_task)
)
QUALIFY row_number() OVER (
    PARTITION BY own_task ORDER BY {order}, md5_number(concat($seed, ' ', row_id))
) > $top
"""
_WITHOUT_A_PASS = """
SELECT count(DISTINCT own_task) FROM row_info JOIN removals USING (row_id)
ANTI JOIN (FROM remaining_rows WHERE ok) AS others USING (own_task) WHERE reason = {reason}
"""
_PASSED = """
CREATE TABLE passed (row_id BIGINT, reward DOUBLE, model VARCHAR, tokens BIGINT, characters BIGINT)
"""


def remove_not_passed(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    """By SFT's own conditions, so that no task's winner is a row that SFT then leaves out."""
    if not settings.majority_vote and (unscored := db.count(_UNSCORED)):
        raise InputError(
            f"{unscored:,} rollouts are unscored, so none is known to be best or correct. Add "
            "--majority-vote, score them with `rollmill rescore`, or take any with --max-per-task."
        )
    measures = {
        "model": pl.col("model").fill_null(""),
        "tokens": pl.col("completion_tokens"),
        "characters": REPLIES.str.len_chars(),
    }
    read = {name for own in (CHOSEN["sft"], *measures.values()) for name in own.meta.root_names()}
    db.connection.execute(_PASSED)
    for rows in db.frames("Ranking", sorted({"reward", *read})):
        db.append("passed", rows.filter(CHOSEN["sft"]).select("row_id", "reward", **measures))
    db.remove(reason, "SELECT row_id FROM remaining_rows ANTI JOIN passed USING (row_id) WHERE ok")
    db.keeps_passed = True
    if lost := db.count(_WITHOUT_A_PASS.format(reason=quoted(reason))):
        log.info("%s tasks have no reply that passed, so none of theirs stays.", f"{lost:,}")


def keep_best(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    then = "length" if settings.shortest_correct else "reward DESC"
    _keep_first(db, reason, settings, f"score DESC, {then}")


def keep_shortest(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    _keep_first(db, reason, settings, "length, characters, score DESC")


def _keep_first(db: CurationDatabase, reason: str, settings: CurateSettings, order: str) -> None:
    rules = {"seed": str(settings.seed), "top": settings.top}
    db.remove(reason, _RANKED.format(order=order), rules)
