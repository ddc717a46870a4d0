"""Curation's steps. To add one: a function, its entry in `STEPS`, and a field of `CurateSettings`.

A step marks rows with `db.remove(reason, SQL)`, as `remove_cut_off` does, or finds them in Python
with `db.texts` and `db.remove_ids`, as `remove_looping` does. database.py lists the tables.
`--set curate.NAME=VALUE` then works; a flag of its own is one field in flows/commands/curate.py.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from rollmill.pipeline.datasets.curate.best import keep_best, keep_shortest, remove_not_passed
from rollmill.pipeline.datasets.curate.conditions import remove_by_condition
from rollmill.pipeline.datasets.curate.database import CurationDatabase, refilter_groups
from rollmill.pipeline.datasets.curate.episodes import AFTER_PROMPT_SQL, IS_EPISODE_SQL
from rollmill.pipeline.datasets.curate.near_duplicates import remove_near_duplicates
from rollmill.pipeline.datasets.curate.ngrams import WORDS_AND_SIGNS, Words
from rollmill.pipeline.datasets.curate.overlap import remove_overlap
from rollmill.pipeline.datasets.curate.vote import remove_by_vote
from rollmill.pipeline.recipe.schema import CurateSettings
from rollmill.pipeline.store.sampled import CUT_OFF_AND_MADE_AGAIN, HAS_PASS_RATE, POLICY, SAMPLES

log = logging.getLogger(__name__)

_SHORT_MOVE_WORDS = 20

_TOKENS = "coalesce(completion_tokens, len(completion_token_ids))"
_CALLS = "coalesce([c.function.name || ' ' || c.function.arguments FOR c IN m.tool_calls], [])"
_CHARS_OF_REPLIES = f"""list_sum([
    length(concat(m.content, array_to_string({_CALLS}, '')))
    FOR m IN {AFTER_PROMPT_SQL} IF m.role = 'assistant'
])"""


# Removed rows were sampled too, so they count.
_PASS_RATE_OUT_OF_RANGE = f"""
WITH samples AS NOT MATERIALIZED (
    SELECT *, {POLICY} AS policy
    FROM rollouts JOIN (SELECT row_id AS _row_id, task FROM row_info) USING (_row_id)
)
SELECT _row_id FROM samples SEMI JOIN (
    SELECT task, policy, round(sum(score) / sum({SAMPLES}), 9) AS rate
    FROM samples WHERE {HAS_PASS_RATE} AND NOT {CUT_OFF_AND_MADE_AGAIN} GROUP BY ALL
    HAVING rate < round($low::DOUBLE, 9) OR rate > round($high::DOUBLE, 9)
) USING (task, policy)
WHERE source <> 'demonstration' AND score_kind <> 'relative'
"""


def remove_by_pass_rate(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    if db.count("SELECT count(*) FROM row_info WHERE score_kind = 'relative'"):
        log.warning("Groups that were judged in pairs have no pass rate, so they stay.")
    limits = {"low": settings.min_pass_rate, "high": settings.max_pass_rate}
    db.remove(reason, _PASS_RATE_OUT_OF_RANGE, limits)


# One that a limit ended after a plain reply is whole: a lost game, or a chat that could go on.
_ENDED_ON_CALL = """
SELECT _row_id FROM rollouts
WHERE stop_reason NOT IN ('done', 'error')
  AND len(list_filter(messages, lambda m: m.role = 'assistant')[-1].tool_calls) > 0
"""


def remove_cut_off(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    db.remove(reason, "SELECT _row_id FROM rollouts WHERE finish_reason = 'length'")
    if db.has_episodes:
        db.remove(reason, _ENDED_ON_CALL)


def remove_too_short(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    _remove_by_length(db, reason, "<", settings.min_reply_tokens, settings.min_reply_chars)


def remove_too_long(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    _remove_by_length(db, reason, ">", settings.max_reply_tokens, settings.max_reply_chars)


def _remove_by_length(
    db: CurationDatabase, reason: str, beyond: str, tokens: int | None, chars: int | None
) -> None:
    # A failed row is no short reply.
    rows = f"SELECT _row_id FROM rollouts WHERE (status = 'ok' OR {beyond == '>'})"
    if tokens:
        db.remove(reason, f"{rows} AND {_TOKENS} {beyond} {tokens}")
        uncounted = f"SELECT count(*) FROM rollouts WHERE status = 'ok' AND {_TOKENS} IS NULL"
        if count := db.count(uncounted):
            log.warning("%d replies have no count of tokens; limit their characters.", count)
    if chars:
        length = "length(completion)"
        if db.has_episodes:
            length = f"coalesce(if({IS_EPISODE_SQL}, {_CHARS_OF_REPLIES}, NULL), {length})"
        db.remove(reason, f"{rows} AND {length} {beyond} {chars}")


def remove_looping(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    def looping(rows: pl.DataFrame) -> pl.Series:
        size = settings.looping_words
        shares = (
            _loop_shares(rows, size)
            if db.has_episodes
            else repeated_share(rows["completion"], size)
        )
        return rows["row_id"].filter(shares > settings.looping_share)

    db.remove_ids(reason, map(looping, db.texts("Finding loops")))


def _loop_shares(rows: pl.DataFrame, size: int) -> pl.Series:
    """Of each row's worst reply, or else the share of its turns that repeat an earlier turn.

    Not by n-grams across turns: a program that is mended three times is mostly repeats.
    """
    turns = rows.select("row_id", "completion", "exchanges").explode("exchanges")
    turns = turns.unnest("exchanges").with_columns(reply=pl.coalesce("reply", "completion"))
    # A short move, such as "go north", may be made again as long as it leads somewhere new.
    is_long = pl.Series(Words.of(turns["reply"], WORDS_AND_SIGNS).counts >= _SHORT_MOVE_WORDS)
    is_repeat = ~pl.struct("row_id", "action", "observed").is_first_distinct()
    is_repeat |= ~pl.struct("row_id", "reply").is_first_distinct() & is_long
    turns = turns.with_columns(within=repeated_share(turns["reply"], size), across=is_repeat)
    share = pl.max_horizontal(pl.col("within").max(), pl.col("across").mean())
    return turns.group_by("row_id", maintain_order=True).agg(share=share)["share"]


def repeated_share(replies: pl.Series, size: int) -> pl.Series:
    """Of each reply's n-grams of words and signs, the share that it has had before."""
    [(texts, hashes)] = Words.of(replies, WORDS_AND_SIGNS).ngrams_of_sizes({size})
    is_new = pl.Series(hashes + texts.astype(np.uint64)).is_first_distinct().to_numpy()
    repeats = np.bincount(texts[~is_new], minlength=len(replies))
    return pl.Series(repeats / np.maximum(1, np.bincount(texts, minlength=len(replies))))


_CONTENTS = """
CREATE TABLE IF NOT EXISTS contents AS
SELECT _row_id AS row_id, md5_number(prompt_hash || ' ' || {text}) AS content
FROM rollouts WHERE completion IS NOT NULL
"""
# Without the calls' ids, which a server draws at random.
_WHOLE_TEXT = f"""if(
    {IS_EPISODE_SQL},
    concat(tools, to_json([(m.role, m.content, {_CALLS}) FOR m IN {AFTER_PROMPT_SQL}])),
    completion
)"""
# A sum does not depend on the order of the replies. The shift leaves it room.
_COPIED_GROUPS = """
SELECT row_id FROM remaining_rows SEMI JOIN (
    SELECT seq FROM (
        SELECT seq, sum((content >> 32)::HUGEINT) AS replies, count(*) FILTER (ok) AS scored
        FROM remaining_rows JOIN contents USING (row_id) GROUP BY seq
    )
    QUALIFY row_number() OVER (PARTITION BY replies ORDER BY scored DESC, seq) > 1
) USING (seq)
"""
_COPIED_ROWS = """
SELECT row_id FROM remaining_rows JOIN contents USING (row_id) WHERE ok
QUALIFY row_number() OVER (PARTITION BY content ORDER BY row_id) > 1
"""


def remove_copied_groups(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    """Groups with the same plain prompt and the same replies as an earlier one."""
    _hash_contents(db)
    db.remove(reason, _COPIED_GROUPS)


def remove_exact_duplicates(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    _hash_contents(db)
    db.remove(reason, _COPIED_ROWS)


def _hash_contents(db: CurationDatabase) -> None:
    db.connection.execute(_CONTENTS.format(text=_WHOLE_TEXT if db.has_episodes else "completion"))


_CANDIDATES = """
CREATE OR REPLACE TABLE candidates AS
SELECT seq, min(task) AS task, min(env) AS env, min(level) AS level, bool_or(kept) AS kept,
       md5_number(concat($seed, ' ', seq)) AS tie_break
FROM outcomes WHERE ok AND NOT removed GROUP BY seq
"""
_SURPLUS_GROUPS = """
SELECT row_id FROM remaining_rows SEMI JOIN (
    SELECT seq FROM candidates
    QUALIFY row_number() OVER (PARTITION BY task ORDER BY kept DESC, tie_break) > $limit
) USING (seq)
"""
# A group gives its best row, its worst, its second best and so on, so that its signal lasts.
_SURPLUS_ROWS = """
SELECT row_id FROM (
    SELECT row_id, seq, count(*) OVER (PARTITION BY seq) AS size,
           row_number() OVER (
               PARTITION BY seq ORDER BY score DESC, md5_number(concat($seed, ' ', row_id))
           ) AS rank
    FROM remaining_rows WHERE ok
) JOIN candidates USING (seq)
QUALIFY row_number() OVER (
    PARTITION BY task ORDER BY kept DESC, tie_break, least(2 * rank - 1, 2 * (size - rank + 1))
) > $limit
"""
# First the kept groups are evened out, for GRPO and DPO; then all, for SFT.
_SURPLUS_OF_CLASSES = """
SELECT row_id FROM remaining_rows SEMI JOIN (
    SELECT seq FROM candidates WHERE {among}
    QUALIFY row_number() OVER (PARTITION BY {columns} ORDER BY kept DESC, tie_break) > $ratio * (
        SELECT min(size) FROM (
            SELECT count(*) AS size FROM candidates WHERE {among} GROUP BY {columns}
        )
    ) + 1e-9
) USING (seq)
"""


def limit_per_task(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    if limit := settings.max_groups_per_task:
        _find_candidates(db, settings)
        db.remove(reason, _SURPLUS_GROUPS, {"limit": limit})
    if limit := settings.max_per_task:
        _find_candidates(db, settings)
        db.remove(reason, _SURPLUS_ROWS, {"limit": limit, "seed": str(settings.seed)})


def balance(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    columns = ", ".join(settings.balance)
    for among in ("kept", "true"):
        _find_candidates(db, settings)
        surplus = _SURPLUS_OF_CLASSES.format(among=among, columns=columns)
        db.remove(reason, surplus, {"ratio": settings.balance_ratio})


def _find_candidates(db: CurationDatabase, settings: CurateSettings) -> None:
    refilter_groups(db)
    db.connection.execute(_CANDIDATES, {"seed": str(settings.seed)})


class Step(NamedTuple):
    reason: str
    """The `drop_reason` of the rows that it removes."""
    apply: Callable[[CurationDatabase, str, CurateSettings], None]
    enabled_by: tuple[str, ...]
    """The settings that turn it on, when one differs from its default."""
    options: tuple[str, ...] = ()
    """The settings that only tune it."""


# In the order in which they run.
STEPS = (
    Step("condition", remove_by_condition, ("where",)),
    Step("pass_rate", remove_by_pass_rate, ("min_pass_rate", "max_pass_rate")),
    Step("eval_overlap", remove_overlap, ("overlap",), ("overlap_words",)),
    Step("cut_off", remove_cut_off, ("cut_off",)),
    Step("too_short", remove_too_short, ("min_reply_tokens", "min_reply_chars")),
    Step("too_long", remove_too_long, ("max_reply_tokens", "max_reply_chars")),
    Step("looping", remove_looping, ("looping",), ("looping_share", "looping_words")),
    Step("no_answer", remove_by_vote, ("majority_vote",), ("vote_as_math",)),
    Step("low_agreement", remove_by_vote, ("majority_vote",), ("min_agreement",)),
    Step("tied_vote", remove_by_vote, ("majority_vote",), ("vote_ties",)),
    Step("outvoted", remove_by_vote, ("majority_vote",)),
    Step("not_passed", remove_not_passed, ("majority_vote", "best_of_n", "shortest_correct")),
    # Before the duplicates, of which the first would stay and not the best.
    Step("not_best", keep_best, ("best_of_n",), ("top",)),
    Step("not_shortest", keep_shortest, ("shortest_correct",), ("top",)),
    Step("copied_group", remove_copied_groups, ("copied_groups",)),
    Step("duplicate", remove_exact_duplicates, ("exact_duplicates",)),
    Step("near_duplicate", remove_near_duplicates, ("near_duplicates",), ("similarity",)),
    # A new filter goes here, where the query `funnel` shows it. The last two choose among the rest.
    Step("task_limit", limit_per_task, ("max_groups_per_task", "max_per_task")),
    Step("balance", balance, ("balance",), ("balance_ratio",)),
)


def enabled_steps(settings: CurateSettings) -> list[Step]:
    changed = settings.model_dump(exclude_defaults=True)
    return [step for step in STEPS if any(name in changed for name in step.enabled_by)]
