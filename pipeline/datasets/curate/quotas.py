"""The steps that choose among good rows: the limits per task, and the balance."""

from rollmill.pipeline.datasets.curate.ledger import Ledger
from rollmill.pipeline.datasets.curate.verdicts import judge_again
from rollmill.pipeline.recipe.schema import CurateSettings

_CANDIDATES = """
CREATE OR REPLACE TABLE candidates AS
SELECT seq, min(prompt) AS prompt, min(env) AS env, min(level) AS level, bool_or(kept) AS kept,
       md5_number(concat($seed, ' ', seq)) AS lot
FROM outcomes WHERE ok AND NOT removed GROUP BY seq
"""
_SURPLUS_GROUPS = """
SELECT place FROM standing SEMI JOIN (
    SELECT seq FROM candidates
    QUALIFY row_number() OVER (PARTITION BY prompt ORDER BY kept DESC, lot) > $most
) USING (seq)
"""
# A group gives its best row, its worst, its second best and so on, so that its signal lasts.
_SURPLUS_ROWS = """
SELECT place FROM (
    SELECT place, seq, count(*) OVER (PARTITION BY seq) AS size,
           row_number() OVER (
               PARTITION BY seq ORDER BY score DESC, md5_number(concat($seed, ' ', place))
           ) AS rank
    FROM standing WHERE ok
) JOIN candidates USING (seq)
QUALIFY row_number() OVER (
    PARTITION BY prompt ORDER BY kept DESC, lot, least(2 * rank - 1, 2 * (size - rank + 1))
) > $most
"""
# First the kept groups are evened out, for GRPO and DPO; then all, for SFT.
_SURPLUS_OF_CLASSES = """
SELECT place FROM standing SEMI JOIN (
    SELECT seq FROM candidates WHERE {among}
    QUALIFY row_number() OVER (PARTITION BY {columns} ORDER BY kept DESC, lot) > $ratio * (
        SELECT min(size) FROM (
            SELECT count(*) AS size FROM candidates WHERE {among} GROUP BY {columns}
        )
    ) + 1e-9
) USING (seq)
"""


def limit_per_task(ledger: Ledger, reason: str, settings: CurateSettings) -> None:
    if most := settings.max_groups_per_task:
        _find_candidates(ledger, settings)
        ledger.remove(reason, _SURPLUS_GROUPS, {"most": most})
    if most := settings.max_per_task:
        _find_candidates(ledger, settings)
        ledger.remove(reason, _SURPLUS_ROWS, {"most": most, "seed": str(settings.seed)})


def balance(ledger: Ledger, reason: str, settings: CurateSettings) -> None:
    columns = ", ".join(settings.balance)
    for among in ("kept", "true"):
        _find_candidates(ledger, settings)
        surplus = _SURPLUS_OF_CLASSES.format(among=among, columns=columns)
        ledger.remove(reason, surplus, {"ratio": settings.balance_ratio})


def _find_candidates(ledger: Ledger, settings: CurateSettings) -> None:
    judge_again(ledger)
    ledger.database.execute(_CANDIDATES, {"seed": str(settings.seed)})
