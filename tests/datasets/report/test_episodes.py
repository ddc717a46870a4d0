"""The queries, findings and page of a run whose rollouts are episodes."""

import json
import re
from pathlib import Path

import pytest

import rollmill
from support.runs import read
from support.scripted_server import call
from support.synthetic_runs import (
    TOOLS,
    as_episode,
    called,
    evaluation,
    groups,
    said,
    tool,
    use_tools,
    write_run,
)


def report_of(folder, rows, **flags):
    """The figures, the page and the page's data."""
    result = rollmill.report(write_run(folder / "run", rows), out=folder / "page.html", **flags)
    page = Path(result).read_text()
    data = re.search('<script id="data"[^>]*>(.*?)</script>', page, re.S)[1]
    return result.figures, page, json.loads(data)


def test_the_queries(tmp_path):
    rows = groups(2, change=use_tools, rounds=2)
    # Results in another order than their calls, a made-up tool, and a call that never ran.
    [turn, first], [other, second] = called("add", {}, "3"), called("sum", {}, "Error: no", id="b")
    turn["tool_calls"] += other["tool_calls"]
    last = called("add", {}, "", id="c")[0]
    as_episode(rows[4], [turn, second, first, last], "max_tool_calls", [*TOOLS, tool("idle")])
    rows[6].status, rows[6].stop_reason, rows[6].score = "env_error", "error", None
    rows[3].format_error = "answer"
    run = write_run(tmp_path / "run", rows + evaluation(0, 1, 1))

    def ask(name, *columns, **where):
        return rollmill.query(run, name).filter(**where).select(columns).rows()

    assert ask("turns", "round", "episodes", "mean", "mean_tool_calls", split="train") == [
        (1, 4, 3, 2.25),
        (2, 3, 2.67, 2.67),
    ]
    assert ask("stop_reasons", "split", "stop_reason", "share", round=1) == [
        ("train", "done", 0.75),
        ("train", "max_turns", 0.25),
    ]
    assert ask("stop_reasons", "round", "mean_turns", split="eval") == [(0, 1)]
    assert ask("tool_errors", "tool", "calls", "errors", "commonest", round=2) == [
        ("(malformed)", 1, 1, "Error: not valid JSON"),
        ("(unknown)", 1, 1, "Error: no"),
        ("search", 3, 1, "Error: no such site"),
        ("add", 5, 0, None),
        ("idle", 0, 0, None),
    ]
    faults = ("answer_format", "wrong_answer", "episode_limit")
    assert ask("format_errors", *faults, round=1) == [(0, 0.25, 0.25)]
    assert ask("tokens_per_kept_group", "prompt_tokens", round=1) == [(40,)]


def test_a_healthy_run_whose_episodes_all_end_in_the_same_words(tmp_path):
    def change(row):
        row.completion, row.given_answer, row.completion_tokens = "Done.", None, None
        use_tools(row)

    figures, page, data = report_of(tmp_path, groups(20, change=change, rounds=2))
    assert figures["findings"] == []
    assert {
        "25% of episodes ended at a limit",
        "0% of episodes called no tool",
        "11.1% of tool calls were malformed",
        "12.5% of well-formed tool calls failed",
    } <= set(figures["passed"])
    charts = {c["title"]: {one["name"]: one["y"] for one in c["series"]} for c in data["charts"]}
    assert charts["Stop reasons"] == {"Done": [0.75] * 2, "Max turns": [0.25] * 2}
    assert charts["Turns of an episode"] == {"Turns": [3] * 2, "Tool calls": [2.25] * 2}
    assert "22.2% of 180 tool calls failed" in page and "800 tokens in all" in page
    assert min(charts["Length by round, in characters"]["Mean"]) > 70


def ends(reason, *turns):
    def change(row):
        as_episode(row, [*turns, said(row.completion)], reason)
        row.format_error = None if reason == "done" else "answer"

    return change


def crashes(row):
    use_tools(row)
    if row.sample_index == 3:
        row.status, row.stop_reason, row.error, row.score = "env_error", "error", "KeyError", None


@pytest.mark.parametrize(
    ("name", "change", "phrases"),
    [
        ("episode_limits", ends("timeout", *called("add", {}, "1")), ["env.episode_timeout_s"]),
        ("tools_unused", ends("done"), ["60 episodes were offered tools, and 0", "env.tools"]),
        ("malformed_calls", ends("done", *called("", "{", "Error: bad")), ["60 of 60", "warm_"]),
        (
            "tool_errors",
            ends("done", *called("add", {}, "Error: /home/ada/lib/sums.py took too long")),
            ["of add, such as “Error: sums.py took too long”", "env.tool_timeout_s"],
        ),
        ("errors", crashes, ["env_error (15): KeyError", "env.score_timeout_s"]),
    ],
)
def test_a_fault_is_found_alone_and_names_its_setting(tmp_path, name, change, phrases):
    figures, page, _ = report_of(tmp_path, groups(15, change=change))
    [finding] = figures["findings"]
    assert finding["name"] == name and "/home/ada" not in page
    for phrase in phrases:
        assert phrase in " ".join(finding.values())


def test_long_episodes_keep_their_ends_and_the_page_stays_small(tmp_path):
    def change(row):
        steps = (called("add", {"a": n}, f"from {n} {'x' * 300} to {n}") for n in range(150))
        as_episode(row, [*(message for step in steps for message in step), said("Last words.")])

    _, _, data = report_of(tmp_path, groups(2, change=change, size=8), groups=10)
    [group] = data["groups"]
    assert 2 < len(group["answers"]) < 8 and len(json.dumps(group)) < 200_000
    texts = [text for *_, text in group["answers"][0]["passages"]]
    assert (texts[0], texts[-1]) == ("a: 0", "Last words.")
    assert re.fullmatch(r"from 149 x+ \[… [\d,]+ characters left out …\] x+ to 149", texts[-2])
    assert texts[120].startswith("61 messages and calls are left out")


def test_a_real_run_has_the_same_figures_wherever_they_are_shown(cli, on_server, server):
    Path("own.py").write_text('def half(n: int) -> float:\n    """Halves."""\n    return n / 2\n')
    calls = [call("half", n=3), call("half", n="x"), call("third"), "<tool_call>?</tool_call>"]
    server.reply = lambda prompt, rng: rng.choice([*calls, "<answer>1</answer>"])
    own = ["--set", "env.tools=[own.py:half]", "--set", "env.max_turns=3", "--groups", 3]
    result = cli("generate", *on_server, *own, "--out", "run")
    rows = read("run")
    made, failed = (sum(row[f"tool_{name}_count"] for row in rows) for name in ("call", "error"))
    stopped = sum(row["stop_reason"] == "max_turns" for row in rows) / len(rows)
    stored = dict(rollmill.query("run", "SELECT name, value FROM metrics").rows())
    assert stored["mean_turns"] == pytest.approx(sum(row["turns"] for row in rows) / len(rows))
    assert (stored["tool_error_rate"], stored["stopped_at_limit_rate"]) == (failed / made, stopped)
    assert re.search(rf"stopped at limit rate +{stopped:.1%}", result.out) and 0 < stopped < 1
    assert f"{stopped:.0%} stopped at a limit, {failed / made:.0%} of tool calls" in result.err

    tools = rollmill.query("run", "tool_errors")
    assert set(tools["tool"]) == {"half", "(unknown)", "(malformed)"}
    assert (tools["calls"].sum(), tools["errors"].sum()) == (made, failed)
    [faults] = rollmill.query("run", "format_errors").to_dicts()
    for name in ("think_format", "answer_format"):
        assert faults[name] == pytest.approx(stored[f"{name}_error_rate"], abs=1e-4)
    [cost] = rollmill.query("run", "tokens_per_kept_group").to_dicts()
    assert cost["prompt_tokens"] + cost["completion_tokens"] == stored["tokens"]
