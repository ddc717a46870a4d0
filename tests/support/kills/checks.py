"""What must hold of a run folder after any kill, and at its end."""

import hashlib
import json
from collections import Counter
from fractions import Fraction
from pathlib import Path

import pyarrow.parquet as pq

from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.query import query_table
from rollmill.pipeline.store.views import connect
from support.kills.servers import serial_of
from support.runs import groups_of, read

MAX_LOST_S = 2
_TABLES = ("rollouts", "evals", "tasks", "judgements", "metrics")
_VISIBLE = """
SELECT rollout_id || completion FROM rollouts UNION ALL SELECT rollout_id || completion FROM evals
UNION ALL SELECT judgement_id || reply FROM judgements
"""


class GuaranteeError(AssertionError):
    pass


def require(holds, broken):
    if not holds:
        raise GuaranteeError(broken)


def require_once(keys, what):
    twice = [key for key, count in Counter(keys).items() if count > 1]
    require(not twice, f"{what} is stored twice: {twice[:3]}")


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


class FolderChecker:
    """Checks a folder after each attempt of its run, and remembers what was there."""

    def __init__(self, run):
        self._run, self._files, self._rows = run, {}, set()

    def check(self, *, finished):
        run = self._run
        sealed = [file for table in _TABLES for file in (run / table).rglob("*") if file.is_file()]
        saved = list(run.glob("policies/[0-9]*/*"))
        files = {file.relative_to(run).as_posix(): sha256(file) for file in sealed + saved}
        require(self._files.items() <= files.items(), "a sealed file has changed or gone")
        rows = {file.relative_to(run).as_posix(): pq.read_table(file).num_rows for file in sealed}

        manifest = run / "manifest.json"
        listed = json.loads(manifest.read_text())["files"] if manifest.exists() else {}
        for name, entry in listed.items():
            found = (rows.get(name), files.get(name))
            require(found == (entry["rows"], entry["sha256"]), f"{name} differs from the manifest")
        if (run / "run.json").exists():
            with connect(RunFolder.existing(run)) as database:
                visible = [row for (row,) in database.execute(_VISIBLE).fetchall()]
            require_once(visible, "an answer")
            require(self._rows <= set(visible), "a row that was stored has gone")
            self._rows = set(visible)
        if finished:
            require(listed.keys() == rows.keys(), "the manifest does not list every file")
            left = [*run.glob("journal/*"), *run.glob("checkpoints"), *run.rglob("*.draft")]
            require(not left, f"unfinished work is left: {left}")
        self._files = files


def check_groups(run, by_round, size):
    groups = groups_of(read(run))
    require_once((row["rollout_id"] for group in groups for row in group), "a rollout")
    for group in groups:
        wanted = 1 if group[0]["source"] == "demonstration" else size
        whole = sorted(row["sample_index"] for row in group) == list(range(wanted))
        require(whole, f"group {group[0]['group_id']} is not whole")
    every = list(range(sum(by_round)))
    require(sorted(group[0]["task_index"] for group in groups) == every, "not every task once")
    require([group[0]["group_seq"] for group in groups] == every, "group_seq has a gap")
    counts = Counter(group[0]["round"] for group in groups)
    require(counts == dict(enumerate(by_round)), f"the rounds have {counts} groups")

    tasks = [task["task_hash"] for task in read(run, "tasks")]
    require_once(tasks, "a task")
    used = {row["task_hash"] for row in read(run) + read(run, "evals")}
    require(set(tasks) == used, "tasks and answers do not match")
    return len(groups)


def check_ladder(run):
    """Replays the documented rule over the stored scores. Returns how often the ladder moved."""
    rule = json.loads((run / "run.json").read_text())["recipe"]["curriculum"]
    level, recent, moves = rule["start"], [], 0
    for group in groups_of(row for row in read(run) if row["source"] == "sampled"):
        if group[0]["level"] == level:
            recent.append(Fraction(sum(row["correct"] for row in group), len(group)))
            recent = recent[-rule["window"] :]
            if len(recent) >= rule["min_groups"]:
                mean = sum(recent) / len(recent)
                up = mean > Fraction(str(rule["up_above"])) and level < rule["highest"]
                down = mean < Fraction(str(rule["down_below"])) and level > rule["lowest"]
                if up or down:
                    level, recent, moves = level + up - down, [], moves + 1
        stored = group[0]["ladder_level"]
        require(stored == level, f"the ladder is at {stored}, and its groups put it at {level}")
    return moves


def said_by(role, row):
    return [own["content"] for own in row["messages"][len(row["prompt"]) :] if own["role"] == role]


def check_episodes(run, log, calls):
    """Each answer must follow from the stored replies alone. `calls`: when each tool call ended."""
    for row in read(run):
        require((row["stop_reason"], row["turns"]) == ("done", 5), "an episode did not end well")
        first, second, third, fourth, _ = map(serial_of, said_by("assistant", row))
        wanted = [f"{first}", f"{first + third}", f"{second}", f"{second}", f"{second + fourth}"]
        answers = said_by("user", row) + said_by("tool", row)
        require([own.strip() for own in answers] == wanted, "an episode's state was not rebuilt")
    for times in calls.values():
        for ended_at in times[:-1]:
            killed_at = min(own for own in log.stopped_at.values() if own > ended_at - 0.5)
            require(killed_at - ended_at <= MAX_LOST_S, "a finished tool call was run again")
    restarts = [row for row in read(run, "metrics") if row["name"] == "restarted"]
    require(not restarts, f"{len(restarts)} episodes started afresh")


def check_payments(run, log):
    """Returns how long before its kill each lost answer was sent, and the tokens not counted."""
    answers = [row for row in read(run) + read(run, "evals") if row["source"] == "sampled"]
    judgements = read(run, "judgements")
    texts = [text for row in answers for text in said_by("assistant", row)]
    texts += [row["reply"] for row in judgements]
    stored = [serial_of(text) for text in texts]
    require_once(stored, "an answer")
    require_once(((row["group_id"], str(row["prompt"])) for row in judgements), "a judgement")
    stored, ages, kept_tokens = set(stored), [], 0
    require(
        stored <= {n for response in log.responses for n in response.serials},
        "an answer was made up",
    )
    for response in log.responses:
        if not (lost := set(response.serials) - stored):
            kept_tokens += response.tokens
            continue
        require(response.attempt in log.stopped_at, "an answer was lost, and nothing was killed")
        age = log.stopped_at[response.attempt] - response.sent_at
        require(age <= MAX_LOST_S, f"an answer from {age:.1f} s before a kill was paid for again")
        ages += [age] * len(lost)

    [spent] = query_table([RunFolder.existing(run)], "spending").to_pylist()
    billed = sum(response.tokens for response in log.responses)
    counted = spent["tokens"]
    require(
        kept_tokens <= counted <= billed, f"spending is {counted}, not {kept_tokens} to {billed}"
    )
    require(abs(spent["dollars"] - counted / 1e6) < 2e-6, "spending in dollars is off its tokens")
    return ages, billed - counted


def check_policies(run, log, rounds, tasks):
    records = [json.loads(file.read_text()) for file in sorted(run.glob("policies/*/policy.json"))]
    order = [(record["round"], record["version"]) for record in records]
    require(order == [(n, n + 1) for n in range(rounds)], f"rounds and policies are {order}")
    ids = [records[0]["parent_policy_id"], *(record["policy_id"] for record in records)]
    require([record["parent_policy_id"] for record in records] == ids[:-1], "a parent is wrong")

    rows, evals = read(run), read(run, "evals")
    for record in records:
        own = [row for row in rows if row["round"] == record["round"]]
        usable = sum(row["kept"] or row["source"] == "demonstration" for row in own)
        trained = sum(step["rollouts"] for step in record["steps"])
        require(trained == usable, f"round {record['round']} trained on {trained} of {usable} rows")
    served = {
        n: int(Path(response.adapter).name) for response in log.responses for n in response.serials
    }
    for row in (row for row in rows + evals if row["source"] == "sampled"):
        version = served[serial_of(row["completion"])]
        named = (row["version_start"], row["policy_id"])
        require(named == (version, ids[version]), "a row names a policy that did not sample it")
    evaluated = Counter(row["version_start"] for row in evals)
    require(evaluated == dict.fromkeys(range(rounds + 1), tasks), f"evaluations: {evaluated}")

    metrics = [row for row in read(run, "metrics") if row["stage"] != "spending"]
    wanted = {
        ("round", "finished"): rounds,
        ("generate", "groups"): len({row["round"] for row in rows if row["source"] == "sampled"}),
        ("evaluate", "accuracy"): rounds + 1,
        ("train", "loss"): sum(len(record["steps"]) for record in records),
    }
    counts = Counter((row["stage"], row["name"]) for row in metrics)
    for name, count in wanted.items():
        require(
            counts[name] == count, f"the metric {name} is there {counts[name]} of {count} times"
        )
