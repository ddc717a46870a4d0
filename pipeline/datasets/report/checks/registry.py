"""Runs the checks. To add one, write a function and list it in `_CHECKS`."""

from itertools import groupby
from operator import itemgetter

from rollmill.pipeline.datasets.report.checks import answers, episodes, rewards, training
from rollmill.pipeline.datasets.report.checks.finding import Finding, Passed
from rollmill.pipeline.datasets.report.database import ReportDatabase
from rollmill.pipeline.datasets.report.elements import spaced
from rollmill.pipeline.text import shortened

_WARNING_TITLES = {
    "collapse": "The answers collapsed",
    "no_kept_group": "Nothing to train on",
    "logprob_gap": "The sampler and the trainer disagree",
    "too_stale": "Groups were too stale to train on",
    "hardly_moves": "The policy hardly moved",
    "unstable": "Training damaged the policy",
    "no_exploration": "The policy stopped exploring",
    "few_kept": "Few groups were kept",
    "more_cut_off": "More and more replies were cut off",
    "reward_up_accuracy_down": "The reward rose and held-out accuracy fell",
    "accuracy_down": "Held-out accuracy fell",
}
_CHECKS = (
    *(answers.collapse, answers.errors, answers.few_kept, answers.cut_off, answers.broken_format),
    *(episodes.episode_limits, episodes.tools_unused, episodes.malformed_calls),
    *(episodes.tool_errors, rewards.length_bias, rewards.position_bias, rewards.judge_failures),
    *(training.regression, training.lost_to_opponent, training.no_gain, training.below_baseline),
    training.entropy_collapse,
)


def run_checks(database: ReportDatabase) -> tuple[list[Finding], list[str]]:
    """The findings, the gravest first, and what each check that passed says."""
    results = [check(database) for check in _CHECKS]
    findings = [result for result in results if isinstance(result, Finding)]
    findings += _stored_warnings(database)
    findings.sort(key=lambda finding: ("problem", "suspect", "warning").index(finding.severity))
    return findings, [result.text for result in results if isinstance(result, Passed)]


def _stored_warnings(database: ReportDatabase) -> list[Finding]:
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
