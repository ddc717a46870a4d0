"""The sections on what the policy learned."""

from dataclasses import replace

from rollmill.pipeline.datasets.report.database import Database, Row
from rollmill.pipeline.datasets.report.parts import Chart, Section, Series, series, table
from rollmill.pipeline.datasets.report.wording import counted, decimal, duration, percent, whole

_UPDATE_CHARTS = {
    "loss": "Loss",
    "entropy": "Entropy, in nats a token",
    "grad_norm": "Gradient norm",
    "reward": "Reward of the answers trained on",
    "kl": "Divergence from the base model",
    "pair_accuracy": "Share of pairs moved the right way",
}
_INTERVAL = (("95% from", "low", percent), ("to", "high", percent))


def learning_curve(database: Database) -> Section | None:
    curve, duels = (
        sorted(database.newest_set(name), key=lambda row: row["version"])
        for name in ("learning_curve", "win_rate")
    )
    charts, tables, sentences = [], [], []
    policy = (("Policy", "version", whole), ("Tasks", "tasks", whole))
    if curve:
        title = "Mean score" if database.total("judged", held_out=True) else "Accuracy"
        baseline = series("Best constant answer", curve, "version", "constant_baseline")
        charts.append(_against(f"{title} on held-out tasks", curve, "accuracy", baseline))
        columns = ((title, "accuracy", percent), *_INTERVAL)
        tables.append(table("By policy", database.newest_set("learning_curve"), *policy, *columns))
        sentences.append(_movement(title, curve, "accuracy"))
    if duels:
        even = Series("Even", [row["version"] for row in duels], [0.5] * len(duels))
        charts.append(_against("Win rate against the opponent", duels, "win_rate", even))
        counts = [(name.capitalize(), name, whole) for name in ("wins", "ties", "losses")]
        tables.append(table("Duels", duels, *policy, *counts, ("Win rate", "win_rate", percent)))
        sentences.append(_movement("The model-labelled win rate", duels, "win_rate"))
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
    return Section("learning", "Learning curve", " ".join(sentences), charts, tables)


def ladder(database: Database) -> Section | None:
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
    return Section(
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


def training(database: Database) -> Section | None:
    policies = database.named("training")
    updates = [{**row, "update": n} for n, row in enumerate(database.named("updates"), 1)]
    if not updates:
        return None
    algo_of = {row["version"]: (row["algo"] or "unfinished").upper() for row in policies}
    by_algo: dict[str, list[Row]] = {}
    for row in updates:
        by_algo.setdefault(algo_of[row["version"]], []).append(row)
    charts = []
    for key, title in _UPDATE_CHARTS.items():
        lines = [series(algo, rows, "update", key) for algo, rows in by_algo.items()]
        if any(line.y for line in lines):
            charts.append(Chart(title, "lines", lines, "Update"))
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
    return Section("training", "Training", f"{sentence}.", charts, [summary])


def _against(title: str, rows: list[Row], key: str, baseline: Series) -> Chart:
    versions, values, low, high = (
        [row[k] for row in rows] for k in ("version", key, "low", "high")
    )
    line = Series("Policy, with 95% interval", versions, values, "main", low=low, high=high)
    level = replace(baseline, colour="muted", style="dashed")
    return Chart(title, "lines", [line, level], "Policy", y_unit="percent")


def _movement(measure: str, rows: list[Row], key: str) -> str:
    first, last = rows[0], rows[-1]
    tasks = counted(last["tasks"], "held-out task")
    if len(rows) == 1:
        return f"{measure} is {percent(last[key])} on {tasks}."
    return (
        f"{measure} went from {percent(first[key])} (policy {first['version']}) to "
        f"{percent(last[key])} (policy {last['version']}) on {tasks}."
    )
