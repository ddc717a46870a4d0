"""Finds what went wrong or looks suspect. A check gives no result until it has enough evidence.

To add one, write a function and list it in `_CHECKS`.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from statistics import fmean
from typing import Literal

from rollmill.pipeline.collapse import ENOUGH_TASKS, has_collapsed
from rollmill.pipeline.curriculum.filter import GROUP_FILTERS
from rollmill.pipeline.datasets.report.database import ReportDatabase, summed
from rollmill.pipeline.datasets.report.elements import counted, percent, spaced
from rollmill.pipeline.statistics import wilson_interval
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

_MIN_GROUPS = 20
_MIN_ANSWERS = 30

_DROP_ADVICE = {
    "too_stale": "Raise max_staleness, or sample fewer groups ahead of the trainer.",
    "error": "Mend the errors first.",
    "cut_off": "Raise sampling.max_tokens.",
    "not_passed": "Read some of them. Try another prompt, a stronger model or a larger group.",
    "screened_out": "Their first answers agreed. Give tasks nearer to the model's level.",
}
_ERROR_ADVICE = {
    "prompt_too_long": "Shorten the prompts, or give the server a longer context.",
    "request_failed": "Check the server, and lower policy.concurrency or raise policy.timeout_s.",
    "request_refused": "The server's message says what it refuses.",
    "no_content": "Raise sampling.max_tokens, or check the server's reasoning settings.",
    "invalid_output": "The error says how the reply misses env.schema. Describe that field in the "
    "schema, or raise env.schema_retries. The same command samples these rows again.",
    "env_error": "Mend the environment's episode, which crashed. If its step only took too long, "
    "raise env.score_timeout_s.",
    "teacher_error": "Check the teacher's server, and that its context holds a whole rollout.",
    "replay_diverged": "The environment no longer answers as it did, so sample these tasks again. "
    "An episode must depend only on its task and the model's replies.",
}
_LIMIT_ADVICE = {
    "max_turns": "Raise env.max_turns, unless the model repeats itself or never answers.",
    "max_tokens": "Raise sampling.max_tokens if replies are cut off. Otherwise raise "
    "env.max_sampled_tokens or env.max_episode_tokens, or lower env.max_tool_result_chars.",
    "max_tool_calls": "Raise env.max_tool_calls, unless the model repeats its calls.",
    "timeout": "Raise env.episode_timeout_s, or lower env.tool_timeout_s.",
}
_NOT_A_TOOL = ("(malformed)", "(unknown)")  # as the query tool_errors names them

_MIN_REQUESTS = 30

_MIN_TASKS = 50
_MIN_UPDATES = 20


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
class _Passed:
    text: str


_CheckResult = Finding | _Passed | None


def collapse(database: ReportDatabase) -> _CheckResult:
    if database.is_unscored:  # a classifier may well give most rows one label
        return None
    rows = database.rows("commonest_answers", has_every_text=not database.lacks_text)
    newest = [row for row in rows if row["tasks"] >= ENOUGH_TASKS]
    for row in newest:
        if has_collapsed(row["tasks"], row["share"], row["gold_share"]):
            where = "policy {}'s held-out answers" if row["held_out"] else "round {}'s answers"
            answer = "the same" if row["answer"] is None else f"“{row['answer']}”"
            return Finding(
                "collapse",
                "problem",
                "The model gives one answer to every task",
                f"{percent(row['share'])} of {where.format(row['number'])} are {answer}, over "
                f"{row['tasks']:,} tasks.",
                "Go back to an earlier policy, and try a warm start, a lower "
                "train.learning_rate, or train.kl_weight.",
            )
    return _Passed("the newest answers have not collapsed") if newest else None


def errors(database: ReportDatabase) -> _CheckResult:
    answers = database.total("answers")
    failed = answers - database.total("scored")
    if answers < _MIN_ANSWERS and failed < 5:
        return None
    if failed < 5 or not _surely_above(0.02, failed, answers):
        text = f"{percent(failed / answers)} of answers ended in an error"
        return _passed_unless_above(0.02, failed / answers, text)
    worst = database.named("errors")[0]
    cause = f": {shortened(worst['commonest'], 300).rstrip('.')}" if worst["commonest"] else ""
    lack = (
        "failed" if database.is_unscored else "have no score, and are left out of every pass rate"
    )
    return Finding(
        "errors",
        "problem",
        f"{percent(failed / answers)} of answers ended in an error",
        f"{failed:,} of {answers:,} answers {lack}. "
        f"The commonest error is {worst['status']} ({worst['rollouts']:,}){cause}.",
        _ERROR_ADVICE.get(
            worst["status"], "Mend the cause; rollmill rescore then scores the same samples again."
        ),
    )


def few_kept(database: ReportDatabase) -> _CheckResult:
    outcomes = {row["outcome"]: row["groups"] for row in database.rows("filtered")}
    groups, kept = sum(outcomes.values()), outcomes.pop("kept", 0)
    # An answer without a group was never meant for GRPO or DPO.
    if groups < _MIN_GROUPS or database.total("group_size", held_out=False) < 2:
        return None
    if not _surely_above(0.7, groups - kept, groups):
        text = f"{percent(kept / groups)} of groups were kept"
        return _passed_unless_above(0.7, (groups - kept) / groups, text)
    reason, count = next(iter(outcomes.items()))
    advice = _DROP_ADVICE.get(reason, "The funnel lists every reason.")
    if reason in GROUP_FILTERS:
        advice = GROUP_FILTERS[reason].advice
    use = "An answer passed in" if database.is_by_row else "GRPO and DPO can learn from"
    return Finding(
        "few_kept",
        "problem",
        f"Only {percent(kept / groups)} of groups were kept" if kept else "No group was kept",
        f"{use} {kept:,} of {groups:,} groups. The commonest reason for "
        f"dropping one is “{spaced(reason)}” ({count:,}).",
        advice,
        reason,
    )


def cut_off(database: ReportDatabase) -> _CheckResult:
    cut, replies = database.total("cut_off"), database.total("with_finish_reason")
    if replies < _MIN_ANSWERS:
        return None
    noun = "episodes" if database.episodes() else "replies"
    title = f"{percent(cut / replies)} of {noun} were cut off"
    if not _surely_above(0.1, cut, replies):
        return _passed_unless_above(0.1, cut / replies, title)
    if database.is_by_row:
        evidence = f"{cut:,} of {replies:,} {noun} reached the token limit, and are not kept."
        return Finding("cut_off", "problem", title, evidence, _DROP_ADVICE["cut_off"], "cut_off")
    return Finding(
        "cut_off",
        "problem",
        title,
        f"{cut:,} of {replies:,} {noun} reached the token limit. They seldom score, so the model "
        "is taught to be brief as much as to be right.",
        "Raise sampling.max_tokens, unless the replies loop. train.mask_cut_off keeps them out of "
        "GRPO's loss.",
    )


def broken_format(database: ReportDatabase) -> _CheckResult:
    broken, scored = database.total("unreadable"), database.total("scored")
    if scored < _MIN_ANSWERS or database.is_unscored:
        return None
    title = f"{percent(broken / scored)} of replies broke the format"
    if not _surely_above(0.25, broken, scored):
        return _passed_unless_above(0.25, broken / scored, title)
    return Finding(
        "format",
        "suspect",
        title,
        f"No answer could be read from {broken:,} of {scored:,} replies, so the score measures "
        "the format more than the task.",
        "Check the prompt and the chat template, set sampling.prefill, or begin with a warm start.",
    )


def episode_limits(database: ReportDatabase) -> _CheckResult:
    episodes, limits = summed(database.episodes(), "episodes"), Counter[str]()
    if episodes < _MIN_ANSWERS:
        return None
    for row in database.episodes():
        if row["stop_reason"] in _LIMIT_ADVICE:
            limits[row["stop_reason"]] += row["episodes"]
    title = f"{percent(limits.total() / episodes)} of episodes ended at a limit"
    if not _surely_above(0.5, limits.total(), episodes):
        return _passed_unless_above(0.5, limits.total() / episodes, title)
    [(reason, count)] = limits.most_common(1)
    return Finding(
        "episode_limits",
        "problem",
        title,
        f"{limits.total():,} of {episodes:,} episodes were scored unfinished. The commonest limit "
        f"is {reason} ({count:,}).",
        _LIMIT_ADVICE[reason],
    )


def tools_unused(database: ReportDatabase) -> _CheckResult:
    offered, calling = (summed(database.episodes(), name) for name in ("with_tools", "calling"))
    if offered < _MIN_ANSWERS:
        return None
    without = max(0, offered - calling)
    title = f"{percent(without / offered)} of episodes called no tool"
    if not _surely_above(0.9, without, offered):
        return _passed_unless_above(0.9, without / offered, title)
    return Finding(
        "tools_unused",
        "suspect",
        title,
        f"{offered:,} episodes were offered tools, and {calling:,} called one. The model cannot "
        "learn from calls that it never tries.",
        "Ask for the tools in the prompt, show them with warm_start.demonstrations, or take them "
        "out of env.tools. On the openai engine, check that the server parses tool calls.",
    )


def malformed_calls(database: ReportDatabase) -> _CheckResult:
    calls = summed(database.tools(), "calls")
    if calls < _MIN_REQUESTS:
        return None
    bad = summed((row for row in database.tools() if row["tool"] in _NOT_A_TOOL), "calls")
    title = f"{percent(bad / calls)} of tool calls were malformed"
    if not _surely_above(0.5, bad, calls):
        return _passed_unless_above(0.5, bad / calls, title)
    return Finding(
        "malformed_calls",
        "problem",
        title,
        f"{bad:,} of {calls:,} calls could not be parsed, or named no tool that was offered.",
        "Show the format with warm_start.demonstrations, lower sampling.temperature, or choose a "
        "policy.model that was trained to call tools.",
    )


def tool_errors(database: ReportDatabase) -> _CheckResult:
    tools = [row for row in database.tools() if row["tool"] not in _NOT_A_TOOL]
    calls, failed = summed(tools, "calls"), summed(tools, "errors")
    if calls < _MIN_REQUESTS:
        return None
    title = f"{percent(failed / calls)} of well-formed tool calls failed"
    if not _surely_above(0.5, failed, calls):
        return _passed_unless_above(0.5, failed / calls, title)
    worst = tools[0]
    return Finding(
        "tool_errors",
        "problem",
        title,
        f"{failed:,} of {calls:,} calls got an error, and {worst['errors']:,} of those were of "
        f"{shortened(worst['tool'], 80)}, such as “{shortened(worst['commonest'], 300)}”.",
        "If the calls time out, raise env.tool_timeout_s. If their arguments are wrong, improve "
        "the tool's docstring or set warm_start.demonstrations. Otherwise mend the tool.",
    )


def length_bias(database: ReportDatabase) -> _CheckResult:
    [effect] = database.rows("length_effect")
    if effect["groups"] < _MIN_GROUPS:
        return None
    if effect["correlation"] - effect["margin"] <= 0.3:
        text = f"reward's correlation with length is {effect['correlation']:+.2f}"
        return _passed_unless_above(0.3, effect["correlation"], text)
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


def position_bias(database: ReportDatabase) -> _CheckResult:
    [row] = database.rows("positions")
    votes, first = row["votes"], row["first"]
    if votes < _MIN_REQUESTS:
        return None
    side, times = ("first", first) if 2 * first >= votes else ("second", votes - first)
    if not _surely_above(0.6, times, votes):
        text = f"the judge chose the first answer in {percent(first / votes)} of votes"
        return _passed_unless_above(0.6, times / votes, text)
    return Finding(
        "position_bias",
        "suspect",
        f"The judge favours the answer shown {side}",
        f"It chose that one in {percent(times / votes)} of {votes:,} votes, where a fair judge "
        "would in half. Each pair is shown in both orders, so these votes cancel into ties and "
        "teach nothing.",
        "Use a stronger judge, and measure it with rollmill calibrate.",
    )


def judge_failures(database: ReportDatabase) -> _CheckResult:
    rows = [row for row in database.named("judge_requests") if row["role"] == "judge"]
    requests = sum(row["requests"] for row in rows)
    failed = sum(row["requests"] for row in rows if row["status"] != "ok")
    if requests < _MIN_REQUESTS:
        return None
    title = f"{percent(failed / requests)} of the judge's requests gave no verdict"
    if not _surely_above(0.1, failed, requests):
        return _passed_unless_above(0.1, failed / requests, title)
    return Finding(
        "judge_failures",
        "suspect",
        title,
        f"{failed:,} of {requests:,} requests failed or could not be read.",
        "Raise judge.max_tokens if its replies are cut off, or use a judge that keeps the format.",
    )


def regression(database: ReportDatabase) -> _CheckResult:
    curve = [row for row in database.newest_set("learning_curve") if row["tasks"] >= _MIN_TASKS]
    if len(curve) < 2:
        return None
    *earlier, last = sorted(curve, key=lambda row: row["version"])
    best = max(earlier, key=lambda row: row["accuracy"])
    fell_in_a_step = any(
        (row["eval_set"], row["version"], row["against"], row["level"], row["verdict"])
        == (last["eval_set"], last["version"], f"version {best['version']}", None, "worse")
        for row in database.named("comparison")
    )
    if not (fell_in_a_step or last["high"] < best["low"]):
        return _Passed("no earlier policy is clearly better than the newest")
    return Finding(
        "regression",
        "problem",
        "Training made the policy worse",
        f"Policy {last['version']} scores {percent(last['accuracy'])} on {last['tasks']:,} "
        f"held-out tasks, and policy {best['version']} scored {percent(best['accuracy'])}.",
        f"Use policy {best['version']}, and try a lower train.learning_rate or train.kl_weight.",
    )


def lost_to_opponent(database: ReportDatabase) -> _CheckResult:
    last = max(database.newest_set("win_rate"), key=lambda row: row["version"], default=None)
    if not last or last["tasks"] < 20:
        return None
    if last["high"] >= 0.5:
        text = f"the win rate against the opponent is {percent(last['win_rate'])}"
        return _Passed(text) if last["win_rate"] >= 0.5 else None
    return Finding(
        "lost_to_opponent",
        "problem",
        "The judge prefers the opponent",
        f"Policy {last['version']} has a win rate of {percent(last['win_rate'])} over "
        f"{last['tasks']:,} held-out tasks.",
        "Read the judge's reasons. If the opponent is where training began, lower "
        "train.learning_rate.",
        "held out",
    )


def no_gain(database: ReportDatabase) -> _CheckResult:
    curve = sorted(database.newest_set("learning_curve"), key=lambda row: row["version"])
    if len(curve) < 2 or min(curve[0]["tasks"], curve[-1]["tasks"]) < 2 * _MIN_TASKS:
        return None
    first, last = curve[0], curve[-1]
    movement = f"from {percent(first['accuracy'])} to {percent(last['accuracy'])}"
    if last["accuracy"] > first["high"]:
        return _Passed(f"the held-out score rose {movement}")
    moved_in_a_step = any(
        row["verdict"] != "not distinguishable"
        for row in database.named("comparison")
        if (row["eval_set"], row["level"]) == (last["eval_set"], None)
        and row["against"] != "opponent"
    )
    if moved_in_a_step or last["accuracy"] < first["low"]:
        return None
    return Finding(
        "no_gain",
        "suspect",
        "Training has brought no measurable gain",
        f"Between policies {first['version']} and {last['version']}, the score on "
        f"{last['tasks']:,} held-out tasks went {movement}, which is within the noise.",
        "Train on more kept groups or with a higher train.learning_rate. To measure a small gain, "
        "raise evaluation.tasks.",
    )


def below_baseline(database: ReportDatabase) -> _CheckResult:
    curve = database.newest_set("learning_curve")
    last = max(curve, key=lambda row: row["version"], default=None)
    if not last or last["tasks"] < _MIN_TASKS or last["constant_baseline"] is None:
        return None
    accuracy, baseline = percent(last["accuracy"]), percent(last["constant_baseline"])
    if last["accuracy"] > last["constant_baseline"]:
        clearly = last["low"] > last["constant_baseline"]
        return _Passed(f"{accuracy} beats the constant answer's {baseline}") if clearly else None
    return Finding(
        "below_baseline",
        "suspect",
        "The policy does no better than a constant answer",
        f"Policy {last['version']} scores {accuracy} on {last['tasks']:,} held-out tasks. Giving "
        f"the same answer to all of them scores {baseline}.",
        "Read its wrong answers. A warm start or easier tasks give it something to build on.",
        "held out, wrong",
    )


def entropy_collapse(database: ReportDatabase) -> _CheckResult:
    # SFT lowers entropy by design.
    by_grpo = {row["version"] for row in database.named("training") if row["algo"] == "grpo"}
    updates = (row for row in database.named("updates") if row["version"] in by_grpo)
    entropies = [row["entropy"] for row in updates if row["entropy"] is not None]
    if len(entropies) < _MIN_UPDATES:
        return None
    span = max(5, len(entropies) // 10)
    before, after = fmean(entropies[:span]), fmean(entropies[-span:])
    if not after < before / 5:
        return _Passed(f"entropy went from {before:.2g} to {after:.2g}")
    return Finding(
        "entropy_collapse",
        "suspect",
        "The policy has almost stopped exploring",
        f"Over {len(entropies):,} updates of GRPO, a token's entropy fell from {before:.2g} to "
        f"{after:.2g} nats.",
        "If it has not mastered the tasks, raise train.clip_high or sampling.temperature, or set "
        "train.kl_weight.",
    )


_CHECKS = (
    *(collapse, errors, few_kept, cut_off, broken_format),  # of the answers
    *(episode_limits, tools_unused, malformed_calls, tool_errors),  # of episodes
    *(length_bias, position_bias, judge_failures),  # of the rewards
    *(regression, lost_to_opponent, no_gain, below_baseline, entropy_collapse),  # of training
)


def run_checks(database: ReportDatabase) -> tuple[list[Finding], list[str]]:
    """The findings, the gravest first, and what each check that passed says."""
    results = [check(database) for check in _CHECKS]
    findings = [result for result in results if isinstance(result, Finding)]
    findings += _stored_warnings(database)
    findings.sort(key=lambda finding: ("problem", "suspect", "warning").index(finding.severity))
    return findings, [result.text for result in results if isinstance(result, _Passed)]


def _surely_above(limit: float, times: int, of: int) -> bool:
    """The whole 95% interval of the share lies above the limit."""
    return of > 0 and wilson_interval(times / of, of)[0] > limit


def _passed_unless_above(limit: float, figure: float, text: str) -> _Passed | None:
    """A figure past its limit, but not surely so, is neither a finding nor a pass."""
    return _Passed(text) if figure <= limit else None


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
