"""Joins a task, an answer and its verdict into the rows that are stored."""

import json
from typing import Any

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.task import Split, Task
from rollmill.pipeline.envs.user_code import short_name
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.pipeline.text import storable
from rollmill.schemas.records import Rollout, TaskRecord

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def task_columns(run_id: str, env: Environment, task: Task) -> dict[str, Any]:
    """Those that the task's own row shares with its rollouts."""
    return {
        "run_id": run_id,
        "task_id": task.id or task.content_hash,
        "task_hash": task.content_hash,
        "prompt_hash": task.prompt_hash,
        "env": short_name(env.settings.name),
        "level": task.level,
        "task_prompt": task.prompt,
        "answer": task.answer,
        "metadata": _json(task.metadata),
    }


def task_record(columns: dict[str, Any], task: Task, split: Split) -> TaskRecord:
    payload = None if task.payload is None else _json(task.payload)
    return TaskRecord(**columns, split=split, payload=payload, original_prompt=task.original_prompt)


def reply_of(row: Rollout, max_tokens: int) -> Reply:
    assert row.completion is not None
    share_of_limit = (row.completion_tokens or 0) / max_tokens
    return Reply(row.completion, row.finish_reason == "length", share_of_limit, row.prefill)


def set_verdict(row: Rollout, verdict: Verdict) -> None:
    row.status, row.error = verdict.status, verdict.error and storable(verdict.error)
    row.correct, row.score = verdict.correct, verdict.score
    row.reward = verdict.score if verdict.reward is None else verdict.reward
    row.reward_parts = _json(verdict.reward_parts) if verdict.reward_parts else None
    row.given_answer = verdict.given_answer and storable(verdict.given_answer)
    row.format_error = verdict.format_error


def _json(value: object) -> str:
    return storable(_ENCODER.encode(value))
