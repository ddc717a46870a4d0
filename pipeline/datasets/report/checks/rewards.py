"""Checks of the rewards: biases, and a judge that fails."""

from rollmill.pipeline.datasets.report.checks.finding import (
    MIN_GROUPS,
    MIN_REQUESTS,
    CheckResult,
    Finding,
    passed_unless_above,
    surely_above,
)
from rollmill.pipeline.datasets.report.database import ReportDatabase
from rollmill.pipeline.datasets.report.elements import counted, percent


def length_bias(database: ReportDatabase) -> CheckResult:
    [effect] = database.rows("length_effect")
    if effect["groups"] < MIN_GROUPS:
        return None
    if effect["correlation"] - effect["margin"] <= 0.3:
        text = f"reward's correlation with length is {effect['correlation']:+.2f}"
        return passed_unless_above(0.3, effect["correlation"], text)
    judged = database.total("judged", held_out=False)
    return Finding(
        "length_bias",
        "suspect",
        "Reward rises with length",
        f"Within a group, reward's correlation with length averages {effect['correlation']:+.2f} "
        f"(± {effect['margin']:.2f}, over {counted(effect['groups'], 'group')}). Training will "
        "make the replies longer.",
        "Read some groups: the scorer may be paying for padding. rollmill calibrate measures a "
        "judge against labels."
        if judged
        else "Right answers may just need more working. If the extra text is padding, add a length "
        "penalty under env.shaping.",
        "kept",
    )


def position_bias(database: ReportDatabase) -> CheckResult:
    [row] = database.rows("positions")
    votes, first = row["votes"], row["first"]
    if votes < MIN_REQUESTS:
        return None
    side, times = ("first", first) if 2 * first >= votes else ("second", votes - first)
    if not surely_above(0.6, times, votes):
        text = f"the judge chose the first answer in {percent(first / votes)} of votes"
        return passed_unless_above(0.6, times / votes, text)
    return Finding(
        "position_bias",
        "suspect",
        f"The judge favours the answer shown {side}",
        f"It chose that one in {percent(times / votes)} of {votes:,} votes, where a fair judge "
        "would in half. Each pair is shown in both orders, so these votes cancel into ties and "
        "teach nothing.",
        "Use a stronger judge, and measure it with rollmill calibrate.",
    )


def judge_failures(database: ReportDatabase) -> CheckResult:
    rows = [row for row in database.named("judge_requests") if row["role"] == "judge"]
    requests = sum(row["requests"] for row in rows)
    failed = sum(row["requests"] for row in rows if row["status"] != "ok")
    if requests < MIN_REQUESTS:
        return None
    title = f"{percent(failed / requests)} of the judge's requests gave no verdict"
    if not surely_above(0.1, failed, requests):
        return passed_unless_above(0.1, failed / requests, title)
    return Finding(
        "judge_failures",
        "suspect",
        title,
        f"{failed:,} of {requests:,} requests failed or could not be read.",
        "Raise judge.max_tokens if its replies are cut off, or use a judge that keeps the format.",
    )
