"""Decides from a group's first answers whether the rest are worth sampling.

A group goes on if finishing it is a cheaper way to a kept group than starting another. That depends
on how pass rates are spread, which is learned from the first answers of recent groups.
"""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.recipe.schema import FilterSettings, Recipe, ScreenSettings

_GROUPS_REMEMBERED = 1024
_REPLAN_EVERY = 16
_IMAGINED_GROUPS = 8  # of Beta(0.5, 0.5), so that a few groups cannot make it very sure


@dataclass(frozen=True)
class ScreeningPlan:
    """It depends only on earlier groups, so a group's first answers are an unbiased sample."""

    looks: tuple[int, ...]
    """The numbers of answers after which a group may stop."""
    stops: frozenset[tuple[int, int]]
    """Answers and right answers at which it does."""
    finish_share: float

    def always_finishes(self, *group: object) -> bool:
        return stable_seed("finish", *group) < self.finish_share * 2**62

    def stops_at(self, scores: Sequence[float | None]) -> bool:
        """An error says nothing about the task, so its group is finished."""
        known = [score for score in scores if score is not None]
        return len(known) == len(scores) and (len(known), round(sum(known))) in self.stops

    def inclusion_probability(self, scores: Sequence[float | None]) -> float:
        """The chance that a group with these answers is finished."""
        prefixes = (scores[:count] for count in self.looks if count <= len(scores))
        return self.finish_share if any(map(self.stops_at, prefixes)) else 1.0

    def for_solved_task(self) -> "ScreeningPlan":
        """One answer shows whether it still is."""
        if not self.looks or (self.looks[0], self.looks[0]) not in self.stops:
            return self
        return replace(self, looks=tuple(sorted({1, *self.looks})), stops=self.stops | {(1, 1)})


class Screener:
    def __init__(self, settings: ScreenSettings, band: FilterSettings, group_size: int) -> None:
        self._settings, self._size = settings, group_size
        self.first = settings.first or max(2, group_size // 4)
        doubled = (self.first << times for times in itertools.count())
        self._looks = tuple(itertools.takewhile(lambda count: count < group_size, doubled))
        self._kept = frozenset(
            right
            for right in range(1, group_size)
            if band.min_pass_rate <= right / group_size <= band.max_pass_rate
        )
        self.window = _GROUPS_REMEMBERED
        self._recent: deque[int] = deque(maxlen=self.window)
        self._news = 0
        self.plan = self._best_plan()

    def observe(self, rights: Iterable[int]) -> None:
        """Of each group, how many of its first answers were right."""
        for right in rights:
            self._recent.append(right)
            self._news += 1
        if self._news >= max(_REPLAN_EVERY, len(self._recent) // 8):
            self.plan, self._news = self._best_plan(), 0

    def _best_plan(self) -> ScreeningPlan:
        """Dinkelbach's method: the best stops at a price for a kept group give a better price."""
        price, stops = 1e9, frozenset[tuple[int, int]]()
        prior = self._fitted_prior()
        for _ in range(20):
            stops, answers, kept = self._stops_at_price(price, prior)
            if not kept or answers / kept >= price * (1 - 1e-9):
                break
            price = answers / kept
        return ScreeningPlan(self._looks, stops, self._settings.finish_share)

    def _stops_at_price(
        self, price: float, prior: tuple[float, float]
    ) -> tuple[frozenset[tuple[int, int]], float, float]:
        """With the answers that a group then costs, and its chance of being kept."""
        stops = set()
        after = [(0.0, float(right in self._kept)) for right in range(self._size + 1)]
        for count, later in reversed(list(itertools.pairwise([0, *self._looks, self._size]))):
            here = []
            for right in range(count + 1):
                chances = _beta_binomial(later - count, prior[0] + right, prior[1] + count - right)
                ends = list(zip(chances, after[right:], strict=False))
                answers = later - count + sum(chance * end[0] for chance, end in ends)
                kept = sum(chance * end[1] for chance, end in ends)
                if count and kept * price < answers:
                    stops.add((count, right))
                    answers = kept = 0.0
                here.append((answers, kept))
            after = here
        return frozenset(stops), *after[0]

    def _fitted_prior(self) -> tuple[float, float]:
        """A beta distribution of pass rates, by its moments."""
        count, seen = self.first, Counter(self._recent)
        weights = [seen[k] + _IMAGINED_GROUPS * w for k, w in enumerate(_at_first(count))]
        mean = sum(w * k for k, w in enumerate(weights)) / sum(weights) / count
        pairs = sum(w * k * (k - 1) for k, w in enumerate(weights)) / sum(weights)
        correlation = (pairs / (count * (count - 1)) - mean**2) / (mean * (1 - mean))
        strength = 1 / min(max(correlation, 0.01), 0.999) - 1
        return mean * strength, (1 - mean) * strength


def screener_for(recipe: Recipe, score_kind: str) -> Screener | None:
    if not recipe.screen.enabled:
        return None
    if score_kind != "binary":
        raise InputError(
            f"--screen needs answers that are right or wrong, and the scores of {recipe.env.name} "
            f"are {score_kind}."
        )
    if recipe.filter.keep != "signal":
        raise InputError(
            "--screen looks for groups whose scores differ, and filter.keep is "
            f"`{recipe.filter.keep}`: leave it out, or set filter.keep=signal."
        )
    screener = Screener(recipe.screen, recipe.filter, recipe.sampling.group_size)
    if screener.first >= recipe.sampling.group_size:
        raise InputError(
            f"--screen looks at {screener.first} answers first, so it needs larger groups than "
            f"{recipe.sampling.group_size}."
        )
    return screener


@cache
def _at_first(count: int) -> list[float]:
    return _beta_binomial(count, 0.5, 0.5)


def _beta_binomial(count: int, a: float, b: float) -> list[float]:
    def log_beta(x: float, y: float) -> float:
        return math.lgamma(x) + math.lgamma(y) - math.lgamma(x + y)

    return [
        math.exp(math.log(math.comb(count, k)) + log_beta(a + k, b + count - k) - log_beta(a, b))
        for k in range(count + 1)
    ]
