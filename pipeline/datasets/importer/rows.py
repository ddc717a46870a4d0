"""Gives a line's rollouts their ids and the filter's marks, and makes their tasks' rows."""

import json
from collections.abc import Iterator
from typing import Any

from rollmill.pipeline.curriculum.filter import mark_group
from rollmill.pipeline.datasets.importer.lines import Line
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.recipe.fields import FilterSettings
from rollmill.pipeline.rollouts.group import group_id
from rollmill.schemas.records import Rollout, TaskRecord

_OF_THE_TASK = (
    *("run_id", "task_id", "task_hash", "prompt_hash", "env"),
    *("level", "task_prompt", "answer", "metadata"),
)


def rollouts_of(line: Line, place: int, description: dict[str, Any]) -> list[Rollout]:
    name = group_id(description["run_id"], place, 0)
    shared = {
        "run_id": description["run_id"],
        "group_id": name,
        "group_seq": place,
        "task_index": place,
        "group_size": len(line.rollouts),
        "round": 0,
        "source": "imported",
        "env": description["import"]["env"] or line.env,
        "model": description["recipe"]["policy"]["model"],
        "tokenizer_hash": description["tokenizer_hash"],
        "temperature": description["import"]["temperature"],
    }
    rows = []
    for index, own in enumerate(line.rollouts):
        # A payload is this group's alone, so the group gets a task of its own.
        task = [own.get(key) for key in ("prompt_hash", "answer", "task_id", "level")]
        derived = {
            "rollout_id": f"{name}-{index}",
            "sample_index": index,
            "task_hash": stable_hash(*task, place if line.payload else None),
            "task_id": own.get("task_id") or own["prompt_hash"],
            "prompt": own["task_prompt"],
            "metadata": json.dumps(own["metadata"], ensure_ascii=False),
        }
        rows.append(Rollout(**(shared | own | derived)))
    mark_group(rows, FilterSettings())
    if line.pass_rate is not None:
        for row in rows:
            row.pass_rate = line.pass_rate
    return rows


def new_tasks(rows: list[Rollout], line: Line, known: set[int]) -> Iterator[TaskRecord]:
    for row in rows:
        if (short_hash := int(row.task_hash[:15], 16)) not in known:
            known.add(short_hash)
            has_payload = line.payload and row is rows[0]
            payload = json.dumps(line.payload, ensure_ascii=False) if has_payload else None
            columns = {name: getattr(row, name) for name in _OF_THE_TASK}
            yield TaskRecord(**columns, split="train", payload=payload)
