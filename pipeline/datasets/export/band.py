"""The filter's verdict on each task, over all of one policy's samples of it."""

from collections.abc import Sequence

import polars as pl

from rollmill.pipeline.errors import as_input_error
from rollmill.pipeline.recipe.schema import FilterSettings
from rollmill.pipeline.store.sampled import HAS_PASS_RATE, OUTCOME, POLICY, SAMPLES, connect_sampled
from rollmill.pipeline.store.sources import RunSource

COLUMNS = ("prompt_hash", "policy_id", "model")
TASK_AND_POLICY = pl.concat_str("prompt_hash", pl.coalesce("policy_id", "model", pl.lit(""))).hash()

_TASKS = f"""
SELECT prompt_hash, {POLICY} AS policy_id, '' AS model, {OUTCOME} AS outcome,
       count(DISTINCT hash(group_id)) FILTER (rated) AS groups,
       sum(score) FILTER (rated) AS passed, (sum({SAMPLES}) FILTER (rated))::DOUBLE AS samples,
       min(score) FILTER (rated) AS worst, max(score) FILTER (rated) AS best
FROM (SELECT *, {HAS_PASS_RATE} AS rated FROM sampled)
GROUP BY prompt_hash, {POLICY}
"""


def task_outcomes(sources: Sequence[RunSource]) -> pl.DataFrame:
    """`kept` or a drop reason, as `outcome`, by `source` (its place) and `key`."""
    tasks = pl.concat(_tasks(source, number) for number, source in enumerate(sources))
    rate = (pl.col("passed").sum() / pl.col("samples").sum()).over("key").round(9)
    is_pooled = (pl.col("groups").sum().over("key") > 1) & pl.col("low").is_not_null()
    outcome = (
        pl.when(~is_pooled)
        .then("outcome")
        .when(rate > pl.col("high").round(9))
        .then(pl.lit("too_easy"))
        .when(rate < pl.col("low").round(9))
        .then(pl.lit("too_hard"))
        .when((pl.col("worst").min() == pl.col("best").max()).over("key"))
        .then(pl.lit("no_signal"))
        .otherwise(pl.lit("kept"))
    )
    return tasks.select("source", "key", outcome=outcome.cast(pl.Categorical))


def _tasks(source: RunSource, number: int) -> pl.DataFrame:
    low = high = None  # bare Parquet files do not state their band
    with as_input_error(f"Cannot read {source.path} as a run"):
        if (stated := source.description()["recipe"].get("filter")) is not None:
            band = FilterSettings.model_validate(stated)
            low, high = band.min_pass_rate, band.max_pass_rate
        with connect_sampled(source) as connection:
            tasks: pl.DataFrame = connection.sql(_TASKS).pl()
    return tasks.with_columns(
        key=TASK_AND_POLICY,
        source=pl.lit(number, pl.UInt32),
        low=pl.lit(low, pl.Float64),
        high=pl.lit(high, pl.Float64),
    ).drop(COLUMNS)
