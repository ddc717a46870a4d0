"""What went wrong or looks suspect. A check gives no verdict until it has enough evidence."""

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Literal

from rollmill.pipeline.datasets.report.database import Database
from rollmill.pipeline.datasets.report.wording import spaced
from rollmill.pipeline.statistics import wilson_interval
from rollmill.pipeline.text import shortened

_WARNING_TITLES = {
    "collapse": "The answers collapsed",
    "no_kept_group": "No group was kept",
    "logprob_gap": "The sampler and the trainer disagree",
    "too_stale": "Groups were too stale to train on",
}


@dataclass(frozen=True)
class Finding:
    name: str
    severity: Literal["problem", "suspect", "warning"]
    title: str
    evidence: str
    advice: str = ""
    outcome: str | None = None
    """The groups of the browser that show it."""


@dataclass(frozen=True)
class Passed:
    text: str


Verdict = Finding | Passed | None


def surely_above(limit: float, times: int, of: int) -> bool:
    """The whole 95% interval of the share lies above the limit."""
    return of > 0 and wilson_interval(times / of, of)[0] > limit


def passed_unless_above(limit: float, figure: float, text: str) -> Passed | None:
    """A figure past its limit, but not surely so, is neither a finding nor a pass."""
    return Passed(text) if figure <= limit else None


def stored_warnings(database: Database) -> list[Finding]:
    """One for each kind, in the words of its last round."""
    findings = []
    by_name = sorted(database.named("warnings"), key=itemgetter("warning", "round"))
    for name, warnings in groupby(by_name, itemgetter("warning")):
        *earlier, last = warnings
        when = f"in round {last['round']}"
        if earlier:
            when = f"in {len(earlier) + 1:,} rounds, from {earlier[0]['round']} to {last['round']}"
        title = _WARNING_TITLES.get(name, spaced(name).capitalize())
        message = shortened(last["message"] or "", 1000)
        findings.append(Finding(f"warning:{name}", "warning", f"{title} {when}", message))
    return findings
