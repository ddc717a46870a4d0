"""The page's sections: what the policy learned, what was sampled, and what it cost."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

from rollmill.pipeline.datasets.report.database import QueryRow, ReportDatabase, summed
from rollmill.pipeline.datasets.report.elements import (
    Chart,
    Colour,
    PageSection,
    Series,
    counted,
    decimal,
    dollars,
    duration,
    percent,
    series,
    spaced,
    table,
    whole,
)
from rollmill.pipeline.text import shortened

_UPDATE_CHARTS = {
    "loss": "Loss",
    "entropy": "Entropy, in nats a token",
    "grad_norm": "Gradient norm",
    "reward": "Reward of the answers trained on",
    "kl": "Divergence from the base model",
    "reverse_kl": "Reverse KL to the teacher, in nats a token",
    "pair_accuracy": "Share of pairs moved the right way",
}
_MAX_TOOLS = 30
_INTERVAL = (("95% from", "low", percent), ("to", "high", percent))

_OUTCOME_COLOURS: dict[str, Colour] = {
    "kept": "main",
    "too_easy": "good",
    "too_hard": "warn",
    "error": "bad",
    "no_signal": "muted",
}
_STOP_COLOURS: dict[str, Colour] = {
    "done": "good",
    "max_turns": "warn",
    "max_tokens": "bad",
    "max_tool_calls": "second",
    "timeout": "muted",
}
_VERDICT_COLOURS: dict[str, Colour] = {
    "right": "good",
    "wrong": "warn",
    "other": "main",
    "cut off": "bad",
}


def learning_curve(database: ReportDatabase) -> PageSection | None:
    curve, win_rates = (
        sorted(database.newest_set(name), key=lambda row: row["version"])
        for name in ("learning_curve", "win_rate")
    )
    charts, tables, sentences = [], [], []
    policy = (("Policy", "version", whole), ("Tasks", "tasks", whole))
    if curve:
        title = "Mean score" if database.total("judged", held_out=True) else "Accuracy"
        baseline = series("Best constant answer", curve, "version", "constant_baseline")
        charts.append(_baseline_chart(f"{title} on held-out tasks", curve, "accuracy", baseline))
        columns = ((title, "accuracy", percent), *_INTERVAL)
        tables.append(table("By policy", database.newest_set("learning_curve"), *policy, *columns))
        sentences.append(_change_sentence(title, curve, "accuracy"))
    if win_rates:
        even = Series("Even", [row["version"] for row in win_rates], [0.5] * len(win_rates))
        charts.append(_baseline_chart("Win rate against the opponent", win_rates, "win_rate", even))
        counts = [(name.capitalize(), name, whole) for name in ("wins", "ties", "losses")]
        tables.append(
            table("Duels", win_rates, *policy, *counts, ("Win rate", "win_rate", percent))
        )
        sentences.append(_change_sentence("The model-labelled win rate", win_rates, "win_rate"))
    if not charts:
        return None
    chances = [row for row in database.newest_set("pass_at_k") if row["level"] is None]
    if any(row["k"] > 1 for row in chances):
        versions = sorted({row["version"] for row in chances})
        lines = [
            series(f"Policy {v}", [row for row in chances if row["version"] == v], "k", "pass_at_k")
            for v in sorted({versions[0], versions[-1]})
        ]
        charts.append(Chart("pass@k", "lines", lines, "k", y_unit="percent"))
    if len({row["eval_set"] for row in database.named("learning_curve")}) > 1:
        sentences.append("The run has several evaluation sets, and this is the newest.")
    return PageSection("learning", "Learning curve", " ".join(sentences), charts, tables)


def ladder(database: ReportDatabase) -> PageSection | None:
    stays = database.named("ladder")
    if not any(stay["moved_to"] is not None for stay in stays):
        return None
    path, groups = [], 0
    for stay in stays:
        path.append({"groups": groups, "level": stay["level"]})
        groups += stay["groups"]
    end = stays[-1]["level"] if stays[-1]["moved_to"] is None else stays[-1]["moved_to"]
    line = series("Level", [*path, {"groups": groups, "level": end}], "groups", "level")
    moves = sum(stay["moved_to"] is not None for stay in stays)
    return PageSection(
        "ladder",
        "Ladder",
        f"The level went from {stays[0]['level']} to {end}, in {counted(moves, 'move')}.",
        [Chart("Level", "lines", [replace(line, style="steps")], "Groups sampled", y_unit="whole")],
        [
            table(
                "Stays at a level",
                stays,
                ("Level", "level", whole),
                ("From round", "first_round", whole),
                ("Groups", "groups", whole),
                ("Moved to", "moved_to", whole),
            )
        ],
    )


def pass_rates(database: ReportDatabase) -> PageSection | None:
    rows = database.rows("pass_rates")
    [overall] = [row for row in rows if row["per"] == "all"]
    if not overall["groups"]:
        return None
    spread = database.rows("pass_rate_spread")
    kept, dropped = ([row for row in spread if row["kept"] == side] for side in (True, False))
    columns = [
        series("Kept", kept, "score", "groups", colour="main"),
        series("Dropped", dropped, "score", "groups", colour="muted"),
    ]
    width = spread[0]["width"] if spread else 1
    charts = [
        Chart("Groups by pass rate", "columns", columns, "Pass rate", "percent", "whole", width)
    ]
    for per in ("round", "level"):
        part = [row for row in rows if row["per"] == per and row[per] is not None]
        if len(part) > 1:
            line = [series("Pass rate", part, per, "pass_rate")]
            title, axis = f"Pass rate by {per}", per.capitalize()
            charts.append(
                Chart(title, "lines" if per == "round" else "columns", line, axis, y_unit="percent")
            )
    summary = (
        f"The pass rate is {percent(overall['pass_rate'])}: the mean score of a group, averaged "
        f"over {counted(overall['groups'], 'group')}. Errors are left out."
    )
    return PageSection("pass-rates", "Pass rates", summary, charts)


def funnel(database: ReportDatabase) -> PageSection | None:
    steps, outcomes = database.funnel(), database.outcomes()
    stored, kept = steps[0]["remaining"], steps[-1]["remaining"]
    if not stored:
        return None
    if not kept and curation(database):  # a selection for SFT, of which the filter has no say
        steps = [row for row in steps if row["stage"] != "filter"]
    labels = ["Stored"] + [
        f"{'Curation' if row['stage'] == 'curation' else 'Filter'}: {spaced(row['step'])}"
        for row in steps[1:]
    ]
    bars = Series("Rows", labels, [row["remaining"] for row in steps])
    charts = [Chart("Rows left after each step", "bars", [bars])]
    summary = curation(database) or (
        f"{kept:,} of {counted(stored, 'stored row')} are {database.kept_for}."
    )
    if outcomes:
        charts.append(_outcomes_chart(database))
        groups = counted(sum(outcomes.values()), "group")
        summary += f" In sampling, the filter kept {outcomes.get('kept', 0):,} of {groups}."
    return PageSection("funnel", "Funnel", summary, charts)


def errors(database: ReportDatabase) -> PageSection | None:
    if not (rows := database.named("errors")):
        return None
    causes = table(
        "By cause",
        rows,
        ("Status", "status", str),
        ("Answers", "rollouts", whole),
        ("Groups", "groups", whole),
        ("Commonest message", "commonest", lambda text: shortened(text or "", 300)),
    )
    failed = counted(sum(row["rollouts"] for row in rows), "answer")
    summary = f"{failed} {'failed' if database.is_unscored else 'got no score'}."
    return PageSection("errors", "Errors", summary, tables=[causes])


def episodes(database: ReportDatabase) -> PageSection | None:
    if not (rows := database.episodes()):
        return None
    rounds = [
        _episode_means(list(own)) | {"round": number}
        for number, own in groupby(rows, itemgetter("round"))
    ]
    reasons = [
        _episode_means(own) | {"reason": reason}
        for reason in _STOP_COLOURS
        if (own := [row for row in rows if row["stop_reason"] == reason])
    ]
    overall = _episode_means(rows)
    summary = (
        f"A scored episode has {decimal(overall['turns'])} turns on average, and "
        f"{percent(1 - overall['done'])} ended at a limit."
    )
    counts = (("Episodes", "episodes", whole), ("Turns", "turns", decimal))
    score = ("Mean score", "score", decimal)
    tables = [table("By stop reason", reasons, ("Stop reason", "reason", str), *counts, score)]
    if tools := database.tools():
        failures = ("Calls", "calls", whole), ("Failed", "error_rate", percent)
        error = ("Commonest error", "commonest", lambda text: shortened(text or "", 300))
        tables.append(table("By tool", tools[:_MAX_TOOLS], ("Tool", "tool", str), *failures, error))
    if overall["error_rate"] is not None:
        calls = counted(summed(rows, "calls"), "tool call")
        summary += f" {percent(overall['error_rate'])} of {calls} failed."
    charts = _episode_charts(rounds) if len(rounds) > 1 else []
    return PageSection("episodes", "Episodes", summary, charts, tables)


def lengths(database: ReportDatabase) -> PageSection | None:
    if not (spread := database.rows("length_spread")):
        return None
    unit, columns = database.length_unit, []
    for verdict, colour in _VERDICT_COLOURS.items():
        rows = [row for row in spread if row["verdict"] == verdict]
        columns.append(series(verdict.capitalize(), rows, "length", "replies", colour=colour))
    axis, width = unit.capitalize(), spread[0]["width"]
    charts = [Chart("Replies by length", "columns", columns, axis, "whole", "whole", width)]
    rounds = database.rows("lengths_by_round")
    if len(rounds) > 1:
        lines = [
            series("Mean", rounds, "round", "mean"),
            series("95th percentile", rounds, "round", "p95", colour="muted", style="dashed"),
        ]
        charts.append(Chart(f"Length by round, in {unit}", "lines", lines, "Round"))
    last = rounds[-1]
    subject = "an episode's replies together have" if database.episodes() else "a reply has"
    subject = f"In round {last['round']}, {subject}" if len(rounds) > 1 else subject.capitalize()
    summary = (
        f"{subject} {whole(last['mean'])} {unit} on average, and 95% have at most "
        f"{whole(last['p95'])}."
    )
    return PageSection("lengths", "Lengths", summary, charts)


def training(database: ReportDatabase) -> PageSection | None:
    policies = database.named("training")
    updates = [{**row, "update": n} for n, row in enumerate(database.named("updates"), 1)]
    if not updates:
        return None
    algo_of = {row["version"]: (row["algo"] or "unfinished").upper() for row in policies}
    by_algo: dict[str, list[QueryRow]] = {}
    for row in updates:
        by_algo.setdefault(algo_of[row["version"]], []).append(row)
    charts = []
    for key, title in _UPDATE_CHARTS.items():
        lines = [series(algo, rows, "update", key) for algo, rows in by_algo.items()]
        if any(line.y for line in lines):
            charts.append(Chart(title, "lines", lines, "Update"))
    if rounds := [row for row in database.named("rounds") if row["reverse_kl"] is not None]:
        line = series("Sampled replies", rounds, "round", "reverse_kl")
        charts.insert(0, Chart("Reverse KL to the teacher, by round", "lines", [line], "Round"))
    summary = table(
        "By policy",
        policies,
        ("Policy", "version", whole),
        ("Algorithm", "algo", lambda name: (name or "unfinished").upper()),
        ("Updates", "updates", whole),
        ("Rollouts", "rollouts", whole),
        ("Loss", "loss", decimal),
        ("Entropy", "entropy", decimal),
        ("Time", "seconds", duration),
    )
    sentence = ", then ".join(f"{counted(len(by_algo[a]), 'update')} of {a}" for a in by_algo)
    return PageSection("training", "Training", f"{sentence}.", charts, [summary])


def cost(database: ReportDatabase) -> PageSection | None:
    rows = database.rows("costs")
    columns: list[tuple[str, str, Callable[[Any], str]]] = [
        ("Work", "work", str),
        ("Replies", "replies", whole),
        ("Prompt tokens", "prompt_tokens", whole),
        ("Reply tokens", "completion_tokens", whole),
        ("Time", "seconds", duration),
        ("Dollars", "dollars", dollars),
    ]
    known = [column for column in columns if any(row[column[1]] is not None for row in rows)]
    if len(known) <= 2:
        return None
    sentences = []
    if tokens := total_tokens(database):
        prompts = "each turn's prompt" if database.episodes() else "a group's prompt once"
        sentences.append(f"{tokens:,} tokens in all, counting {prompts}.")
    sampled = _tokens_of(row for row in rows if row["work"] == "Sampling")
    if sampled and (kept := database.outcomes().get("kept")):
        sentences.append(f"Sampling took {whole(sampled / kept)} for each kept group.")
    if (spent := total_dollars(database)) is not None:
        sentences.append(f"The requests that have a price cost {dollars(spent)}.")
    return PageSection("cost", "Cost", " ".join(sentences), tables=[table("By work", rows, *known)])


# With what the page says in place of each, if it has no data.
_SECTIONS = (
    (learning_curve, "a learning curve (no policy was evaluated)"),
    (ladder, "a ladder (the level never moved)"),
    (pass_rates, "pass rates (no training group has an absolute score)"),
    (funnel, "a funnel (the run has no rollouts)"),
    (errors, None),
    (episodes, None),
    (lengths, None),
    (training, None),
    (cost, "costs (no tokens or times are stored)"),
)


def build_sections(database: ReportDatabase) -> tuple[list[PageSection], list[str]]:
    """Those that have data, and the notes on the others."""
    built = [(build(database), note) for build, note in _SECTIONS]
    sections = [section for section, _ in built if section]
    absent = [note for section, note in built if note and not section]
    return sections, [] if database.is_unscored else absent


def curation(database: ReportDatabase) -> str | None:
    """What it left, if it removed anything."""
    steps = database.funnel()
    if not (removed := sum(row["dropped"] for row in steps if row["stage"] == "curation")):
        return None
    [left] = database.rows("selected")
    return (
        f"Curation left {steps[0]['remaining'] - removed:,} of "
        f"{counted(steps[0]['remaining'], 'answer')}, to {counted(left['tasks'], 'task')}: "
        f"{left['passed']:,} of them passed, and {left['kept']:,} are {database.kept_for}."
    )


def total_tokens(database: ReportDatabase) -> int:
    return _tokens_of(database.rows("costs"))


def total_dollars(database: ReportDatabase) -> float | None:
    priced = [row["dollars"] for row in database.rows("costs") if row["dollars"] is not None]
    return sum(priced) if priced else None


def _baseline_chart(title: str, rows: list[QueryRow], key: str, baseline: Series) -> Chart:
    versions, values, low, high = (
        [row[k] for row in rows] for k in ("version", key, "low", "high")
    )
    line = Series("Policy, with 95% interval", versions, values, "main", low=low, high=high)
    level = replace(baseline, colour="muted", style="dashed")
    return Chart(title, "lines", [line, level], "Policy", y_unit="percent")


def _change_sentence(measure: str, rows: list[QueryRow], key: str) -> str:
    first, last = rows[0], rows[-1]
    tasks = counted(last["tasks"], "held-out task")
    if len(rows) == 1:
        return f"{measure} is {percent(last[key])} on {tasks}."
    return (
        f"{measure} went from {percent(first[key])} (policy {first['version']}) to "
        f"{percent(last[key])} (policy {last['version']}) on {tasks}."
    )


def _episode_means(rows: list[QueryRow]) -> QueryRow:
    """With each stop reason's share, under its name."""
    count, calls = summed(rows, "episodes"), summed(rows, "calls")
    means = {name: summed(rows, name) / count for name in ("turns", "score", "calls")}
    for reason in _STOP_COLOURS:
        means[reason] = summed((r for r in rows if r["stop_reason"] == reason), "episodes") / count
    error_rate = summed(rows, "errors") / calls if calls else None
    return means | {"episodes": count, "error_rate": error_rate}


def _episode_charts(rounds: list[QueryRow]) -> list[Chart]:
    lines = [series("Turns", rounds, "round", "turns")]
    failed = series("Failed", rounds, "round", "error_rate", colour="bad")
    shares = [
        series(spaced(reason).capitalize(), rounds, "round", reason, colour=colour)
        for reason, colour in _STOP_COLOURS.items()
        if any(row[reason] for row in rounds)
    ]
    charts = [Chart("Stop reasons", "columns", shares, "Round", y_unit="percent")]
    if failed.y:
        lines.append(series("Tool calls", rounds, "round", "calls", style="dashed"))
        charts.append(Chart("Tool calls that failed", "lines", [failed], "Round", y_unit="percent"))
    return [Chart("Turns of an episode", "lines", lines, "Round"), *charts]


def _tokens_of(rows: Iterable[QueryRow]) -> int:
    return sum(row[kind] or 0 for row in rows for kind in ("prompt_tokens", "completion_tokens"))


def _outcomes_chart(database: ReportDatabase) -> Chart:
    outcomes, rows = database.outcomes(), database.rows("outcomes")
    sizes: dict[int, int] = {}
    for row in rows:
        sizes[row["round"]] = sizes.get(row["round"], 0) + row["groups"]
    if len(sizes) == 1:
        bars = Series(
            "Groups", [spaced(name).capitalize() for name in outcomes], list(outcomes.values())
        )
        return Chart("Groups by outcome", "bars", [bars])
    columns = []
    for name in sorted(outcomes, key=lambda name: name != "kept"):
        groups = {row["round"]: row["groups"] for row in rows if row["outcome"] == name}
        shares = [{"round": n, "share": groups.get(n, 0) / size} for n, size in sizes.items()]
        label, colour = spaced(name).capitalize(), _OUTCOME_COLOURS.get(name)
        columns.append(series(label, shares, "round", "share", colour=colour))
    return Chart("Groups by outcome", "columns", columns, "Round", y_unit="percent")
