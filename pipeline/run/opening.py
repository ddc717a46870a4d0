"""Finds a command's run folder, and holds it for the length of the command."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import duckdb
import pyarrow as pa
from polars.exceptions import PanicException, PolarsError

from rollmill.pipeline.envs.task import TaskKey, repeat_in
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.paths import expanded, mirror_url
from rollmill.pipeline.rollouts.group import task_columns, task_record
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.row_queue import file_of
from rollmill.pipeline.run.setup import NEEDS, set_up
from rollmill.pipeline.run.time_tracker import TimeTracker
from rollmill.pipeline.store.check import refuse_damaged_policy
from rollmill.pipeline.store.folder import RESTORING, RunFolder
from rollmill.pipeline.store.lock import locked
from rollmill.pipeline.store.manifest import DamagedRunError, manifest_in, refuse_damaged
from rollmill.pipeline.store.mirror import keep_mirrored, read_mirror, restore
from rollmill.pipeline.store.remote import Remote
from rollmill.pipeline.store.run_settings import Invocation, resolve
from rollmill.pipeline.store.status import status_recorded
from rollmill.pipeline.store.tasks import lost_tasks


def folder_for(out: str | Path | None, invocation: Invocation) -> RunFolder:
    if not out:
        name = Path(invocation.recipe).stem or invocation.command
        out = Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
    return RunFolder(expanded(out).absolute())


@contextmanager
def open_run(invocation: Invocation, folder: RunFolder) -> Iterator[RunContext]:
    if isinstance(given := invocation.fields.get("mirror"), str):  # a relative folder, above all
        invocation = replace(invocation, fields=invocation.fields | {"mirror": mirror_url(given)})
    # The mirror closes after the writer, whose last act is to seal.
    with locked(folder), status_recorded(folder), _blaming_damage(folder), ExitStack() as cleanup:
        _restore_if_gone(invocation, folder)
        stored = folder.description() if folder.is_run() else None
        if stored is not None:
            refuse_damaged(folder.path)
            refuse_damaged_policy(folder)
        if url := resolve(invocation, stored)[1].mirror:
            is_proven = stored is not None and stored["recipe"].get("mirror") == url
            cleanup.enter_context(keep_mirrored(folder, _remote(url, folder), is_proven=is_proven))
        context = set_up(invocation, folder, cleanup)
        cleanup.callback(TimeTracker(context).close)
        _remake_lost_tasks(context)
        yield context
        context.save_description()


def _restore_if_gone(invocation: Invocation, folder: RunFolder) -> None:
    begun = folder.description() if folder.is_run() else None
    if begun is not None and RESTORING not in begun:
        return
    url = invocation.fields.get("mirror") or (begun and begun[RESTORING])
    if not (url := url or resolve(invocation, None)[1].mirror):
        return
    remote = _remote(str(url), folder)
    description, manifest = read_mirror(remote)
    if begun is not None and begun["run_id"] != (description or {}).get("run_id"):
        raise InputError(f"{folder.path} is half restored from a run that {remote.url} lacks.")
    if description is None:
        return
    try:
        resolve(invocation, description)
    except InputError as error:
        raise InputError(
            str(error)
            .replace("--out holds", f"The mirror {remote.url} holds")
            .replace("a new folder", "a new --mirror")
        ) from error
    if lost := restore(folder, remote, description, manifest):
        raise DamagedRunError(folder.path, lost[0], "is damaged or missing in the mirror")


def _remote(url: str, folder: RunFolder) -> Remote:
    remote, own = Remote(url), folder.path.resolve()
    place = Path(remote.url.removeprefix("file://"))
    if place.is_relative_to(own) or own.is_relative_to(place):
        raise InputError("The mirror and --out must lie apart, and neither inside the other.")
    return remote


def _remake_lost_tasks(context: RunContext) -> None:
    """Those with a payload, which a repair cannot take from their rows."""
    set_aside = manifest_in(context.folder.path).get("set_aside", {})
    samples = NEEDS[context.invocation.command].samples == "train"
    if not (samples and any(name.startswith("tasks/") for name in set_aside)):
        return
    for index, own in lost_tasks(context.folder):
        if own["split"] == "train":
            if own["row_number"] and (file := file_of(context.env)):
                file.read_all()
                task = file.task_at(own["row_number"])
            else:
                task = context.env.task(TaskKey(context.recipe.seed, "train", index, own["level"]))
            task = task and replace(task, repeat=repeat_in(own["task_hash"]))
            if task and task.content_hash == own["task_hash"]:
                columns = task_columns(context.run_id, context.env, task)
                context.store_task(task_record(columns, task, "train"))


@contextmanager
def _blaming_damage(folder: RunFolder) -> Iterator[None]:
    """The quick look at the start does not read all of a large run."""
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError, PolarsError, PanicException):
        refuse_damaged(folder.path, thorough=True)
        raise
