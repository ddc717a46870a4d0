"""Checks of episodes: their limits and their tool calls."""

from collections import Counter

from rollmill.pipeline.datasets.report.checks.finding import (
    MIN_ANSWERS,
    MIN_REQUESTS,
    CheckResult,
    Finding,
    passed_unless_above,
    surely_above,
)
from rollmill.pipeline.datasets.report.database import ReportDatabase, summed
from rollmill.pipeline.datasets.report.elements import percent
from rollmill.pipeline.text import shortened

_LIMIT_ADVICE = {
    "max_turns": "Raise env.max_turns, unless the model repeats itself or never answers.",
    "max_tokens": "Raise sampling.max_tokens if replies are cut off. Otherwise raise "
    "env.max_sampled_tokens or env.max_episode_tokens, or lower env.max_tool_result_chars.",
    "max_tool_calls": "Raise env.max_tool_calls, unless the model repeats its calls.",
    "timeout": "Raise env.episode_timeout_s, or lower env.tool_timeout_s.",
}
_NOT_A_TOOL = ("(malformed)", "(unknown)")  # as the query tool_errors names them


def episode_limits(database: ReportDatabase) -> CheckResult:
    episodes, limits = summed(database.episodes(), "episodes"), Counter[str]()
    if episodes < MIN_ANSWERS:
        return None
    for row in database.episodes():
        if row["stop_reason"] in _LIMIT_ADVICE:
            limits[row["stop_reason"]] += row["episodes"]
    title = f"{percent(limits.total() / episodes)} of episodes ended at a limit"
    if not surely_above(0.5, limits.total(), episodes):
        return passed_unless_above(0.5, limits.total() / episodes, title)
    [(reason, count)] = limits.most_common(1)
    return Finding(
        "episode_limits",
        "problem",
        title,
        f"{limits.total():,} of {episodes:,} episodes were scored unfinished. The commonest limit "
        f"is {reason} ({count:,}).",
        _LIMIT_ADVICE[reason],
    )


def tools_unused(database: ReportDatabase) -> CheckResult:
    offered, calling = (summed(database.episodes(), name) for name in ("with_tools", "calling"))
    if offered < MIN_ANSWERS:
        return None
    without = max(0, offered - calling)
    title = f"{percent(without / offered)} of episodes called no tool"
    if not surely_above(0.9, without, offered):
        return passed_unless_above(0.9, without / offered, title)
    return Finding(
        "tools_unused",
        "suspect",
        title,
        f"{offered:,} episodes were offered tools, and {calling:,} called one. The model cannot "
        "learn from calls that it never tries.",
        "Ask for the tools in the prompt, show them with warm_start.demonstrations, or take them "
        "out of env.tools. On the openai engine, check that the server parses tool calls.",
    )


def malformed_calls(database: ReportDatabase) -> CheckResult:
    calls = summed(database.tools(), "calls")
    if calls < MIN_REQUESTS:
        return None
    bad = summed((row for row in database.tools() if row["tool"] in _NOT_A_TOOL), "calls")
    title = f"{percent(bad / calls)} of tool calls were malformed"
    if not surely_above(0.5, bad, calls):
        return passed_unless_above(0.5, bad / calls, title)
    return Finding(
        "malformed_calls",
        "problem",
        title,
        f"{bad:,} of {calls:,} calls could not be parsed, or named no tool that was offered.",
        "Show the format with warm_start.demonstrations, lower sampling.temperature, or choose a "
        "policy.model that was trained to call tools.",
    )


def tool_errors(database: ReportDatabase) -> CheckResult:
    tools = [row for row in database.tools() if row["tool"] not in _NOT_A_TOOL]
    calls, failed = summed(tools, "calls"), summed(tools, "errors")
    if calls < MIN_REQUESTS:
        return None
    title = f"{percent(failed / calls)} of well-formed tool calls failed"
    if not surely_above(0.5, failed, calls):
        return passed_unless_above(0.5, failed / calls, title)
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
