"""Which prompts are for validation. A prompt's side is the same in every run and format."""

import polars as pl

from rollmill.pipeline.envs.splits import split_of


def is_held_out(prompt_hashes: pl.Series, share: float) -> pl.Series:
    if not share:
        return pl.repeat(False, len(prompt_hashes), eager=True)
    # The prefix matters: the bare hash already took an environment's evaluation tasks away.
    held_out = [
        name for name in prompt_hashes.unique() if split_of(f"validation {name}", share) == "eval"
    ]
    return prompt_hashes.is_in(held_out)
