"""Which letters were asked for, and in how long texts."""

import math

import polars as pl

_METADATA = pl.Struct({"text": pl.String, "letters": pl.List(pl.String)})


def task_statistics(groups: pl.LazyFrame) -> dict[str, float]:
    generated = pl.col("metadata").str.contains(r'^\{"text": "[a-z]+", "letters": \[')
    tasks = groups.filter(generated).select(
        pl.col("metadata").str.json_decode(_METADATA).struct.unnest()
    )
    tasks = tasks.drop_nulls()
    asked = tasks.select("letters").explode("letters").group_by("letters").len().collect()
    if asked.is_empty():  # tasks from a file don't name their text and letters
        return {}
    length = pl.col("text").str.len_chars()
    sizes = tasks.select(
        letters_per_task=pl.col("letters").list.len().mean(),
        text_length_min=length.min(),
        text_length_mean=length.mean(),
        text_length_max=length.max(),
    )
    counts = sorted(asked["len"])
    shares = [count / sum(counts) for count in counts]
    return {
        "distinct_letters": len(counts),
        "letter_entropy_bits": sum(share * math.log2(1 / share) for share in shares),
        **sizes.collect().row(0, named=True),
    }
