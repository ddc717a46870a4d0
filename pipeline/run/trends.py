"""The ways in which training goes wrong over rounds. Each check gives its warning's text, or None.

A round is a small sample, so a change must be both large and well beyond its noise.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import polars as pl

from rollmill.pipeline.evaluation.figures import compare
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.run.history import (
    Change,
    History,
    LearningRates,
    change,
    first_entropy,
    mean,
)
from rollmill.pipeline.training.job import StepMetrics

UPDATES_FOR_ENTROPY = 16
_WINDOW = 3  # rounds
_LEAST_GROUPS = 24
_LEARNT = 0.8  # a mean score, as for the ladder's next level
_SURE = 3.5  # standard errors: the checks look again after every round
_LIKELY = 2.0

# Of `probe_shift`, over a whole run. docs/benchmarks.md has those of real runs.
_LEAST_SHIFT, _GOOD_SHIFT = 0.03, 0.15


def hardly_moves(
    history: History, recipe: Recipe, shift: float | None, rounds_left: int | None
) -> str | None:
    """`shift` is since training began, so a decayed rate cannot lower it.

    `rounds_left` is None for `rollmill train`.
    """
    settings = recipe.train
    rates = [step["learning_rate"] for own in history.policies for step in own["steps"]]
    is_early = len(rates) < 4 if rounds_left is None else len(history.policies) < 2
    if shift is None or is_early or _is_learning(history):
        return None
    rounds, peak = max(1, len(history.rounds)), history.rates.peak
    to_come = (rounds_left or 0) * len(rates) / rounds * peak
    at_end = shift * (1 + to_come / sum(rates))
    # In 16 bits, rounding alone gives a shift, which would pass for a pace.
    is_well_on = len(rates) >= 20 and to_come <= 3 * sum(rates)
    if (shift if is_well_on else at_end) >= _LEAST_SHIFT:
        return None
    factor = min(30, max(3, _GOOD_SHIFT / max(at_end, 1e-9)))
    rate = min(peak * factor, history.rates.usual)
    advice = []
    if rate >= 1.5 * peak:
        advice.append(f"train.learning_rate={rate:.1g}")
        factor *= peak / rate
    if factor >= 2:
        name, now = (
            ("train.epochs", settings.epochs) if rounds_left is None else ("rounds", recipe.rounds)
        )
        advice.append(f"{name}={round(now * min(factor, 4))}")
    pace = f", on course for {at_end:.2g} at the end" * (bool(rounds_left) and not is_well_on)
    return (
        f"The policy hardly moves: {len(rates):,} updates have changed a token's log-probability "
        f"by {shift:.2g}{pace}. A large gain takes about 0.1. Try {' and '.join(advice)}."
    )


def crashed(history: History, recipe: Recipe) -> str | None:
    """The score, or the entropy with nothing to show for it, after the latest training."""
    if len(history.rounds) < 2 or not history.policies:
        return None
    *earlier, last = history.rounds
    before, after = history.of(earlier[-_WINDOW:]), history.of([last])
    score = change(before, after, "score")
    if score is None or mean(after, "version") == mean(before, "version"):
        return None
    sound = _version(max(before.partition_by("round"), key=lambda own: mean(own, "score") or 0))
    # A pass that skips the solved tasks scores less by design.
    has_fallen = score.after < 0.6 * score.before and not recipe.curriculum.retire_solved
    if has_fallen and score.before - score.after >= 0.15 and score.z <= -_SURE:
        what = f"the mean score fell from {score.before:.0%} to {score.after:.0%} in round {last}"
        return _unstable(what, history.rates.gentler, sound)
    entropies = history.entropies()
    old, new = entropies.get(earlier[-1], 0), entropies.get(last, math.inf)
    if old >= 0.3 and new < old / 5 and score.after <= min(score.before, _LEARNT):
        what = f"a token's entropy fell from {old:.2g} to {new:.2g} in a round, for no better score"
        return _unstable(what, history.rates.gentler, sound)
    return None


def entropy_exploded(steps: Sequence[StepMetrics], rates: LearningRates) -> str | None:
    """`steps` are the latest of GRPO or distillation, of this round and those before."""
    new, old = first_entropy(reversed(steps)), first_entropy(list(steps)[:-1])
    if old is None or new is None or new < max(3 * old, old + 1):
        return None
    what = f"a token's entropy rose from {old:.2g} to {new:.2g}"
    return _unstable(what, rates.gentler)


def exploration_died(
    history: History, recipe: Recipe, share_of_one_reply: Callable[[list[int]], float]
) -> str | None:
    """A run that never had groups to learn from is `few_kept`'s."""
    latest = _latest_rounds(history)
    earlier = [number for number in history.rounds if number not in latest]
    if not (earlier and history.policies and _needs_scores_to_differ(recipe)):
        return None
    now, at_first = history.of(latest), history.of(earlier[:_WINDOW])
    differ, score = mean(now, "differs") or 0, mean(now, "score")
    if differ > 0.1 or (mean(at_first, "differs") or 0) < 0.25 or (score or 0) >= _LEARNT:
        return None
    entropies = list(history.entropies().values())
    if len(entropies) > 1 and entropies[-1] < entropies[0] / 4:
        sign = f"a token's entropy has fallen from {entropies[0]:.2g} to {entropies[-1]:.2g}"
    elif (same := share_of_one_reply(latest)) >= 0.5:
        sign = f"{same:.0%} of the groups repeat one reply"
    else:
        return None
    where = "" if score is None else f" at a mean score of {score:.0%}"
    return (
        f"The policy has stopped exploring{where}: {sign}, and {differ:.0%} of the groups have "
        "scores that differ, to learn from. "
        f"Start again with {history.rates.gentler}."
    )


def few_kept(history: History, recipe: Recipe) -> str | None:
    """AdamW takes a whole step, however few rollouts the gradient is from."""
    latest = history.rounds[-max(2, len(_latest_rounds(history))) :]
    groups, size = history.of(latest), recipe.sampling.group_size
    if len(latest) < 2 or len(groups) < _LEAST_GROUPS or not _needs_scores_to_differ(recipe):
        return None
    kept = int(groups["kept"].sum())
    share, wanted = kept / len(groups), max(8, math.ceil(recipe.train.rollouts_per_update / size))
    is_learnt = (mean(groups, "score") or 0) >= _LEARNT
    if not kept or share > 0.2 or kept / len(latest) >= 0.4 * wanted or is_learnt:
        return None
    wasted = groups.filter("differs", pl.col("drop_reason").is_in(["too_easy", "too_hard"]))
    advice = (
        f"keep={wanted} with groups={math.ceil(2 * wanted / share)}, to sample until enough are"
    )
    if len(wasted) >= kept:
        advice = (
            f"filter.min_pass_rate=0 and filter.max_pass_rate=1 in a new run: those limits dropped "
            f"{len(wasted):,} groups whose scores differ"
        )
    return (
        f"Few groups are kept: {kept:,} of {len(groups):,} in {_named(latest)}. Each update is as "
        f"large as ever, but mostly noise. Try {advice}."
    )


def more_cut_off(history: History, recipe: Recipe) -> str | None:
    """Where a reply has said enough before the limit, being cut off does no harm."""
    latest = _latest_rounds(history)
    earlier = [number for number in history.rounds if number not in latest]
    sides = history.of(earlier[:_WINDOW]), history.of(latest)
    cut, lost = (change(*sides, name, by_level=False) for name in ("cut_off", "cut_off_and_lost"))
    if not (cut and lost and all(own.after - own.before >= 0.15 for own in (cut, lost))):
        return None
    if min(cut.z, lost.z) < _SURE:
        return None
    return (
        f"More and more replies are cut off: {cut.after:.0%} in {_named(latest)}, up from "
        f"{cut.before:.0%}. Read some. If they need the room, try "
        f"sampling.max_tokens={2 * recipe.sampling.max_tokens} in a new run from this policy. If "
        f"they ramble or loop, try {history.rates.gentler}."
    )


def held_out_fell(
    history: History, recipe: Recipe, results: Mapping[int, pl.DataFrame]
) -> tuple[str, str] | None:
    """With the warning's name. `results` has each task's `score`, by version."""
    if not history.policies:
        return None
    first, newest = history.policies[0]["version"] - 1, history.policies[-1]["version"]
    earlier = [version for version in results if first <= version < newest]
    if not earlier or newest not in results:
        return None
    peak = max(earlier, key=lambda version: mean(results[version], "score") or 0)
    paired = compare(results[newest], results[peak])
    # The peak is the luckiest of several, and each evaluation is one more look.
    if paired is None or paired.difference > -0.05 or paired.p_value * len(earlier) ** 2 > 0.02:
        return None
    fall = (
        f"held-out accuracy fell from {paired.opponent_accuracy:.1%} (policy {peak}) to "
        f"{paired.accuracy:.1%} (policy {newest})"
    )
    by_peak = history.groups.filter(pl.col("version") <= peak)["round"].unique().sort().to_list()
    since = [number for number in history.rounds if number not in by_peak]
    before, after = history.of(by_peak[-_WINDOW:]), history.of(since[-_WINDOW:])
    levels = mean(before, "level"), mean(after, "level")
    if (reward := change(before, after, "reward")) and reward.z >= _LIKELY:
        return "reward_up_accuracy_down", (
            f"The reward rose from {reward.before:.3g} to {reward.after:.3g}, while {fall}. Read "
            "the best-rewarded rollouts: the reward may pay for something other than right "
            f"answers, or the tasks be too few. If neither, try {_more_kl(recipe.train, history)}."
        )
    if paired.difference > -0.1:
        return None
    if levels[0] and levels[1] and levels[1] - levels[0] >= 0.5:
        return "accuracy_down", (
            f"As the ladder climbed, {fall}: the policy may be forgetting the lower levels. Try "
            f"{_more_kl(recipe.train, history)}."
        )
    return "accuracy_down", f"Training does harm: {fall}. Try {history.rates.gentler}."


def lost_peak(history: History, rounds: int) -> int | None:
    """Of so many latest rounds, the version that sampled best, if the newest is clearly worse."""
    now, falls = history.of(history.rounds[-1:]), []
    for number in history.rounds[-rounds:-1]:
        score = change(then := history.of([number]), now, "score")
        if score and score.before - score.after >= 0.1 and score.z <= -_SURE:
            falls.append((score.before - score.after, _version(then)))
    return max(falls)[1] if falls else None


def _more_kl(settings: TrainSettings, history: History) -> str:
    if settings.algo == "dpo":
        return f"train.beta={3 * settings.beta:.1g}"
    if not settings.is_policy_gradient:
        return history.rates.gentler
    return f"train.kl_weight={max(0.05, 3 * settings.kl_weight):.1g}"


def _unstable(what: str, advice: str, sound_version: int = 0) -> str:
    start = f" from policy {sound_version}" * bool(sound_version)
    return f"Training has damaged the policy: {what}. Start again{start} with {advice}."


def _version(groups: pl.DataFrame) -> int:
    return int(groups.select(pl.col("version").max()).item() or 0)


def _is_learning(history: History) -> bool:
    """Or has nothing left to learn."""
    rounds, half = history.rounds, len(history.rounds) // 2
    gain: Change | None = change(history.of(rounds[:half]), history.of(rounds[half:]), "score")
    is_learnt = (mean(history.of(_latest_rounds(history)), "score") or 0) >= _LEARNT
    return is_learnt or bool(gain and gain.z >= _SURE)


def _needs_scores_to_differ(recipe: Recipe) -> bool:
    return recipe.train.algo in ("grpo", "dpo")


def _latest_rounds(history: History) -> list[int]:
    """As few as hold enough groups."""
    rounds = history.groups["round"].sort().tail(_LEAST_GROUPS)
    return rounds.unique().sort().to_list()


def _named(rounds: Sequence[int]) -> str:
    return f"round {rounds[0]}" if len(rounds) == 1 else f"rounds {rounds[0]}-{rounds[-1]}"
