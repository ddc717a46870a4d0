"""The steps that are a condition on a row's own columns."""

import logging

import duckdb

from rollmill.pipeline.datasets.curate.ledger import Ledger
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.schema import CurateSettings
from rollmill.pipeline.store.sampled import HAS_PASS_RATE, POLICY, SAMPLES

log = logging.getLogger(__name__)

_TOKENS = "coalesce(completion_tokens, len(completion_token_ids))"
# Removed rows were sampled too, so they count.
_OUTSIDE_BAND = f"""
SELECT _place FROM (SELECT *, {POLICY} AS policy FROM rollouts) SEMI JOIN (
    SELECT prompt_hash, {POLICY} AS policy, round(sum(score) / sum({SAMPLES}), 9) AS rate
    FROM rollouts WHERE {HAS_PASS_RATE} GROUP BY ALL
    HAVING rate < round($low::DOUBLE, 9) OR rate > round($high::DOUBLE, 9)
) USING (prompt_hash, policy)
WHERE source <> 'demonstration' AND score_kind <> 'relative'
"""


def check(ledger: Ledger, condition: str) -> duckdb.DuckDBPyRelation:
    """Each row's place, and whether the condition holds. Nothing is read yet."""
    wanted = "must be one SQL expression that is true or false, as after WHERE"
    try:
        holds = duckdb.SQLExpression(condition).alias("holds")
    except duckdb.Error as error:
        raise InputError(f"The condition {condition!r} {wanted}. {error}") from error
    try:
        rows = ledger.database.view("rollouts").select(duckdb.ColumnExpression("_place"), holds)
    except duckdb.Error as error:
        raise InputError(f"The condition {condition!r} failed: {error}") from error
    if (kinds := [str(kind) for kind in rows.types[1:]]) != ["BOOLEAN"]:
        given = kinds[0] if len(kinds) == 1 else "several columns"
        raise InputError(f"The condition {condition!r} {wanted}, and it gives {given}.")
    return rows


def remove_by_condition(ledger: Ledger, reason: str, settings: CurateSettings) -> None:
    for condition in settings.where:
        check(ledger, condition).create_view("tested")
        try:
            ledger.remove(reason, "SELECT _place FROM tested WHERE holds IS NOT TRUE")
        except duckdb.Error as error:
            raise InputError(f"The condition {condition!r} failed: {error}") from error


def remove_outside_band(ledger: Ledger, reason: str, settings: CurateSettings) -> None:
    if ledger.count("SELECT count(*) FROM facts WHERE score_kind = 'relative'"):
        log.warning("Groups that were judged in pairs have no pass rate, so the band leaves them.")
    band = {"low": settings.min_pass_rate, "high": settings.max_pass_rate}
    ledger.remove(reason, _OUTSIDE_BAND, band)


def remove_cut_off(ledger: Ledger, reason: str, settings: CurateSettings) -> None:
    ledger.remove(reason, "SELECT _place FROM rollouts WHERE finish_reason = 'length'")


def remove_too_long(ledger: Ledger, reason: str, settings: CurateSettings) -> None:
    if most := settings.max_reply_tokens:
        ledger.remove(reason, f"SELECT _place FROM rollouts WHERE {_TOKENS} > {most}")
        uncounted = f"SELECT count(*) FROM rollouts WHERE status = 'ok' AND {_TOKENS} IS NULL"
        if count := ledger.count(uncounted):
            log.warning("%d replies have no count of tokens; --max-reply-chars limits them.", count)
    if most := settings.max_reply_chars:
        ledger.remove(reason, f"SELECT _place FROM rollouts WHERE length(completion) > {most}")
