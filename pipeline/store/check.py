"""Verifies a run's files, rows and policies. It takes no lock, so the run may be going on."""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.durable import read_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.policy import (
    OPTIMIZER_FILE,
    RECORD_FILE,
    Policy,
    base_model_of,
    weights_hash,
)
from rollmill.pipeline.paths import expanded, is_url
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.folder import RunFolder, parse_description, refuse_half_restored
from rollmill.pipeline.store.formats import has_known_columns, is_migrated, is_older
from rollmill.pipeline.store.journal import has_unsealed_rows, segment_numbers
from rollmill.pipeline.store.manifest import (
    DESCRIPTION,
    MANIFEST,
    REPLACED,
    REPLACING,
    DamagedRunError,
    Entry,
    Manifest,
    checksums,
    manifest_entry,
    parse_manifest,
    sizes_of,
)
from rollmill.pipeline.store.remote import Remote
from rollmill.pipeline.store.replacing import name_of_copy
from rollmill.pipeline.store.sources import ParquetDataset, RunSource, open_location, open_source
from rollmill.pipeline.store.tasks import count_lost_tasks
from rollmill.pipeline.store.views import connect_files
from rollmill.schemas.tables import SCHEMAS

_QUICKLY_HASHED_BYTES = 1 << 30
_SHORT_GROUPS = """
SELECT max(file), group_id FROM {table} GROUP BY group_id
HAVING count(*) > min(group_size) OR (count(*) < max(group_size) AND NOT {may_be_short})
    OR min(file) <> max(file) OR min(group_seq) <> max(group_seq)
"""
_REPEATS = "SELECT max(file), {id} FROM {table} GROUP BY {id} HAVING count(*) > 1"
_REPEATED_GROUP_SEQ = """
SELECT max(file), group_seq FROM rollouts GROUP BY group_seq HAVING min(group_id) <> max(group_id)
"""
_FIRST_IN_EACH_FILE = (
    "SELECT file, min(id) FROM ({}) AS found(file, id) GROUP BY file ORDER BY file"
)
_NEWEST_VERSION = """
SELECT coalesce(max(version), 0) FROM metrics WHERE stage IN ('round', 'train') AND step IS NULL
"""
UNLISTED = "is not in the manifest"
UNMIGRATED = "is of an earlier format than its run"


@dataclass
class CheckResult:
    problems: dict[str, str] = field(default_factory=dict)
    """The first fault of each file, or policy, that has one."""
    description: dict[str, Any] | None = None
    manifest: Manifest = field(default_factory=lambda: {"files": {}})
    valid: dict[str, Entry] = field(default_factory=dict)
    """The tables' files that can be trusted, even if they are `UNLISTED`."""
    policies: int = 0
    lost_tasks: int = 0
    has_unsealed_rows: bool = False


def run_to_check(text: str) -> RunSource:
    """Unlike `open_source`, it takes a damaged run."""
    if text.startswith("hf://"):
        source = open_source(text)
    elif is_url(text):
        source = ParquetDataset((remote := Remote(text)).url, tuple(remote.sizes()))
    elif (path := expanded(text).absolute()).is_dir():
        source = RunFolder(path)
    else:
        raise InputError(f"There is no folder {text}.")
    if not (_exists(source, DESCRIPTION) or _exists(source, MANIFEST)):
        raise InputError(f"{text} is not a run: it has no {DESCRIPTION}.")
    return source


def check(source: RunSource) -> CheckResult:
    found = CheckResult()
    _read_description(source, found)
    on_disk = _table_files(source)
    # In this order: a file that is being sealed has its segment until the manifest has the file.
    sealing = set(segment_numbers(source.journal)) if isinstance(source, RunFolder) else set()
    _read_manifest(source, found)
    listed = found.manifest["files"]
    is_mirror = "mirrored" in found.manifest and isinstance(source, ParquetDataset)
    if is_mirror:  # it is what its manifest lists, and that may be newer than our list of names
        source, on_disk = run_to_check(str(source.path)), []
    replacing = found.manifest.get(REPLACING, {})
    known = {*listed, *replacing, *map(name_of_copy, replacing)}
    unlisted = [name for name in on_disk if name not in known and _segment(name) not in sealing]
    if unlisted and not _exists(source, MANIFEST):
        found.problems[MANIFEST] = "is missing"
    others = found.manifest.get("mirrored" if is_mirror else "published", {})
    entries: dict[str, Entry | None] = {**listed, **dict.fromkeys(unlisted), **others}
    with Progress("Checking", len(entries), "files") as progress:
        for done, (name, entry) in enumerate(entries.items(), 1):
            if fault := _lasting_fault(source, name, entry, found):
                found.problems[name] = fault
            progress.update(done)
    if is_mirror:
        found.policies = len(
            {name.split("/")[1] for name in others if name.startswith("policies/")}
        )
        _forget_replaced(Remote(str(source.path)), others, found)
    newest = _check_rows(source, found)
    if isinstance(source, RunFolder):
        found.has_unsealed_rows = has_unsealed_rows(source.journal)
        if found.description and "published" not in found.manifest:
            trains = found.description.get("command") in ("run", "train")
            found.problems.update(_policy_faults(source, found.description, newest * trains))
            found.policies = len(versions_in(source))
    return found


def refuse_damaged_policy(folder: RunFolder) -> None:
    """The one that a resumed run goes on from, unless hashing it would hold up the start."""
    if versions := versions_in(folder):
        size = sum(path.stat().st_size for path in folder.policy(versions[-1]).glob("*"))
        if size <= _QUICKLY_HASHED_BYTES and (
            found := _policy_fault(folder, folder.description(), versions[-1])
        ):
            raise DamagedRunError(folder.path, *found)


def versions_in(folder: RunFolder) -> list[int]:
    names = (path.name for path in folder.policies.glob("[0-9]*"))
    return sorted(int(name) for name in names if name.isdecimal())


def _read_description(source: RunSource, found: CheckResult) -> None:
    try:
        found.description = parse_description(_content(source, DESCRIPTION), source.path)
        refuse_half_restored(found.description, source.path)
    except DamagedRunError as error:
        found.problems[DESCRIPTION] = error.fault if _exists(source, DESCRIPTION) else "is missing"


def _read_manifest(source: RunSource, found: CheckResult) -> None:
    try:
        if _exists(source, MANIFEST):
            found.manifest = parse_manifest(_content(source, MANIFEST), source.path)
    except DamagedRunError as error:
        found.problems[MANIFEST] = error.fault


def _lasting_fault(
    source: RunSource, name: str, listed: Entry | None, found: CheckResult
) -> str | None:
    """A file may have been migrated or replaced since the manifest was read."""
    if fault := _file_fault(source, name, listed, found):
        _read_manifest(source, now := CheckResult())
        if any(name in now.manifest.get(key, {}) for key in (REPLACING, REPLACED)):
            is_left_over = not listed and _exists(source, name)
            found.valid.pop(name, None)
            return "has been replaced, and is still there" if is_left_over else None
        if listed and (entry := now.manifest["files"].get(name, listed)) != listed:
            return _file_fault(source, name, entry, found)
    return fault


def _file_fault(
    source: RunSource, name: str, listed: Entry | None, found: CheckResult
) -> str | None:
    if not _exists(source, name):
        return "is missing"
    try:
        with open_location(f"{source.path}/{name}") as stream:
            entry = manifest_entry(stream)
            if listed and entry["bytes"] not in sizes_of(listed):
                return f"has {entry['bytes']:,} bytes, not {listed['bytes']:,}"
            if listed and entry["sha256"] not in checksums(listed):
                return "does not match its checksum"
            if (table := name.partition("/")[0]) not in SCHEMAS:
                return None
            rows = _rows_in(stream, table, decode=listed is None)
            is_old = isinstance(rows, int) and is_older(table, pq.read_schema(stream).names)
    except InputError as error:
        if not isinstance(source, RunFolder):  # the store's fault, and not the file's
            raise
        return f"cannot be read ({error.__cause__})"
    if isinstance(rows, str):
        return rows
    if listed and rows != listed.get("rows"):
        return f"has {rows:,} rows, not {listed.get('rows')}"
    found.valid[name] = {"rows": rows, **entry}
    if not listed:
        return UNLISTED
    return UNMIGRATED if is_old and found.description and is_migrated(found.description) else None


def _rows_in(stream: IO[bytes], table: str, *, decode: bool) -> int | str:
    """Or its fault. A file without a checksum is read through."""
    try:
        file = pq.ParquetFile(stream)
        if not has_known_columns(table, file.schema_arrow):
            return f"does not have the columns of `{table}`"
        for group in range(file.num_row_groups * decode):
            for batch in file.iter_batches(1024, row_groups=[group]):
                batch.validate(full=True)
    except (pa.ArrowException, OSError, ValueError):
        return "is not readable as Parquet"
    return int(file.metadata.num_rows)


def _check_rows(source: RunSource, found: CheckResult) -> int:
    """Gives the newest policy that the rows know of."""
    names = {table: [n for n in found.valid if n.startswith(f"{table}/")] for table in SCHEMAS}
    description = found.description or {}
    # Publishing leaves removed rows out, and a derived run may come from what was published.
    may_be_short = "published" in found.manifest or bool(description.get("parents", True))
    with connect_files(source, names) as database:
        faults = _row_faults(database, description.get("run_id"), may_be_short=may_be_short)
        for table, number, fault in faults:
            if found.valid.pop(name := names[table][number], None):
                found.problems[name] = fault
        found.lost_tasks = count_lost_tasks(database)
        return _newest_finished_version(database)


def _row_faults(
    database: duckdb.DuckDBPyConnection, run_id: str | None, *, may_be_short: bool
) -> Iterator[tuple[str, int, str]]:
    """A table, the number of its file that is at fault (of two, the later), and the fault.

    DuckDB reads only the ids, and spills what does not fit.
    """
    rules: list[tuple[str, str, str, Sequence[str]]] = []
    for table in ("rollouts", "evals"):
        repeats = _REPEATS.format(table=table, id="rollout_id")
        groups = _SHORT_GROUPS.format(table=table, may_be_short=may_be_short)
        rules.append((table, repeats, "repeats the rollout {}", ()))
        rules.append((table, groups, "has a group that is not whole, {}", ()))
    rules.append(("rollouts", _REPEATED_GROUP_SEQ, "repeats the group_seq {}", ()))
    tasks = _REPEATS.format(table="tasks", id="task_hash")
    rules.append(("tasks", tasks, "repeats the task {}", ()))
    for table in ("rollouts", "evals", "tasks", "judgements", "metrics") if run_id else ():
        foreign = f"SELECT file, run_id FROM {table} WHERE run_id IS DISTINCT FROM ?"
        rules.insert(0, (table, foreign, "has rows of another run, {}", [str(run_id)]))
    for table, sql, fault, values in rules:
        for file, example in database.execute(_FIRST_IN_EACH_FILE.format(sql), values).fetchall():
            yield table, file, fault.format(example)


def _newest_finished_version(database: duckdb.DuckDBPyConnection) -> int:
    return int(database.sql(_NEWEST_VERSION).fetchall()[0][0])


def _policy_faults(
    folder: RunFolder, description: dict[str, Any], at_least: int = 0
) -> Iterator[tuple[str, str]]:
    """A file or a policy's folder, and its fault. `at_least` is a version that the run has had."""
    newest = max([at_least, *versions_in(folder)])
    for version in range(0 if description.get("adapter_hash") else 1, newest + 1):
        # Twice, since a live run may be removing these weights.
        if _policy_fault(folder, description, version) and (
            found := _policy_fault(folder, description, version)
        ):
            yield found
    for step in folder.checkpoints.glob("step-*"):
        broken = [path for path in step.glob("*.pt") if not _is_valid_archive(path)]
        if broken and broken[0].exists():
            yield "checkpoints", f"has a damaged file, {step.name}/{broken[0].name}"


def _policy_fault(
    folder: RunFolder, description: dict[str, Any], version: int
) -> tuple[str, str] | None:
    policy = folder.policy(version)
    name = policy.relative_to(folder.path).as_posix()
    if not policy.is_dir():
        return name, "is missing"
    try:
        wanted = read_json(policy / RECORD_FILE)["policy_id"] if version else None
    except (InputError, KeyError):
        return name, f"has no readable {RECORD_FILE}"
    if not any(policy.glob("*.safetensors")):
        is_needed = version in (0, versions_in(folder)[-1])
        return (name, "has no weights") if is_needed else None
    try:
        base_model_of(policy)
        if version:
            is_same = Policy.of(version, description["model_revision"], policy).policy_id == wanted
        else:
            is_same = weights_hash(policy) == description["adapter_hash"]
    except (InputError, OSError):
        return name, "has a config or weights that cannot be read"
    if not is_same:
        return name, "has other weights than were saved"
    optimizer = policy / OPTIMIZER_FILE
    if optimizer.exists() and not _is_valid_archive(optimizer):
        return f"{name}/{optimizer.name}", "is damaged"
    return None


def _is_valid_archive(path: Path) -> bool:
    """torch saves a zip file, with a CRC for each tensor."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, ValueError, EOFError, NotImplementedError, RuntimeError, zipfile.BadZipFile):
        return False


def _forget_replaced(remote: Remote, before: dict[str, Entry], found: CheckResult) -> None:
    """A live run's checkpoints and old weights leave its mirror."""
    now = (remote.manifest() or {}).get("mirrored", {})
    for name in before.keys() & found.problems.keys():
        if now.get(name) != before[name]:
            del found.problems[name]


def _table_files(source: RunSource) -> list[str]:
    if isinstance(source, RunFolder):
        paths = (path for table in SCHEMAS for path in source.parts(table))
        return [path.relative_to(source.path).as_posix() for path in paths]
    return [n for n in source.names if n.partition("/")[0] in SCHEMAS and n.endswith(".parquet")]


def _segment(name: str) -> int | None:
    number = PurePosixPath(name).stem.removeprefix("part-")
    return int(number) if number.isdecimal() else None


def _exists(source: RunSource, name: str) -> bool:
    return (source.path / name).is_file() if isinstance(source, RunFolder) else name in source.names


def _content(source: RunSource, name: str) -> bytes:
    if not _exists(source, name):
        return b""
    with open_location(f"{source.path}/{name}") as stream:
        return stream.read()
