"""Repairs a run folder from its mirror, or else by moving files to damaged/. None is deleted."""

from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from rollmill.pipeline.durable import publish, write_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.models.policy import RECORD_FILE
from rollmill.pipeline.store.check import UNLISTED, UNMIGRATED, CheckResult, check, versions_in
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lock import locked
from rollmill.pipeline.store.manifest import (
    DESCRIPTION,
    MANIFEST,
    Manifest,
    checksums,
    manifest_in,
    with_versions_of,
)
from rollmill.pipeline.store.migration import migrate
from rollmill.pipeline.store.mirror import read_mirror
from rollmill.pipeline.store.remote import Remote
from rollmill.pipeline.store.sources import scan_table
from rollmill.pipeline.store.status import record_shortfall
from rollmill.pipeline.store.tasks import tasks_known_from_rows
from rollmill.pipeline.store.writer import RunWriter
from rollmill.schemas.tables import SCHEMAS

FETCHED, SET_ASIDE, LISTED = "fetched from the mirror", "set aside", "added to the manifest"
_TASKS_A_FILE = 1 << 16


@dataclass
class RepairResult:
    before: CheckResult
    after: CheckResult
    actions: dict[str, str] = field(default_factory=dict)
    """What was done to each file."""


def repair(folder: RunFolder, mirror: str | None, *, use_mirror: bool = True) -> RepairResult:
    """`mirror` stands in for the one that run.json names."""
    if not folder.is_run():
        _fetch_description(folder, mirror)
    with locked(folder):
        before = check(folder)
        if not before.problems and not before.lost_tasks:
            return RepairResult(before, before)
        repairer = _Repairer(folder)
        if before.description is None:
            _fetch_description(folder, mirror, repairer)
        if use_mirror and (url := mirror or folder.description()["recipe"].get("mirror")):
            repairer.use_mirror(Remote(url), is_named=bool(mirror))
        found = before
        if MANIFEST in before.problems:
            repairer.begin_manifest()
        if MANIFEST in before.problems or before.description is None:
            found = check(folder)
        repairer.repair_files(found)
        after = check(folder)
        if older := [name for name, fault in after.problems.items() if fault == UNMIGRATED]:
            migrate(folder)  # they came from a backup, or from a mirror that is behind
            repairer.actions = dict.fromkeys(older, "migrated") | repairer.actions
            after = check(folder)
        if after.lost_tasks and not after.problems:
            repairer.rebuild_tasks()
            after = check(folder)
        return RepairResult(before, after, repairer.actions)


def _fetch_description(
    folder: RunFolder, url: str | None, repairer: "_Repairer | None" = None
) -> None:
    if not (url and (description := Remote(url).description())):
        raise InputError(
            f"{folder.description_file} cannot be made again from the rows. Put a copy back, or "
            "name the run's mirror with --mirror URL. The Parquet files can be read without it."
        )
    for table in SCHEMAS:
        with suppress(pl.exceptions.PolarsError):
            ids = (
                scan_table(table, folder.parts(table)[:1])
                .select("run_id")
                .head(1)
                .collect()["run_id"]
            )
            if len(ids) and ids[0] != description["run_id"]:
                raise InputError(f"{url} mirrors another run.")
    if repairer:
        repairer.move_to_damaged(DESCRIPTION)
        repairer.actions[DESCRIPTION] = FETCHED
    write_json(folder.description_file, description)


class _Repairer:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._damaged = folder.path / "damaged" / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
        self._remote: Remote | None = None
        self._mirrored: Manifest = {"files": {}, "mirrored": {}}
        self._manifest: Manifest = {"files": {}}
        self.actions: dict[str, str] = {}

    def use_mirror(self, remote: Remote, *, is_named: bool) -> None:
        try:
            description, manifest = read_mirror(remote)
        except InputError as error:
            raise InputError(f"{error} --without-mirror repairs without it.") from error
        if description and description["run_id"] == self._folder.description()["run_id"]:
            self._remote, self._mirrored = remote, manifest
        elif is_named:
            raise InputError(f"{remote.url} is not a mirror of this run.")

    def begin_manifest(self) -> None:
        self.move_to_damaged(MANIFEST)
        known = {key: own for key, own in self._mirrored.items() if key != "mirrored"}
        write_json(self._folder.manifest_file, known)
        self.actions[MANIFEST] = FETCHED if self._remote else "written again"

    def repair_files(self, found: CheckResult) -> None:
        self._manifest = manifest_in(self._folder.path)
        for name, fault in found.problems.items():
            if fault == UNLISTED:
                self._manifest["files"][name], self.actions[name] = found.valid[name], LISTED
            elif name.partition("/")[0] in SCHEMAS and fault != UNMIGRATED:
                self._repair_table_file(name)
            elif name == "checkpoints":
                self._quarantine(name)
        # The newest first: one that is set aside makes the one before it the newest.
        for name in sorted((n for n in found.problems if n.startswith("policies/")), reverse=True):
            self._repair_policy(name)
        write_json(self._folder.manifest_file, self._manifest)

    def rebuild_tasks(self) -> None:
        with closing(RunWriter(self._folder)) as writer:
            for count, task in enumerate(tasks_known_from_rows(self._folder), 1):
                writer.commit([task])
                self.actions["tasks"] = f"{count:,} made again from their rows"
                if count % _TASKS_A_FILE == 0:
                    writer.seal()

    def move_to_damaged(self, name: str) -> None:
        if (path := self._folder.path / name).exists():
            (target := self._damaged / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)

    def _repair_table_file(self, name: str) -> None:
        entry = self._manifest["files"].get(name)
        theirs = self._mirrored["files"].get(name, entry)
        if entry and theirs and checksums(entry) < checksums(theirs):  # migrated elsewhere
            entry = self._manifest["files"][name] = with_versions_of(theirs, entry)
        is_as_sealed = entry and self._checksum(name) in checksums(entry)  # a copy is no better
        if not (entry and not is_as_sealed and self._fetch({name: entry})):
            self._quarantine(name)

    def _repair_policy(self, name: str) -> None:
        listed = self._mirrored["mirrored"].items()
        copies = {n: own for n, own in listed if f"{n}/".startswith(f"{name}/")}
        wrong = {n: own for n, own in copies.items() if self._checksum(n) != own["sha256"]}
        if wrong and self._fetch(wrong):
            return
        policy, version = self._folder.path / name, int(name.split("/")[1])
        if policy != self._folder.policy(version):  # only its optimizer
            self._quarantine(name)
        elif 0 < version < max(versions_in(self._folder), default=0):
            for weights in list(policy.glob("*.safetensors")):
                self._quarantine(f"{name}/{weights.name}")
        elif version == 1 or any(self._folder.policy(version - 1).glob("*.safetensors")):
            self._undo_training(name, version)

    def _undo_training(self, name: str, version: int) -> None:
        """With its metrics and evaluations, so that resuming finds its round unfinished."""
        marks = {
            "metrics": (pl.col("version") >= version) & (pl.col("stage") != "generate"),
            "evals": pl.col("version_start") >= version,
        }
        for table, mark in marks.items():
            for file in self._folder.parts(table):
                if len(scan_table(table, [file]).filter(mark).head(1).collect()):
                    self._quarantine(file.relative_to(self._folder.path).as_posix())
        record = f"{name}/{RECORD_FILE}"
        entry = self._mirrored["mirrored"].get(record) or {"sha256": self._checksum(record)}
        self._manifest.setdefault("set_aside", {})[record] = entry
        self._quarantine(name)

    def _fetch(self, entries: dict[str, dict[str, object]]) -> bool:
        """A damaged file stays where it is until a good one has come."""
        for name, entry in entries.items():
            copy: Path = self._folder.path / ".fetched"
            if not (self._remote and self._remote.fetch(name, entry, copy)):
                return False
            self.move_to_damaged(name)
            publish(copy, self._folder.path / name)
            self.actions[name] = FETCHED
        return True

    def _quarantine(self, name: str) -> None:
        if self._held_work(name):
            record_shortfall(self._folder, "`check --repair` found part of its work lost.")
        self.actions[name] = SET_ASIDE if (self._folder.path / name).exists() else "given up"
        if name.partition("/")[0] in SCHEMAS:
            entry = self._manifest["files"].pop(name, {})
            self._manifest.setdefault("set_aside", {})[name] = entry
        self.move_to_damaged(name)

    def _held_work(self, name: str) -> bool:
        """Not a stray copy, nor tasks, which their rollouts give again."""
        if name.partition("/")[0] in ("rollouts", "evals"):
            return name in self._manifest["files"] or MANIFEST in self.actions
        return name.startswith("policies/") and name.count("/") == 1

    def _checksum(self, name: str) -> str | None:
        with suppress(OSError):
            return file_sha256(self._folder.path / name)
        return None
