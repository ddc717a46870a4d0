"""The sections on what the policy learned: held-out results and the trainer's updates."""

from dataclasses import replace

from rollmill.pipeline.datasets.report.database import QueryRow, ReportDatabase
from rollmill.pipeline.datasets.report.elements import (
    Chart,
    PageSection,
    Series,
    counted,
    decimal,
    duration,
    percent,
    series,
    table,
    whole,
)

_UPDATE_CHARTS = {
    "loss": "Loss",
    "entropy": "Entropy, in nats a token",
    "grad_norm": "Gradient norm",
    "reward": "Reward of the answers trained on",
    "kl": "Divergence from the base model",
    "reverse_kl": "Reverse KL to the teacher, in nats a token",
    "pair_accuracy": "Share of pairs moved the right way",
}
_INTERVAL = (("95% from", "low", percent), ("to", "high", percent))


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
