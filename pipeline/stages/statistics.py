"""Figures about stored rows, for metrics and summaries."""

import math

import polars as pl

from rollmill.pipeline.envs.base import Environment

_Z_95 = 1.959964


def reply_statistics(rows: pl.LazyFrame, env: Environment) -> dict[str, float]:
    scored = pl.col("status") == "ok"
    fault = pl.col("format_error").filter(scored)
    common = rows.select(
        error_rate=(~scored).mean(),
        think_format_error_rate=fault.eq_missing("think").mean(),
        answer_format_error_rate=(~fault.is_in(["think", "cut_off"])).fill_null(False).mean(),
        cut_off_rate=pl.col("finish_reason").filter(scored).eq_missing("length").mean(),
        mean_completion_tokens=pl.col("completion_tokens").mean(),
    )
    figures = common.collect(engine="streaming").row(0, named=True)
    figures |= env.statistics(rows.filter(pl.col("sample_index") == 0))
    return {name: value for name, value in figures.items() if value is not None}


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """95%. Unlike the normal one, it stays inside 0 to 1 and is not empty at either end."""
    spread = _Z_95**2 / count
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return max(0.0, centre - half), min(1.0, centre + half)


def mean_with_margin(values: pl.Series) -> tuple[float, float | None]:
    """The mean, and half the width of its 95% interval."""
    mean, deviation = values.mean(), values.std()
    assert isinstance(mean, float)
    if not isinstance(deviation, float):
        return mean, None
    return mean, _Z_95 * deviation / math.sqrt(len(values))
