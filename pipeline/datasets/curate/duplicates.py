"""Exact copies, of a row or of a whole group: the same plain prompt and the same text."""

from rollmill.pipeline.datasets.curate.ledger import Ledger
from rollmill.pipeline.recipe.schema import CurateSettings

_CONTENTS = """
CREATE TABLE IF NOT EXISTS contents AS
SELECT _place AS place, md5_number(prompt_hash || ' ' || completion) AS content
FROM rollouts WHERE completion IS NOT NULL
"""
# A sum does not depend on the order of the replies. The shift leaves it room.
_COPIED_GROUPS = """
SELECT place FROM standing SEMI JOIN (
    SELECT seq FROM (
        SELECT seq, sum((content >> 32)::HUGEINT) AS replies, count(*) FILTER (ok) AS scored
        FROM standing JOIN contents USING (place) GROUP BY seq
    )
    QUALIFY row_number() OVER (PARTITION BY replies ORDER BY scored DESC, seq) > 1
) USING (seq)
"""
_COPIED_ROWS = """
SELECT place FROM standing JOIN contents USING (place) WHERE ok
QUALIFY row_number() OVER (PARTITION BY content ORDER BY place) > 1
"""


def remove_copied_groups(ledger: Ledger, reason: str, settings: CurateSettings) -> None:
    ledger.database.execute(_CONTENTS)
    ledger.remove(reason, _COPIED_GROUPS)


def remove_exact_duplicates(ledger: Ledger, reason: str, settings: CurateSettings) -> None:
    ledger.database.execute(_CONTENTS)
    ledger.remove(reason, _COPIED_ROWS)
