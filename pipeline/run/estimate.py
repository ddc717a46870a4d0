"""Projects a run's hours, cost and share kept from a few sampled groups."""

import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.rollouts.group import UNANSWERED
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.coverage import Target
from rollmill.pipeline.statistics import wilson_interval
from rollmill.pipeline.store.views import connect

_GROUPS = f"""
WITH prices AS (
    SELECT unnest($roles::VARCHAR[]) AS role, unnest($prices::DOUBLE[][]) AS price
), judged AS (
    SELECT group_id, sum(prompt_tokens + completion_tokens) AS tokens, max(latency_s) AS seconds,
           sum(coalesce(prompt_tokens * price[1] + completion_tokens * price[2], cost_usd))
               AS dollars
    FROM judgements LEFT JOIN prices USING (role) GROUP BY group_id
), sampled AS (
    SELECT group_id, bool_or(kept) AS kept, max(latency_s) AS seconds,
           if(max(turns) > 1, sum(prompt_tokens), max(prompt_tokens)) AS asked,
           asked + sum(completion_tokens) AS tokens,
           coalesce(asked * any_value(price[1]) + sum(completion_tokens * price[2]), sum(cost_usd))
               AS dollars
    FROM rollouts LEFT JOIN prices ON role = 'policy'
    GROUP BY group_id HAVING bool_or(status NOT IN {UNANSWERED})
)
SELECT kept, coalesce(sampled.tokens, 0) + coalesce(judged.tokens, 0),
       coalesce(sampled.dollars, 0) + coalesce(judged.dollars, 0),
       coalesce(sampled.seconds, 0) + coalesce(judged.seconds, 0)
FROM sampled LEFT JOIN judged USING (group_id)
"""
_OF_EPISODES = """
SELECT avg(turns), avg(seconds) FROM (
    SELECT sum(turns) AS turns, sum(latency_s) AS seconds FROM rollouts GROUP BY group_id
)
"""
_SAMPLING_SECONDS = "SELECT sum(value) FROM metrics WHERE stage = 'generate' AND name = 'seconds'"


class Range(NamedTuple):
    likely: float
    low: float
    high: float

    def times(self, other: "Range | float") -> "Range":
        factors = other if isinstance(other, Range) else (other,) * 3
        return Range(*(a * b for a, b in zip(self, factors, strict=True)))


@dataclass(frozen=True)
class Projection:
    sampled_groups: int
    share_kept: Range
    groups: Range
    kept_groups: Range
    tokens: Range
    hours: Range | None
    """None with batches, whose time only the provider knows."""
    dollars: Range | None
    """None without prices."""


def project(
    context: RunContext, target: Target, rounds: int, batched: Collection[str] = ()
) -> Projection:
    """Ranges multiply their parts' 95% intervals, so they are somewhat wider than 95%.

    The roles in `batched` count at their batch prices, whatever their sample cost.
    """
    prices = {
        role: [price.input / 1e6, price.output / 1e6]
        for role in batched
        if (price := context.engines.by_role[role].settings.price_in_batch)
    }
    by_role = {"roles": list(prices), "prices": list(prices.values())}
    with connect(context.folder) as database:
        groups = database.execute(_GROUPS, by_role).fetchall()
        [(took_s,)] = database.execute(_SAMPLING_SECONDS).fetchall()
    if len(groups) < 2:
        raise RollmillError("Fewer than two groups were answered, which says too little.")
    kept, tokens, dollars, seconds = zip(*groups, strict=True)
    mean = statistics.fmean(kept)
    share = Range(mean, *wilson_interval(mean, len(kept)))
    needed = Range(*[target.groups] * 3)
    kept_groups = share.times(target.groups)
    if keep := target.keep:
        shares = (share.likely, share.high, share.low)
        needed = Range(
            *(min(target.groups, keep / own) if own else target.groups for own in shares)
        )
        kept_groups = Range(*(min(keep, own) for own in kept_groups))
    total, recipe = needed.times(rounds), context.recipe

    hours = _round_hours(needed, _mean(seconds), took_s, len(kept), context).times(rounds)
    spent = context.budget.spent()
    # Rows cannot show that a prompt was sent several times, and the run's total does.
    for_tokens = _mean(tokens) if sum(tokens) else Range(1, 1, 1)
    for_tokens = for_tokens.times(spent.tokens / len(kept) / for_tokens.likely)
    by_token, by_hour = total.times(_mean(dollars)), hours.times(recipe.budget.dollars_per_hour)
    engines = context.engines.by_role.values()
    is_priced = recipe.budget.dollars_per_hour or any(own.settings.price for own in engines)
    return Projection(
        len(kept),
        share,
        total,
        kept_groups.times(rounds),
        total.times(for_tokens),
        None if batched else hours,
        Range(*map(sum, zip(by_token, by_hour, strict=True))) if is_priced else None,
    )


def _round_hours(
    groups: Range, latency_s: Range, took_s: float | None, sampled: int, context: RunContext
) -> Range:
    """At best a server is as quick with all slots full; at worst it was already at its limit."""
    policy = context.recipe.policy
    requests, replies, slots = 1.0, context.recipe.sampling.group_size, 1.0
    if not context.env.is_single_turn:  # each turn is a request
        with connect(context.folder) as database:
            [(requests, seconds)] = database.execute(_OF_EPISODES).fetchall()
        replies, slots = requests, seconds / latency_s.likely
    best = latency_s.low * slots / policy.requests_in_flight
    worst = max(best, (took_s or latency_s.high) / sampled * latency_s.high / latency_s.likely)
    floor = 60 * requests / policy.requests_per_minute if policy.requests_per_minute else 0
    if policy.tokens_per_minute:
        counted, sampling = context.budget.spent().tokens / sampled, context.recipe.sampling
        if policy.traits.is_api:  # a provider counts the longest replies
            counted = max(counted, replies * sampling.max_tokens)
        floor = max(floor, 60 * counted / policy.tokens_per_minute)
    best, worst = max(best, floor), max(worst, floor)
    # A model in this process gains little from a fuller batch.
    likely = worst * latency_s.likely / latency_s.high
    if not policy.traits.in_process:
        likely = math.sqrt(best * worst)
    seconds = groups.times(Range(max(best, likely), best, worst))
    return Range(*(max(pair) / 3600 for pair in zip(seconds, latency_s, strict=True)))


def _mean(values: tuple[float, ...]) -> Range:
    mean, count = statistics.fmean(values), len(values)
    t = 1.96 + 2.4 / (count - 1) + 8.4 / (count - 1) ** 3  # Student's, within 7%
    half = t * statistics.stdev(map(float, values)) / math.sqrt(count)
    return Range(mean, max(0.0, mean - half), mean + half)
