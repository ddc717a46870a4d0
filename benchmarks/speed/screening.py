"""Rollouts for each kept group of 16, with and without screening, in the band 0.2 to 0.8.

Whole groups are drawn, or sampled from the real model, and then replayed through the screener.
"""

import random
import statistics
import tempfile

import rollmill
from rollmill.pipeline.curriculum.ladder import Ladder
from rollmill.pipeline.curriculum.screening import Screener
from rollmill.pipeline.recipe.schema import CurriculumSettings, FilterSettings, ScreenSettings
from speed.rows import Row

SIZE, GROUPS, REAL_GROUPS = 16, 100_000, 200
BAND = FilterSettings(min_pass_rate=0.2, max_pass_rate=0.8)


def drawn(a, b, seed, count=GROUPS):
    rng = random.Random(seed)
    chances = (rng.betavariate(a, b) for _ in range(count))
    return [[float(rng.random() < chance) for _ in range(SIZE)] for chance in chances]


def screened(groups, seed):
    """Each group's answers as they would be stored, and the pass rate that the ladder is told."""
    screener = Screener(ScreenSettings(), BAND, SIZE)
    for index, scores in enumerate(groups):
        plan = screener.plan
        looks = () if plan.always_finishes(seed, index) else plan.looks
        count = next((count for count in looks if plan.stops_at(scores[:count])), SIZE)
        screener.observe([round(right := sum(scores[: screener.first]))])
        yield scores[:count], right / screener.first


def cost(groups):
    kept = sum(len(own) == SIZE and 0.2 <= statistics.fmean(own) <= 0.8 for own in groups)
    return sum(map(len, groups)) / kept


def row(work, samples, target, note=""):
    ours = [cost([own for own, _ in screened(groups, n)]) for n, groups in enumerate(samples)]
    costs = statistics.median(ours), statistics.median(map(cost, samples))
    work = f"Rollouts a kept group, {work}"
    return Row(work, costs[0], "rollouts", "no screening", costs[1], target, True, note)


def bias():
    """Where most tasks are solved, so that the stopped groups do not cancel out."""
    groups = drawn(0.3, 0.1, seed=0)
    stored, told = zip(*screened(groups, 0), strict=True)
    truth = statistics.fmean(map(statistics.fmean, groups))
    naive = statistics.fmean(score for own in stored for score in own)
    return (
        f"at Beta(0.3, 0.1), whole groups pass {truth:.1%}, the reported rate is "
        f"{statistics.fmean(told):.1%}, and a plain mean of the stored rows {naive:.1%}"
    )


def ladder_levels():
    """A model that passes 90% at level 1, and 10 points less at each level above."""
    levels = {}
    for name in ("without", "with"):
        rng, ladder, seen = random.Random(0), Ladder(CurriculumSettings(), 10), []

        def groups(rng=rng, ladder=ladder):
            for _ in range(GROUPS):
                mean = max(0.01, 1 - ladder.level / 10) * 0.2
                chance = rng.betavariate(mean, 0.2 - mean)
                yield [float(rng.random() < chance) for _ in range(SIZE)]

        whole = ((own, statistics.fmean(own)) for own in groups())
        for _, rate in screened(groups(), 0) if name == "with" else whole:
            seen.append(ladder.level)
            ladder.observe(ladder.level, rate)
        levels[name] = statistics.fmean(seen)
    return f"a ladder's mean level is {levels['with']:.2f} with it, {levels['without']:.2f} without"


def real_groups():
    with tempfile.TemporaryDirectory() as scratch:
        flags = {"small": True, "level": 1, "groups": REAL_GROUPS, "group_size": SIZE}
        run = rollmill.generate("letter-counting", out=scratch, seed=0, **flags)
        sql = "SELECT list(score ORDER BY sample_index) FROM rollouts GROUP BY task_index"
        return rollmill.query(run, f"{sql} ORDER BY task_index").to_series().to_list()


def measure(repeats):
    seeds = range(repeats)
    note = f"{bias()}; {ladder_levels()}"
    yield row("Beta(0.1, 0.1) (simulated)", [drawn(0.1, 0.1, seed) for seed in seeds], 1.9, note)
    yield row("uniform pass rates (simulated)", [drawn(1, 1, seed) for seed in seeds], None)
    yield row(f"SmolLM2-135M on {REAL_GROUPS} words", [real_groups()] * repeats, None)
