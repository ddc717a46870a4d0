"""What a run's rounds came to so far, in the few figures that its warnings go by."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import polars as pl

from rollmill.pipeline.durable import read_json
from rollmill.pipeline.models.policy import PROBE_FILE
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.policies import saved_policies
from rollmill.pipeline.store.sources import scan_table
from rollmill.pipeline.training.job import StepMetrics
from rollmill.pipeline.training.selection import REPLIES

_LEAST_GROUPS = 8
# One group's entropy says more of its task than of the policy.
_ROLLOUTS_FOR_ENTROPY = 32

_SAMPLED = (pl.col("status") == "ok") & (pl.col("source") == "sampled")


class Change(NamedTuple):
    before: float
    after: float
    z: float
    """The change in standard errors."""


class LearningRates(NamedTuple):
    peak: float
    usual: float
    """GRPO's default for this model and these weights. No warning advises a higher one."""

    @property
    def gentler(self) -> str:
        return f"train.learning_rate={min(self.peak / 3, self.usual):.1g}"


@dataclass(frozen=True)
class History:
    groups: pl.DataFrame
    """A row for each sampled group, as `groups_in` makes them."""
    policies: list[dict[str, Any]]
    """The records of those that were trained, without a warm start."""
    rates: LearningRates

    @property
    def rounds(self) -> list[int]:
        return self.groups["round"].unique().sort().to_list()

    def of(self, rounds: Iterable[int]) -> pl.DataFrame:
        return self.groups.filter(pl.col("round").is_in(list(rounds)))

    def entropies(self) -> dict[int, float]:
        """By round, that of the policy which began its training."""
        found = {own["round"]: first_entropy(own["steps"]) for own in self.policies}
        return {number: value for number, value in found.items() if value is not None}


class HistoryReader:
    """Reads each round's rows once, and none of their text."""

    def __init__(self, folder: RunFolder, first_round: int, rates: LearningRates) -> None:
        self._folder, self._first, self._rates = folder, first_round, rates
        self._groups: dict[int, pl.DataFrame] = {}

    def until(self, last: int) -> History:
        """That round must be closed."""
        numbers = range(self._first, last + 1)
        for number in numbers:
            if number not in self._groups:
                self._groups[number] = groups_in(self._folder.parts("rollouts", number))
        tables = [self._groups[number] for number in numbers] or [groups_in([])]
        policies = [own for own in saved_policies(self._folder) if own["round"] in numbers]
        return History(pl.concat(tables), policies, self._rates)


def groups_in(files: Sequence[Path]) -> pl.DataFrame:
    cut_off, is_relative = pl.col("finish_reason") == "length", pl.col("score_kind") == "relative"
    has_lost = pl.when(is_relative).then(pl.col("score") <= 0).otherwise(pl.col("score") < 0.5)
    groups = scan_table("rollouts", files).filter(_SAMPLED).group_by("group_seq")
    return groups.agg(
        pl.col("round", "level", "drop_reason").first(),
        # A group's relative scores add up to 0, whatever the policy.
        pl.when(~is_relative).then(pl.col("score", "reward")).mean(),
        version=pl.col("version_start").min(),
        kept=pl.col("kept").any(),
        differs=pl.col("score").n_unique() > 1,
        cut_off=cut_off.fill_null(False).mean(),
        cut_off_and_lost=(cut_off & has_lost).fill_null(False).mean(),
    ).collect()


def share_of_one_reply(files: Sequence[Path]) -> float:
    """Of the groups, those whose rollouts are all the same text."""
    rows = scan_table("rollouts", files).filter(_SAMPLED).select("group_seq", text=REPLIES.hash())
    groups = rows.group_by("group_seq").agg(same=pl.col("text").n_unique() == 1)
    return float(groups.select(pl.col("same").mean()).collect(engine="streaming").item() or 0)


def mean(groups: pl.DataFrame, column: str) -> float | None:
    value: float | None = groups.select(pl.col(column).mean()).item()
    return value


def change(
    before: pl.DataFrame, after: pl.DataFrame, column: str, *, by_level: bool = True
) -> Change | None:
    """In a column's mean over groups. None if too few can be compared.

    The ladder changes what a score means, so each level is compared with itself, and has the same
    weight on both sides.
    """
    level = pl.col("level").fill_null(0) if by_level else pl.col("round") * 0
    value = pl.col(column)
    old, new = (
        own.drop_nulls(column)
        .group_by(level.alias("level"))
        .agg(n=pl.len(), mean=value.mean(), squares=((value - value.mean()) ** 2).sum())
        for own in (before, after)
    )
    both = old.join(new, on="level", suffix="_after")
    counts = both["n"].cast(float), both["n_after"].cast(float)
    if min(own.sum() for own in counts) < _LEAST_GROUPS:
        return None
    weights = counts[0] * counts[1] / (counts[0] + counts[1])
    total = float(weights.sum())
    first, second = (float(weights.dot(both[name]) or 0) / total for name in ("mean", "mean_after"))
    freedom = max(1.0, float((counts[0] + counts[1] - 2).sum()))
    variance = float((both["squares"] + both["squares_after"]).sum()) / freedom
    return Change(first, second, (second - first) / math.sqrt(max(variance, 1e-12) / total))


def first_entropy(steps: Iterable[StepMetrics]) -> float | None:
    """A token's mean, over as many of these updates as hold enough rollouts."""
    taken: list[StepMetrics] = []
    for step in steps:
        taken.append(step)
        if sum(own["rollouts"] for own in taken) >= _ROLLOUTS_FOR_ENTROPY:
            return fmean([own["entropy"] for own in taken], [own["tokens"] or 1 for own in taken])
    return None


def probe_shift(folder: RunFolder, before: int, after: int) -> float | None:
    """How far a fixed text's log-probabilities moved between two versions: a token's mean, in nats.

    The trainer has scored that text with each policy, so this costs nothing. None if a probe is
    missing, or the two were computed differently.
    """
    old, new = (folder.policy(version) / PROBE_FILE for version in (before, after))
    if not new.exists() or (folder.policy(before).exists() and not old.exists()):
        return None
    ours = read_json(new)
    theirs = read_json(old) if old.exists() else ours | {"logprobs": ours["base_logprobs"]}
    if any(ours[name] != theirs[name] for name in ("device", "dtype", "token_ids")):
        return None
    return fmean(abs(a - b) for a, b in zip(ours["logprobs"], theirs["logprobs"], strict=True))
