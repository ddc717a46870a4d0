"""Verifies a run, in a folder or at a URL. It takes no lock, so the run may be going on."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store import check_rows
from rollmill.pipeline.store.check_policies import policy_faults, versions_in
from rollmill.pipeline.store.folder import RunFolder, parse_description, refuse_half_restored
from rollmill.pipeline.store.journal import has_unsealed_rows, segment_numbers
from rollmill.pipeline.store.manifest import (
    DESCRIPTION,
    MANIFEST,
    DamagedRunError,
    Entry,
    Manifest,
    entry_of,
    parse_manifest,
)
from rollmill.pipeline.store.remote import Remote, is_url
from rollmill.pipeline.store.sources import Dataset, RunSource, open_source, opened
from rollmill.pipeline.store.views import connect_files
from rollmill.schemas.tables import SCHEMAS

UNLISTED = "is not in the manifest"


@dataclass
class Findings:
    problems: dict[str, str] = field(default_factory=dict)
    """The first fault of each file, or policy, that has one."""
    description: dict[str, Any] | None = None
    manifest: Manifest = field(default_factory=lambda: {"files": {}})
    sound: dict[str, Entry] = field(default_factory=dict)
    """The tables' files that can be trusted, even if they are `UNLISTED`."""
    policies: int = 0
    lost_tasks: int = 0
    has_unsealed_rows: bool = False


def run_to_check(text: str) -> RunSource:
    """Unlike `open_source`, it takes a damaged run."""
    if text.startswith("hf://"):
        source = open_source(text)
    elif is_url(text):
        source = Dataset((remote := Remote(text)).url, tuple(remote.sizes()))
    elif (path := expanded(text).absolute()).is_dir():
        source = RunFolder(path)
    else:
        raise InputError(f"There is no folder {text}.")
    if not (_exists(source, DESCRIPTION) or _exists(source, MANIFEST)):
        raise InputError(f"{text} is not a run: it has no {DESCRIPTION}.")
    return source


def check(source: RunSource) -> Findings:
    found = Findings()
    _read_description(source, found)
    on_disk = _table_files(source)
    # In this order: a file that is being sealed has its segment until the manifest has the file.
    sealing = set(segment_numbers(source.journal)) if isinstance(source, RunFolder) else set()
    _read_manifest(source, found)
    listed = found.manifest["files"]
    is_mirror = "mirrored" in found.manifest and isinstance(source, Dataset)
    if is_mirror:  # it is what its manifest lists, and that may be newer than our list of names
        source, on_disk = run_to_check(str(source.path)), []
    unlisted = [name for name in on_disk if name not in listed and _segment(name) not in sealing]
    if unlisted and not _exists(source, MANIFEST):
        found.problems[MANIFEST] = "is missing"
    others = found.manifest.get("mirrored" if is_mirror else "published", {})
    entries: dict[str, Entry | None] = {**listed, **dict.fromkeys(unlisted), **others}
    with Progress("Checking", len(entries), "files") as progress:
        for done, (name, entry) in enumerate(entries.items(), 1):
            if fault := _file_fault(source, name, entry, found):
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
            found.problems.update(policy_faults(source, found.description, newest * trains))
            found.policies = len(versions_in(source))
    return found


def _read_description(source: RunSource, found: Findings) -> None:
    try:
        found.description = parse_description(_content(source, DESCRIPTION), source.path)
        refuse_half_restored(found.description, source.path)
    except DamagedRunError as error:
        found.problems[DESCRIPTION] = error.fault if _exists(source, DESCRIPTION) else "is missing"


def _read_manifest(source: RunSource, found: Findings) -> None:
    try:
        if _exists(source, MANIFEST):
            found.manifest = parse_manifest(_content(source, MANIFEST), source.path)
    except DamagedRunError as error:
        found.problems[MANIFEST] = error.fault


def _file_fault(source: RunSource, name: str, listed: Entry | None, found: Findings) -> str | None:
    if not _exists(source, name):
        return "is missing"
    try:
        with opened(f"{source.path}/{name}") as stream:
            entry = entry_of(stream)
            if listed and entry["bytes"] != listed["bytes"]:
                return f"has {entry['bytes']:,} bytes, not {listed['bytes']:,}"
            if listed and entry["sha256"] != listed["sha256"]:
                return "does not match its checksum"
            if (table := name.partition("/")[0]) not in SCHEMAS:
                return None
            rows = _rows_in(stream, table, decode=listed is None)
    except InputError as error:
        if not isinstance(source, RunFolder):  # the store's fault, and not the file's
            raise
        return f"cannot be read ({error.__cause__})"
    if isinstance(rows, str):
        return rows
    if listed and rows != listed.get("rows"):
        return f"has {rows:,} rows, not {listed.get('rows')}"
    found.sound[name] = {"rows": rows, **entry}
    return None if listed else UNLISTED


def _rows_in(stream: IO[bytes], table: str, *, decode: bool) -> int | str:
    """Or its fault. A file without a checksum is read through."""
    try:
        file = pq.ParquetFile(stream)
        if not file.schema_arrow.equals(SCHEMAS[table]):
            return f"does not have the columns of `{table}`"
        for group in range(file.num_row_groups * decode):
            for batch in file.iter_batches(1024, row_groups=[group]):
                batch.validate(full=True)
    except (pa.ArrowException, OSError, ValueError):
        return "is not readable as Parquet"
    return int(file.metadata.num_rows)


def _check_rows(source: RunSource, found: Findings) -> int:
    """Gives the newest policy that the rows know of."""
    names = {table: [n for n in found.sound if n.startswith(f"{table}/")] for table in SCHEMAS}
    description = found.description or {}
    # Publishing leaves removed rows out, and a derived run may come from what was published.
    may_be_short = "published" in found.manifest or bool(description.get("parents", True))
    with connect_files(source, names) as database:
        faults = check_rows.row_faults(
            database, description.get("run_id"), may_be_short=may_be_short
        )
        for table, number, fault in faults:
            if found.sound.pop(name := names[table][number], None):
                found.problems[name] = fault
        found.lost_tasks = check_rows.count_lost_tasks(database)
        return check_rows.newest_finished_version(database)


def _forget_replaced(remote: Remote, before: dict[str, Entry], found: Findings) -> None:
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
    with opened(f"{source.path}/{name}") as stream:
        return stream.read()
