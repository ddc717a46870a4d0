"""`rollmill compare`: pairs the tasks of two runs, and compares their scores or their answers."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import duckdb
import polars as pl

from rollmill.pipeline.datasets.answers import ANSWER_COLUMNS, answer_of, normalized_value
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.recipe.files import Tree, lookup
from rollmill.pipeline.statistics import paired_interval, wilson_interval
from rollmill.pipeline.store.sampled import (
    CUT_OFF_AND_MADE_AGAIN,
    UNPUBLISHED_TASK,
    connect_sampled,
)
from rollmill.pipeline.store.sources import RunSource
from rollmill.pipeline.store.upgrades import with_upgraded_judge
from rollmill.pipeline.store.views import interruptible

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096
_ROWS = {
    "rollouts": f"""
        SELECT * FROM rollouts
        WHERE source <> 'demonstration' AND NOT removed AND NOT {CUT_OFF_AND_MADE_AGAIN}""",
    "evals": """
        SELECT * FROM evals WHERE eval_id = (
            SELECT eval_id FROM evals WHERE eval_id NOT LIKE '%-opponent'
            ORDER BY version_start DESC, created_at DESC LIMIT 1
        )""",
}
# Ways to know a task again, the strictest first. A file's row is the same under another prompt.
_KEYS = {"task": "task_hash", "row of the file": "row_hash", "prompt": "prompt_hash"}
_TASKS = """
WITH own AS (
    SELECT task_hash, min(prompt_hash) AS prompt_hash,
           min(coalesce(row_number, task_index)) AS place,
           count(score) FILTER (score_kind <> 'relative') AS scored,
           sum(score) FILTER (score_kind <> 'relative') AS total,
           arg_max(rollout_id, (score, rollout_id)) AS best,
           arg_min(rollout_id, (score, rollout_id)) AS worst
    FROM compared GROUP BY task_hash
), contents AS (
    SELECT task_hash, min(md5(columns)) AS content FROM tasks GROUP BY task_hash
)
SELECT own.*, content || ' ' || row_number() OVER (
    PARTITION BY content ORDER BY place, task_hash
) AS row_hash
FROM own LEFT JOIN contents USING (task_hash)
"""
_EXAMPLES = f"""
SELECT rollout_id, task_id, task_prompt[-1].content AS prompt, {", ".join(ANSWER_COLUMNS)}
FROM compared WHERE rollout_id IN (SELECT unnest($ids::VARCHAR[]))
"""
_ANSWERS = {"task_hash": pl.String, "part": pl.String, "answer": pl.Int64, "id": pl.String}


@dataclass
class _Side:
    source: RunSource
    database: duckdb.DuckDBPyConnection
    table: str = "rollouts"

    def has(self, table: str) -> bool:
        return bool(self.database.sql(f"{_ROWS[table]} LIMIT 1").fetchall())

    def select(self, table: str) -> None:
        if not self.has(table):
            raise InputError(f"{self.source.path} has no {table} to compare.")
        self.table = table
        self.database.execute(
            f"CREATE VIEW compared AS FROM ({_ROWS[table]}) "
            f"WHERE status = 'ok' AND task_hash <> '{UNPUBLISHED_TASK}'"
        )

    @cached_property
    def tasks(self) -> pl.DataFrame:
        return pl.DataFrame(self.database.sql(_TASKS).pl())

    def described(self, paired: int, key: str) -> Tree:
        policies = "SELECT DISTINCT version_start FROM compared WHERE version_start >= 0 ORDER BY 1"
        return {
            "path": str(self.source.path),
            "table": self.table,
            "versions": [version for (version,) in self.database.sql(policies).fetchall()],
            "unpaired": self.tasks[key].drop_nulls().n_unique() - paired,
        }

    def scores(self, key: str) -> pl.DataFrame:
        return (
            self.tasks.filter(pl.col("scored") > 0)
            .group_by(key=key)
            .agg(
                pl.col("place", "best", "worst").min(),
                score=pl.col("total").sum() / pl.col("scored").sum(),
            )
        )

    def answers(self, key: str) -> pl.DataFrame:
        """For each task and part of a reply, the hashes of its commonest answers."""
        texts = f"SELECT task_hash, rollout_id, {', '.join(ANSWER_COLUMNS)} FROM compared"
        batches = self.database.sql(f"{texts} WHERE completion IS NOT NULL")
        frames = [
            pl.DataFrame(list(_hashed(batch.to_pylist())), _ANSWERS, orient="row")
            for batch in batches.to_arrow_reader(_ROWS_AT_ONCE)
        ]
        return (
            pl.concat([pl.DataFrame(schema=_ANSWERS), *frames])
            .join(self.tasks.select("task_hash", "place", key=key), on="task_hash")
            .group_by("key", "part", "answer")
            .agg(pl.col("place", "id").min(), votes=pl.len())
            .filter(pl.col("votes") == pl.col("votes").max().over("key", "part"))
            .group_by("key", "part")
            .agg("answer", pl.col("place", "id").min())
        )

    def examples(self, ids: pl.Series) -> list[Tree]:
        rows = self.database.sql(_EXAMPLES, params={"ids": ids.to_list()}).pl().to_dicts()
        by_id = {row["rollout_id"]: row for row in rows}
        return [by_id[own] for own in ids]


def compare(first: RunSource, second: RunSource, table: str | None, shown: int) -> Tree:
    """The figures. A difference is the second run's less the first's."""
    try:
        with ExitStack() as cleanup:
            a, b = (
                _Side(own, cleanup.enter_context(connect_sampled(own))) for own in (first, second)
            )
            are_evaluated = a.has("evals") and b.has("evals")
            for side in (a, b):
                cleanup.enter_context(interruptible(side.database))
                only_evals = side.has("evals") and not side.has("rollouts")
                side.select(table or ("evals" if are_evaluated or only_evals else "rollouts"))
            return _compare(a, b, shown)
    except duckdb.Error as error:
        raise InputError(f"Cannot read the runs: {error}") from error


def _compare(a: _Side, b: _Side, shown: int) -> Tree:
    common = {
        name: len(a.tasks.select(key).unique().join(b.tasks.select(key), on=key, how="semi"))
        for name, key in _KEYS.items()
    }
    if not common[paired_by := max(common, key=common.__getitem__)]:
        raise InputError(
            f"The runs have no task in common: {len(a.tasks):,} and {len(b.tasks):,} are answered. "
            "Run both on one file, or with the same --seed and --level."
        )
    key = _KEYS[paired_by]
    scores = a.scores(key).join(b.scores(key), on="key", suffix="_b")
    figures = _by_score(a, b, scores, shown) if len(scores) else _by_answer(a, b, key, shown)
    sides = {name: own.described(figures["tasks"], key) for name, own in {"a": a, "b": b}.items()}
    return {**sides, "paired_by": paired_by, **figures}


def _scorer_of(description: Tree) -> list[object]:
    judge = lookup(with_upgraded_judge(description["recipe"]), "judge") or {}
    return [description.get("code_hashes"), judge.get("model"), judge.get("verdict")]


def _by_score(a: _Side, b: _Side, scores: pl.DataFrame, shown: int) -> Tree:
    if _scorer_of(a.source.description()) != _scorer_of(b.source.description()):
        log.warning("The runs' environments, rewards or judges differ, and so may their scores.")
    change = pl.col("change")
    scores = scores.with_columns(change=(pl.col("score_b") - pl.col("score")).round(12))
    (low, high), p_value = paired_interval(scores["change"].to_list())
    most = scores.filter(change != 0).sort(-change.abs(), "place", "key").head(shown)
    # The two rollouts that show the change best.
    most = most.with_columns(
        id=pl.when(change > 0).then("worst").otherwise("best"),
        id_b=pl.when(change > 0).then("best_b").otherwise("worst_b"),
    )
    changed = [
        _pair(one, other) | {"a": own["score"], "b": own["score_b"], "change": own["change"]}
        for own, one, other in _with_examples(a, b, most)
    ]
    return {
        "compared": "scores",
        "tasks": len(scores),
        "score_a": scores["score"].mean(),
        "score_b": scores["score_b"].mean(),
        "difference": scores["change"].mean(),
        "low": low,
        "high": high,
        "p_value": p_value,
        "verdict": "better" if low > 0 else "worse" if high < 0 else "not distinguishable",
        "better": len(scores.filter(change > 0)),
        "worse": len(scores.filter(change < 0)),
        "changed": changed,
    }


def _by_answer(a: _Side, b: _Side, key: str, shown: int) -> Tree:
    """A task differs where none of its commonest answers in one run is among the other's."""
    pairs = a.answers(key).join(b.answers(key), on=["key", "part"], suffix="_b")
    if len(fields := pairs.filter(pl.col("part").str.starts_with("fields."))):
        pairs = fields
    if not len(pairs):
        raise InputError("No task has a whole reply in both runs.")
    pairs = pairs.with_columns(
        differs=pl.col("answer").list.set_intersection("answer_b").list.len() == 0
    )
    # Free text nearly always differs, so the parts that seldom do come first.
    pairs = pairs.with_columns(share=pl.col("differs").mean().over("part")).sort("share", "part")
    parts = pairs.group_by("part", maintain_order=True).agg(
        tasks=pl.len(), differ=pl.col("differs").sum(), share=pl.col("share").first()
    )
    differing = pairs.filter("differs").sort("share", "part", "place", "key")
    differing = differing.unique("key", keep="first", maintain_order=True)
    changed = [
        _pair(one, other)
        | {"part": own["part"], "a": _parts(one)[own["part"]], "b": _parts(other)[own["part"]]}
        for own, one, other in _with_examples(a, b, differing.head(shown))
    ]
    return {
        "compared": "answers",
        "tasks": pairs["key"].n_unique(),
        "differ": len(differing),
        "parts": [
            own
            | dict(zip(("low", "high"), wilson_interval(own["share"], own["tasks"]), strict=True))
            for own in parts.to_dicts()
        ],
        "changed": changed,
    }


def _with_examples(a: _Side, b: _Side, pairs: pl.DataFrame) -> Iterator[tuple[Tree, Tree, Tree]]:
    return zip(pairs.to_dicts(), a.examples(pairs["id"]), b.examples(pairs["id_b"]), strict=True)


def _pair(one: Tree, other: Tree) -> Tree:
    ids = {"rollout_a": one["rollout_id"], "rollout_b": other["rollout_id"]}
    return {"task_id": one["task_id"], "prompt": one["prompt"], **ids}


def _parts(row: Tree) -> dict[str, Any]:
    """A field that is null is an answer too."""
    texts = {part: own for part in ("answer", "reply") if (own := answer_of(row, part)) is not None}
    fields = answer_of(row, "fields") or {}
    return texts | {f"fields.{name}": value for name, value in fields.items()}


def _hashed(rows: list[Tree]) -> Iterator[tuple[str, str, int, str]]:
    for row in rows:
        for part, value in _parts(row).items():
            yield row["task_hash"], part, stable_seed(normalized_value(value)), row["rollout_id"]
