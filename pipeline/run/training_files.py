"""What `train` is given: runs as they are, and files imported into the training's own folder."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollmill.pipeline.datasets.importer.importer import ImportOptions, import_file
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.formats import format_by_name
from rollmill.pipeline.paths import expanded, is_url
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lock import locked
from rollmill.pipeline.store.manifest import DESCRIPTION
from rollmill.pipeline.store.run_settings import Invocation, different_run_error
from rollmill.pipeline.store.sources import (
    ParquetDataset,
    RunSource,
    distinct,
    open_source,
    stored_schema,
)

log = logging.getLogger(__name__)

_HUB = "hf://datasets/"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?", re.ASCII)
_ONLY_IN_ROLLOUTS = {"rollout_id", "task_prompt"}
# The recipe's own suit a round of RL. With them, a thousand examples would be four small updates.
_BATCH_SIZE, _LORA_SFT_LEARNING_RATE = 16, 1e-4


@dataclass(frozen=True)
class _File:
    path: str
    revision: str | None = None
    is_latest: bool = False


def with_parents(
    invocation: Invocation, names: Sequence[str], options: ImportOptions, folder: RunFolder
) -> Invocation:
    """`options` are those of every file."""
    found = [_run_or_file(str(name)) for name in names]
    if len(runs := [own for own in found if not isinstance(own, _File)]) == len(found):
        if options != ImportOptions(file=options.file):
            raise InputError("A flag for reading files is given, and only runs are named.")
        return replace(invocation, parents=distinct(runs))
    begins_with_file = isinstance(found[0], _File) and not folder.is_run()
    if begins_with_file and not {"policy.model", "policy.adapter"} & invocation.fields.keys():
        raise InputError(f"{names[0]} does not name a model: give --model.")
    with locked(folder):
        parents = distinct(
            _imported(own, options, folder, place) if isinstance(own, _File) else own
            for place, own in enumerate(found)
        )
    counts = parents[0].description()["import"]["counts"] if begins_with_file else None
    defaults = _defaults(counts, invocation.fields) if counts else {}
    return replace(invocation, parents=parents, fields=defaults | invocation.fields)


def _run_or_file(name: str) -> RunSource | _File:
    if "://" not in name and not (path := expanded(name)).is_dir():
        if path.is_file() and path.suffix == ".parquet" and _holds_rollouts(str(path)):
            raise InputError(f"{name} holds a run's rollouts: name its folder.")
        if path.exists() or format_by_name(path) or re.search(r"[*?\[]", name):
            return _File(name)
        if _HUB_NAME.fullmatch(name) and not Path(path.parts[0]).exists():  # no mistyped run
            name = _HUB + name
    source = open_source(name)
    if type(source) is not ParquetDataset or DESCRIPTION in source.names:
        return source
    has_parquet = any(own.endswith(".parquet") for own in source.names)
    if has_parquet and _holds_rollouts(source.rollout_files()[0].location):
        return source
    if not is_url(name):
        return _File(name)
    dataset, _, commit = source.path.rpartition("@")
    return _File(dataset, commit, source.is_latest)


def _holds_rollouts(location: str) -> bool:
    return set(stored_schema(location).names) >= _ONLY_IN_ROLLOUTS


def _imported(file: _File, options: ImportOptions, folder: RunFolder, place: int) -> RunFolder:
    inner = RunFolder(folder.imports / str(place + 1))
    if folder.is_run():
        stored = folder.description()
        if stored["command"] != "train":
            raise different_run_error(f"it was made by `rollmill {stored['command']}`")
        places = [Path(parent["path"]).parent.name for parent in stored["parents"]]
        if places[place : place + 1] != [folder.imports.name]:
            raise different_run_error("it was made with another list of runs")
    revision = file.revision
    if file.is_latest and inner.is_run():  # a resume stays with the commit that it began with
        begun = inner.description()["import"]
        revision = begun["revision"] if begun["file"] == file.path else revision
    options = replace(options, file=file.path, revision=revision, for_training=True)
    counts = Counter(import_file(options, inner))
    parts = {
        "rows": counts["groups"],
        "preference pairs": counts["pairs"],
        "texts that get no chat template": counts["plain_texts"],
        "bad lines skipped": counts["skipped_lines"],
    }
    log.info("%s: %s", file.path, ", ".join(f"{n:,} {what}" for what, n in parts.items() if n))
    return inner


def _defaults(counts: dict[str, int], given: dict[str, Any]) -> dict[str, Any]:
    algo = given.get("train.algo", "dpo" if counts.get("pairs") else "sft")
    defaults: dict[str, Any] = {"train.algo": algo, "train.batch_size": _BATCH_SIZE}
    if algo == "sft" and given.get("train.weights") != "all":
        defaults["train.learning_rate"] = _LORA_SFT_LEARNING_RATE
    return defaults
