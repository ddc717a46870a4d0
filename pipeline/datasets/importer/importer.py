"""`rollmill import`: stores a file's groups in order, so that a stopped import can resume."""

import json
import logging
import math
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import ValidationError

from rollmill.pipeline.curriculum.filter import mark_group
from rollmill.pipeline.datasets.importer.atropos import ImportedGroup
from rollmill.pipeline.datasets.importer.conversations import TokenDecoder
from rollmill.pipeline.datasets.importer.examples import EXAMPLE_COLUMNS
from rollmill.pipeline.datasets.importer.lines import read_groups
from rollmill.pipeline.durable import write_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.inputs.rows import fingerprint
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.paths import expanded, is_url
from rollmill.pipeline.recipe.schema import FilterSettings, Recipe
from rollmill.pipeline.rollouts.group import group_id
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.formats import as_migrated
from rollmill.pipeline.store.lock import locked
from rollmill.pipeline.store.run_settings import Invocation, describe, different_run_error
from rollmill.pipeline.store.sources import scan_table
from rollmill.pipeline.store.writer import RunWriter
from rollmill.schemas.records import Rollout, TaskRecord
from rollmill.schemas.tables import TASK_COLUMNS

log = logging.getLogger(__name__)


_LOG_EVERY_S = 10
_OTHER_COLUMNS = ("id", "task_id", "label", "correct", "reward", "score")
_MUST_MATCH_ON_RESUME = {
    "tasks_hash": "file",
    "model_revision": "--model",
    "env": "--env",
    "correct_from": "--correct-from",
    "temperature": "--temperature",
    "encoding": "--encoding",
    "columns": "--columns",
    "plain_text": "--plain-text",
}


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    file: str
    model: str | None = None
    env: str | None = None
    correct_from: float | None = None
    temperature: float | None = None
    skip_bad_lines: bool = False
    encoding: str | None = None
    split: str | None = None
    config: str | None = None
    revision: str | None = None
    sheet: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    plain_text: bool = False
    for_training: bool = False
    """The train split is the default, and the same file always gives the same run."""

    def __post_init__(self) -> None:
        if not self.file:
            raise InputError("Name a file to import.")
        for flag, value in (("correct-from", self.correct_from), ("temperature", self.temperature)):
            if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
                raise InputError(f"--{flag} is a finite number, not {value!r}.")
        if unknown := sorted(self.columns.keys() - {*EXAMPLE_COLUMNS, *_OTHER_COLUMNS}):
            raise InputError(
                f"--columns takes OURS=YOURS, and {unknown[0]!r:.40} is none of ours, such as "
                "prompt, completion, messages, chosen, rejected, system or text."
            )
        if (self.temperature or 0) < 0:
            raise InputError(f"--temperature is 0 or more, not {self.temperature}.")


def import_file(options: ImportOptions, folder: RunFolder) -> dict[str, int]:
    """Gives the counts that run.json holds once the import is whole."""
    try:
        names = ("encoding", "split", "config", "revision", "sheet", "columns")
        source = Source(path=options.file, **{name: getattr(options, name) for name in names})
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Value error, ")
        raise InputError(f"--{fault['loc'][0]}: {cause}.") from None
    with locked(folder):
        content = fingerprint(source)
        decoder = TokenDecoder(_model_name(options.model)) if options.model else None
        identities: dict[str, Any] = {
            "model_revision": decoder and decoder.model.revision,
            "tokenizer_hash": decoder and decoder.chat.tokenizer_hash,
            "template_hash": decoder and decoder.chat.template_hash,
            "adapter_hash": None,
            "code_hashes": [],
            "tasks_hash": content,
        }
        own = {
            name: getattr(options, name)
            for name in ("env", "correct_from", "temperature", "encoding")
        } | {"columns": options.columns or None, "plain_text": options.plain_text or None}
        description = _stored_description(folder, identities | own)
        if description and description["import"]["counts"]:
            log.info("%s holds this import already.", folder.path)
            return dict(description["import"]["counts"])

        counts = Counter(skipped_lines=0)
        groups = read_groups(
            *(source, decoder, options.correct_from, options.skip_bad_lines, counts),
            plain_text=options.plain_text,
            purpose="train" if options.for_training else None,
        )
        first = next(groups)
        log.info("%s %s", "Resuming" if description else "Writing to", folder.path)
        if description is None:
            description = _describe(options.env or first.env, decoder, identities)
            name = options.file if is_url(options.file) else Path(options.file).name
            part = {key: getattr(options, key) for key in ("split", "config", "revision", "sheet")}
            description["import"] = own | part | {"file": name, "counts": None}
            if options.for_training:  # a training that its mirror restores imports it again
                description["run_id"] = stable_hash(content, own)[:16]
            write_json(folder.description_file, description)
        try:
            _store(chain([first], groups), folder, description, counts)
        except InputError:
            _clear(folder)  # a mended file is another file, which could not resume this
            raise
        description["import"]["counts"] = dict(counts)
        write_json(folder.description_file, description)
        return dict(counts)


def _model_name(model: str) -> str:
    folder = expanded(model)
    return str(folder.absolute()) if folder.is_dir() else model


def _stored_description(folder: RunFolder, wanted: dict[str, Any]) -> dict[str, Any] | None:
    if not folder.is_run():
        return None
    stored = RunFolder.existing(folder.path).description()
    if stored["command"] != "import":
        raise different_run_error(f"it was made by `rollmill {stored['command']}`")
    for key, words in _MUST_MATCH_ON_RESUME.items():
        if (stored | stored["import"]).get(key) != wanted[key]:
            raise different_run_error(f"it was imported with another {words}")
    return as_migrated(stored)  # as the writer will leave it


def _describe(env: str, decoder: TokenDecoder | None, identities: dict[str, Any]) -> dict[str, Any]:
    recipe = Recipe.model_validate({"env": {"name": env}, "policy": {"model": "unknown"}})
    description = describe(Invocation("import"), recipe, identities, None)
    description["recipe"]["policy"]["model"] = decoder and decoder.model.name
    return description


def _store(
    groups: Iterator[ImportedGroup],
    folder: RunFolder,
    description: dict[str, Any],
    counts: Counter[str],
) -> None:
    with closing(RunWriter(folder)) as writer:
        stored = scan_table("rollouts", folder.parts("rollouts"))
        stored_groups = stored.select(pl.col("group_seq").max() + 1).collect().item() or 0
        known_tasks: set[int] = set()
        last_log = time.monotonic()
        for seq, group in enumerate(groups):
            rows = _rollouts_of(group, seq, description)
            tasks = list(_new_tasks(rows, group, known_tasks))
            if seq >= stored_groups:
                writer.block_for_disk()
                writer.commit([*tasks, *rows])
            counts.update(
                groups=1,
                kept_groups=int(rows[0].kept),
                rollouts=len(rows),
                with_text=sum(row.completion is not None for row in rows),
                with_tokens=sum(row.completion_token_ids is not None for row in rows),
                with_logprobs=sum(row.logprobs is not None for row in rows),
                with_verdict=sum(row.correct is not None for row in rows),
                with_tool_calls=sum(row.tool_call_count > 0 for row in rows),
                pairs=int(rows[0].variant == "pair"),
                plain_texts=sum(row.completion is not None and not row.prompt for row in rows),
                demonstrations=sum(row.source == "demonstration" for row in rows),
            )
            if time.monotonic() - last_log >= _LOG_EVERY_S:
                log.info("Importing: %d groups", seq + 1)
                last_log = time.monotonic()


def _rollouts_of(group: ImportedGroup, seq: int, description: dict[str, Any]) -> list[Rollout]:
    name = group_id(description["run_id"], seq, 0)
    shared = {
        "run_id": description["run_id"],
        "group_id": name,
        "group_seq": seq,
        "task_index": seq,
        "group_size": len(group.rollouts),
        "round": 0,
        "source": "imported",
        "env": description["import"]["env"] or group.env,
        "model": description["recipe"]["policy"]["model"],
        "tokenizer_hash": description["tokenizer_hash"],
        "temperature": description["import"]["temperature"],
    }
    rows = []
    for index, own in enumerate(group.rollouts):
        # A payload is this group's alone, so the group gets a task of its own.
        task = [own.get(key) for key in ("prompt_hash", "answer", "task_id", "level")]
        task += filter(None, [own.get("tools"), group.original_prompt])
        derived = {
            "rollout_id": f"{name}-{index}",
            "sample_index": index,
            "task_hash": stable_hash(*task, seq if group.payload else None),
            "task_id": own.get("task_id") or own["prompt_hash"],
            "prompt": own["task_prompt"],
            "metadata": json.dumps(own["metadata"], ensure_ascii=False),
        }
        rows.append(Rollout(**(shared | _one_turn(own) | own | derived)))
    if rows[0].source == "demonstration":
        rows[0].drop_reason = "demonstration"
    else:
        mark_group(rows, FilterSettings())
    if group.pass_rate is not None:
        for row in rows:
            row.pass_rate = group.pass_rate
    return rows


def _one_turn(own: dict[str, Any]) -> dict[str, Any]:
    reply = {"role": "assistant", "content": own["completion"]}
    messages = None if own["completion"] is None else [*own["task_prompt"], reply]
    return {"messages": messages, "turns": 1, "stop_reason": "done"}


def _new_tasks(rows: list[Rollout], group: ImportedGroup, known: set[int]) -> Iterator[TaskRecord]:
    for row in rows:
        if (short_hash := int(row.task_hash[:15], 16)) not in known:
            known.add(short_hash)
            has_payload = group.payload and row is rows[0]
            payload = json.dumps(group.payload, ensure_ascii=False) if has_payload else None
            columns = {name: getattr(row, name) for name in TASK_COLUMNS}
            yield TaskRecord(
                **columns, original_prompt=group.original_prompt, split="train", payload=payload
            )


def _clear(folder: RunFolder) -> None:
    for name in ("rollouts", "tasks", "journal"):
        shutil.rmtree(folder.path / name, ignore_errors=True)
    folder.manifest_file.unlink(missing_ok=True)
    folder.description_file.unlink()
