"""The groups in the page's browser: a seeded sample of every outcome, bounded in size."""

from collections.abc import Iterator
from dataclasses import dataclass

import orjson

from rollmill.pipeline.datasets.passages import Passage, passages, split_thinking, tool_lines
from rollmill.pipeline.datasets.report.database import QueryRow, ReportDatabase

_MAX_ANSWERS = 16
_MAX_JUDGEMENTS = 24
_MAX_MESSAGES = 8
_TEXT_CHARS = 4000
_REASON_CHARS = 1500
_BYTES_PER_GROUP = 12_000
_MAX_PASSAGES = 240
_EPISODE_CHARS = 20_000
_BYTES_OF_ONE_GROUP = 150_000

_COLUMNS = """
    rollout_id, sample_index, group_size, env, round, level, version_start, task_id, task_prompt,
    answer, variant, completion, given_answer, finish_reason, status, error, format_error, correct,
    score, reward, reward_parts, removed, drop_reason, completion_tokens, turns, stop_reason, tools,
    tool_error_count,
    if(len(messages) > len(prompt) + 1 OR tools IS NOT NULL, messages[len(prompt) + 1:], NULL)
        AS messages
"""
_ROLLOUTS = f"""
SELECT group_id, false AS opponent, {_COLUMNS} FROM stored
WHERE group_id IN (SELECT unnest($groups))
QUALIFY row_number() OVER (PARTITION BY group_id ORDER BY sample_index) <= {_MAX_ANSWERS}
"""
_EVALS = f"""
WITH chosen AS (
    SELECT DISTINCT group_id AS chosen_id, eval_set, task_index FROM evals
    WHERE group_id IN (SELECT unnest($groups))
)
SELECT chosen_id AS group_id, group_id <> chosen_id AS opponent, {_COLUMNS}
FROM evals JOIN chosen USING (eval_set, task_index)
WHERE sample_index < {_MAX_ANSWERS} AND (evals.group_id = chosen_id OR eval_id LIKE '%-opponent')
"""
_JUDGEMENTS = f"""
SELECT group_id, kind, rollout_ids, status, error, verdict, reply,
       count(*) OVER (PARTITION BY group_id) AS of_group
FROM stored_judgements
WHERE role = 'judge' AND group_id IN (SELECT unnest($groups))
QUALIFY row_number() OVER (
    PARTITION BY group_id ORDER BY list_sort(rollout_ids), rollout_ids, vote, attempt, judgement_id
) <= {_MAX_JUDGEMENTS}
"""


@dataclass(frozen=True)
class GroupSample:
    groups: list[QueryRow]
    totals: dict[str, int]
    """The run's groups, by outcome."""


def sample_groups(database: ReportDatabase, limit: int, seed: int) -> GroupSample:
    outcomes = database.rows("candidates", seed=f"{seed}:", limit=max(1, limit))
    chosen = _interleaved(outcomes)[:limit]
    groups: dict[str, QueryRow] = {
        name: {"id": name, "outcome": row["outcome"], "answers": [], "judgements": []}
        for name, row in chosen
    }
    for held_out, sql in ((False, _ROLLOUTS), (True, _EVALS)):
        names = [name for name, row in chosen if row["held_out"] == held_out]
        for row in _streamed(database, sql, names):
            group = groups[row["group_id"]]
            group["answers"].append(_answer(row))
            if not row["opponent"] and "prompt" not in group:
                group |= _task(row)
    for row in _streamed(database, _JUDGEMENTS, list(groups)):
        groups[row["group_id"]]["judgement_count"] = row["of_group"]
        groups[row["group_id"]]["judgements"].append(_judgement(row))

    shown: list[QueryRow] = []
    room = limit * _BYTES_PER_GROUP
    for group in (group for group in groups.values() if "prompt" in group):
        group["answers"].sort(
            key=lambda answer: (answer["opponent"], answer["index"], answer["id"])
        )
        group["judgements"].sort(key=lambda one: (sorted(one["about"]), one["about"], one["text"]))
        while len(orjson.dumps(group["answers"])) > _BYTES_OF_ONE_GROUP and group["answers"][2:]:
            group["answers"].pop()
        room -= len(orjson.dumps(group))
        if room < 0 and len(shown) >= len(outcomes):
            break
        shown.append(group)
    return GroupSample(shown, {row["outcome"]: row["groups"] for row in outcomes})


def _interleaved(outcomes: list[QueryRow]) -> list[tuple[str, QueryRow]]:
    """Each outcome first gives one group; then those sampled for training give three for one."""
    turns = []
    for place, row in enumerate(outcomes):
        pace = 3 if row["held_out"] or row["outcome"] == "demonstration" else 1
        turns += [(turn * pace, place, name) for turn, name in enumerate(row["group_ids"])]
    return [(name, outcomes[place]) for _, place, name in sorted(turns)]


def _streamed(database: ReportDatabase, sql: str, groups: list[str]) -> Iterator[QueryRow]:
    """So that a text is clipped before the next ones are read."""
    if groups:
        yield from database.stream(sql, {"groups": groups})


def _task(row: QueryRow) -> QueryRow:
    messages = row["task_prompt"] or []
    return {
        "task": _clipped(row["task_id"], 80),
        "env": row["env"],
        "round": row["round"],
        "level": row["level"],
        "policy": row["version_start"],
        "size": row["group_size"],
        "gold": _clipped(row["answer"], 300),
        "prompt": [
            {"role": message["role"], "text": _clipped(message["content"] or "", _TEXT_CHARS)}
            for message in messages[-_MAX_MESSAGES:]
        ],
        "earlier_messages": max(0, len(messages) - _MAX_MESSAGES),
        "tools": _clipped("\n".join(tool_lines(row["tools"])), _TEXT_CHARS),
    }


def _answer(row: QueryRow) -> QueryRow:
    thinking, text = split_thinking("" if row["messages"] else row["completion"] or "")
    return {
        "id": row["rollout_id"],
        "index": row["sample_index"],
        "opponent": row["opponent"],
        "thinking": _clipped(thinking, _TEXT_CHARS),
        "text": _clipped(text, _TEXT_CHARS),
        **(_episode(row) if row["messages"] else {}),
        "given": _clipped(row["given_answer"], 80),
        "correct": row["correct"],
        "score": row["score"],
        "reward": row["reward"],
        "parts": _clipped(row["reward_parts"], 300),
        "tokens": row["completion_tokens"],
        "error": _failure(row),
        "cut_off": row["finish_reason"] == "length",
        "format_error": _clipped(row["format_error"], 80),
        "removed": (row["drop_reason"] or "no reason given") if row["removed"] else None,
        "primed": row["variant"] == "primed",
    }


def _episode(row: QueryRow) -> QueryRow:
    shown = list(passages(row["messages"]))
    if (left_out := len(shown) - _MAX_PASSAGES) > 0:
        half = _MAX_PASSAGES // 2
        gap = f"{left_out:,} messages and calls are left out. `rollmill show` prints them all."
        shown[half:-half] = [Passage("message", shown[half].turn, "…", gap)]
    limit = _fair_limit([len(passage.text) for passage in shown])
    return {
        "passages": [[own.kind, own.turn, own.label, _clipped(own.text, limit)] for own in shown],
        "turns": row["turns"],
        "limit": None if row["stop_reason"] in ("done", "error") else row["stop_reason"],
        "tool_errors": row["tool_error_count"],
    }


def _fair_limit(lengths: list[int]) -> int:
    """The greatest at which the texts fit an episode's room: only the longest are clipped."""
    room = _EPISODE_CHARS
    for place, length in enumerate(sorted(min(own, _TEXT_CHARS) for own in lengths)):
        if length > (share := room // (len(lengths) - place)):
            return share
        room -= length
    return _TEXT_CHARS


def _judgement(row: QueryRow) -> QueryRow:
    return {
        "about": row["rollout_ids"] or [],
        "pairwise": row["kind"] == "pairwise",
        "verdict": _clipped(row["verdict"], 300),
        "error": _failure(row),
        "text": _clipped(row["reply"] or "", _REASON_CHARS),
    }


def _failure(row: QueryRow) -> str | None:
    if row["status"] == "ok":
        return None
    return _clipped(": ".join(filter(None, [row["status"], row["error"]])), 500)


def _clipped(text: str | None, limit: int) -> str | None:
    """Loses the middle, as a reply's verdict is at its end."""
    if text is None or len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"
