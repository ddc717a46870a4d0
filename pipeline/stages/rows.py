"""Joins a task, an answer and its verdict into the rows that are stored."""

import json
from typing import Any

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.task import Task, TaskKey, Verdict
from rollmill.pipeline.text import storable
from rollmill.schemas.records import TaskRecord


def task_columns(run_id: str, env: Environment, task: Task) -> dict[str, Any]:
    """Those that the task's own row shares with its rollouts."""
    return {
        "run_id": run_id,
        "task_id": task.id or task.content_hash,
        "task_hash": task.content_hash,
        "prompt_hash": task.prompt_hash,
        "env": env.settings.name,
        "level": task.level,
        "task_prompt": task.prompt,
        "answer": task.answer,
        "metadata": _json(task.metadata),
    }


def task_record(columns: dict[str, Any], task: Task, key: TaskKey) -> TaskRecord:
    payload = None if task.payload is None else _json(task.payload)
    return TaskRecord(**columns, split=key.split, payload=payload)


def verdict_columns(verdict: Verdict) -> dict[str, Any]:
    return {
        "status": verdict.status,
        "error": verdict.error and storable(verdict.error),
        "correct": verdict.correct,
        "score": verdict.score,
        "reward": verdict.score if verdict.reward is None else verdict.reward,
        "reward_parts": verdict.reward_parts and _json(verdict.reward_parts),
        "given_answer": verdict.given_answer,
        "format_error": verdict.format_error,
    }


def _json(value: object) -> str:
    return storable(json.dumps(value, ensure_ascii=False))
