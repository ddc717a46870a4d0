"""`rollmill show`: finds one rollout among those for training and those held out."""

from typing import Any

import duckdb

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.store.sources import open_source
from rollmill.pipeline.store.views import connect, interruptible
from rollmill.pipeline.text import shortened, storable
from rollmill.schemas.records import plain_messages

LIST_IDS = "SELECT rollout_id, score, turns, stop_reason FROM rollouts"

_IDS_IN_AN_ERROR = 5
_BOTH = "(FROM rollouts UNION ALL BY NAME FROM evals)"
_NEWEST = f"""
SELECT rollout_id FROM {_BOTH}
ORDER BY source = 'demonstration', removed, eval_id IS NOT NULL, status <> 'ok',
         eval_id LIKE '%-opponent', round DESC, group_seq DESC, sample_index, rollout_id
LIMIT 1
"""
# The end of an id comes before its middle, or sample 1 of a group could not be told from sample 10.
_MATCHES = f"""
SELECT min(rollout_id, {_IDS_IN_AN_ERROR}), count(*)
FROM (SELECT DISTINCT rollout_id FROM {_BOTH} WHERE contains(rollout_id, $part))
GROUP BY rollout_id = $part, ends_with(rollout_id, $part)
ORDER BY rollout_id = $part DESC, ends_with(rollout_id, $part) DESC
LIMIT 1
"""
_ROW = f"""
SELECT * EXCLUDE (prompt_token_ids, completion_token_ids, logprobs, loss_mask, teacher_logprobs)
FROM {_BOTH} WHERE rollout_id = $id
ORDER BY removed, created_at DESC
LIMIT 1
"""


def find_rollout(run: str, part: str | None) -> dict[str, Any]:
    """The one whose id has `part`, or else the newest. It has every column but those by token."""
    source = open_source(run)
    try:
        with connect(source) as connection, interruptible(connection):
            found = _newest(connection, run) if part is None else _matching(connection, run, part)
            [values] = connection.execute(_ROW, {"id": found}).fetchall()
            row = dict(zip((own[0] for own in connection.description), values, strict=True))
    except (duckdb.IOException, duckdb.InvalidInputException, duckdb.BinderException) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"Cannot read {run} as a run: {cause}") from error
    messages = row["messages"] and plain_messages(row["messages"])
    return row | {"messages": messages, "created_at": row["created_at"].isoformat()}


def _newest(connection: duckdb.DuckDBPyConnection, run: str) -> str:
    if not (found := connection.execute(_NEWEST).fetchone()):
        raise InputError(f"{run} has no finished rollout.")
    return str(found[0])


def _matching(connection: duckdb.DuckDBPyConnection, run: str, part: str) -> str:
    part = storable(part).strip()
    if not (found := connection.execute(_MATCHES, {"part": part}).fetchone()):
        raise InputError(
            f"{run} has no rollout with '{shortened(part, 100)}' in its id. Its ids are like "
            f"{_newest(connection, run)}; `rollmill query RUN '{LIST_IDS}'` lists them."
        )
    ids, count = found
    if count > 1:
        listed = ", ".join(ids) + ", …" * (count > len(ids))
        raise InputError(
            f"'{part}' is part of {count:,} rollouts' ids: {listed}. Give more of one."
        )
    return str(ids[0])
