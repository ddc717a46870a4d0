"""Run folders whose rows a test dictates. As they come, the rows are those of a healthy run."""

import json
import random
from pathlib import Path

from rollmill.pipeline.curriculum.filter import mark_group
from rollmill.pipeline.recipe.schema import FilterSettings
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.writer import RunWriter
from rollmill.schemas import FORMAT_VERSION
from rollmill.schemas.records import EvalRollout, Judgement, Metric, Rollout


def tool(name, **parameters):
    schema = {"type": "object", "properties": parameters, "required": list(parameters)}
    function = {"name": name, "description": f"Does {name}.", "parameters": schema}
    return {"type": "function", "function": function}


TOOLS = [
    tool("add", a={"type": "integer"}, b={"type": "integer"}),
    tool("search", query={"type": "string"}, sites={"type": "array", "items": {"type": "string"}}),
]


def answer(task, index, right, group, kind=Rollout, **columns):
    gold = str(task % 7)
    given = gold if right else f"{task % 7 + 1 + index}"
    prompt = [{"role": "user", "content": f"Answer briefly. What is puzzle {task}?"}]
    usual = {
        "run_id": "made-up",
        "rollout_id": f"{group}-{index}",
        "group_id": group,
        "task_id": f"task-{task}",
        "task_index": task,
        "task_hash": f"hash-{task}",
        "prompt_hash": f"hash-{task}",
        "sample_index": index,
        "group_seq": task,
        "env": "puzzles",
        "level": 1,
        "prompt": prompt,
        "task_prompt": prompt,
        "completion": f"<think>pondering {task}</think>It is {given}.",
        "answer": gold,
        "given_answer": given,
        "finish_reason": "stop",
        "correct": right,
        "score": float(right),
        "reward": float(right),
        "prompt_tokens": 10,
        "completion_tokens": random.Random(f"{group}-{index}").randrange(20, 60),
    }
    return kind(**(usual | columns))


def groups(count=60, right=lambda task: 2, change=lambda row: None, size=4, rounds=1):
    """`right` says how many of a task's answers are, and `change` edits a row before the filter."""
    rows = []
    for task in range(count):
        place = {"round": 1 + task * rounds // count, "group_size": size}
        group = [answer(task, n, n < right(task), f"g{task}", **place) for n in range(size)]
        for row in group:
            change(row)
        mark_group(group, FilterSettings(min_pass_rate=0.2, max_pass_rate=0.8))
        rows += group
    return rows


def said(content):
    return {"role": "assistant", "content": content}


def called(name, arguments, result, content="", id="call_0"):
    """A turn with one tool call, and its result. Text for `arguments` is stored as it is."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": text}}
    answered = {"role": "tool", "content": result, "tool_call_id": id}
    return [said(content) | {"tool_calls": [call]}, answered]


def as_episode(row, after_prompt, stop_reason="done", tools=TOOLS):
    """Makes these messages the row's, with all the columns that follow from them."""
    replies = [own for own in after_prompt if own["role"] == "assistant"]
    results = [own["content"] for own in after_prompt if own["role"] == "tool"]
    row.messages, row.completion = [*row.prompt, *after_prompt], replies[-1]["content"]
    row.tools = json.dumps(tools) if tools else None
    row.turns, row.stop_reason = len(replies), stop_reason
    row.tool_call_count = sum(len(own.get("tool_calls", ())) for own in replies)
    row.tool_error_count = sum(result.startswith("Error:") for result in results)
    origins = (["sampled", "environment"] * len(replies))[:-1]
    row.segments = [_segment(row, origin, None) for origin in origins]
    return row


def use_tools(row):
    """A `change` for `groups`. Sample 1 gets an error, and 3 a malformed call and no last reply."""
    task, index = row.task_index, row.sample_index
    turns = called("add", {"a": task, "b": index}, str(task + index), "<think>Sum.</think>")
    found = "Error: no such site" if index == 1 else f"Page {task} is about puzzles."
    turns += called("search", {"query": f"puzzle {task}", "sites": ["a"]}, found, id="call_1")
    if index == 3:
        malformed = called("", '{"name": "add", "argu', "Error: not valid JSON", id="call_2")
        return as_episode(row, turns + malformed, "max_turns")
    return as_episode(row, [*turns, said(row.completion)])


def _segment(row, origin, length):
    policy = {"version": row.version_start, "policy_id": row.policy_id}
    return {"length": length, "origin": origin} | (
        policy if origin == "sampled" else dict.fromkeys(policy)
    )


def _as_one_turn(row):
    if row.completion is None:
        row.turns, row.stop_reason = 0, "error"
        return
    row.messages, row.turns = [*row.prompt, said(row.completion)], 1
    row.stop_reason = "max_tokens" if row.finish_reason == "length" else "done"
    row.segments = [_segment(row, "sampled", row.completion_tokens)]


def evaluation(version, accuracy, tasks=100, **columns):
    own = {"eval_id": f"set-{version}", "eval_set": "set", "version_start": version}
    own |= {"round": version, "group_size": 1, **columns}
    return [
        answer(task, 0, task < accuracy * tasks, f"e{version}-{task}", EvalRollout, **own)
        for task in range(tasks)
    ]


def duels(won, tasks=40):
    rows = evaluation(1, 0, tasks, score_kind="relative", opponent_policy_id="first", correct=None)
    for row in rows:
        row.score = 1.0 if row.task_index < won * tasks else -1.0
    return rows


def votes(first_share, count=100, **columns):
    return [
        Judgement(
            **{
                "run_id": "made-up",
                "judgement_id": f"j{n}",
                "group_id": f"g{n // 2}",
                "round": 1,
                "role": "judge",
                "kind": "pairwise",
                "rollout_ids": [f"g{n // 2}-{n % 2}", f"g{n // 2}-{1 - n % 2}"],
                "prompt": [],
                "reply": f"It is clearer, by vote {n}.",
                "verdict": '"A"' if n < first_share * count else '"B"',
                "model": "judge",
                "temperature": 0.0,
                **columns,
            }
        )
        for n in range(count)
    ]


def metric(stage, name, round=1, **columns):
    return Metric(run_id="made-up", stage=stage, round=round, name=name, **columns)


def spent(device, **seconds):
    """`waiting__disk=3` is 3 s of `waiting/disk`."""
    named = ((name.replace("__", "/"), value) for name, value in seconds.items())
    return [metric("time", name, text=device, value=value) for name, value in named]


def updates(entropies, algo="grpo"):
    steps = [
        metric("train", "entropy", version=1, step=n, value=e) for n, e in enumerate(entropies)
    ]
    return [*steps, metric("train", "algo", version=1, text=algo)]


def healthy():
    learning = [*evaluation(0, 0.4), *evaluation(1, 0.7), *updates([1.0] * 30)]
    return [*groups(rounds=2), *learning, *votes(0.5)]


def new_run(path, model="some/model"):
    Path(path).mkdir()
    recipe = {"env": {"name": "puzzles"}, "policy": {"model": model}}
    description = {"format_version": FORMAT_VERSION, "run_id": "made-up", "recipe": recipe}
    description |= {"command": "generate", "model_revision": None}
    Path(path, "run.json").write_text(json.dumps(description))
    return RunWriter(RunFolder(Path(path).absolute()))


def write_run(path, records, **description):
    """A row that is no episode gets the columns of a plain answer, after a test's edits."""
    records = list(records)
    for row in records:
        if isinstance(row, Rollout) and row.turns is None:
            _as_one_turn(row)
    writer = new_run(path, **description)
    writer.commit(records)
    writer.close()
    return path
