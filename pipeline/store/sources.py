"""Where stored rows lie: run folders, and datasets of their Parquet files."""

import atexit
import itertools
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.errors import InputError, as_input_error
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.paths import expanded, is_url
from rollmill.pipeline.store.folder import RunFolder, parse_description, refuse_folder_of_runs
from rollmill.pipeline.store.formats import (
    has_changed,
    is_migrated,
    is_older,
    missing_columns,
    read_batches,
)
from rollmill.pipeline.store.manifest import (
    DESCRIPTION,
    MANIFEST,
    DamagedRunError,
    Manifest,
    refuse_wrong_size,
)
from rollmill.pipeline.store.remote import Remote
from rollmill.schemas.tables import SCHEMAS

if TYPE_CHECKING:
    import polars as pl

log = logging.getLogger(__name__)

_HUB = "hf://datasets/"
_HUB_NAME = re.compile(r"([\w.-]+/[\w.-]+)(?:@(.+?))?/?")
_TRAIN_SPLIT = re.compile("(?<![a-z])train(?![a-z])")
_ROWS_AT_ONCE = 1024
_FOOTER_BYTES = 1 << 16


@dataclass(frozen=True)
class RolloutFile:
    name: str
    """The same after its run has moved."""
    location: str

    def batches(self, columns: Sequence[str]) -> Iterator["pl.DataFrame"]:
        """Only these columns are read, also from the Hub, and nothing is kept on disk."""
        import polars as pl

        with open_location(self.location) as stream:
            file = pq.ParquetFile(stream)
            require_columns(file, "rollouts", columns, self.location)
            for batch in read_batches(file, "rollouts", _ROWS_AT_ONCE, columns):
                yield pl.DataFrame(batch)


@dataclass(frozen=True)
class ParquetDataset:
    """Rollouts outside a run folder: on the Hub at one commit, or in any folder."""

    path: str
    names: tuple[str, ...]
    """Of all its files."""
    is_latest: bool = False
    """It was named without a revision."""

    def rollout_files(self) -> list[RolloutFile]:
        tables = [PurePosixPath(name) for name in self.names if name.endswith(".parquet")]
        chosen = [path for path in tables if path.parts[0] == "rollouts"] or tables
        # A held-out split must not be trained on.
        chosen = [path for path in chosen if _TRAIN_SPLIT.search(str(path))] or chosen
        if not chosen:
            raise InputError(f"{self.path} is not a run folder, and has no Parquet files.")
        return [RolloutFile(self._identity(path), f"{self.path}/{path}") for path in sorted(chosen)]

    def description(self) -> dict[str, Any]:
        """What a run's run.json would say, as far as training needs it."""
        return self._description

    @cached_property
    def _description(self) -> dict[str, Any]:
        files = self.rollout_files()
        if "run.json" in self.names:
            with open_location(f"{self.path}/run.json") as stream:
                return parse_description(stream.read(), self.path)
        run_id = stable_hash([file.name for file in files])[:16]
        return {"run_id": run_id, **_described_by_rows(files)}

    def _identity(self, name: PurePosixPath) -> str:
        """The commit says what a file holds; on disk, the footer's sizes and statistics do."""
        if self.path.startswith(_HUB):
            return f"{self.path}/{name}"
        with open_location(f"{self.path}/{name}") as stream:
            size = stream.seek(0, os.SEEK_END)
            stream.seek(max(0, size - _FOOTER_BYTES))
            return f"{stable_hash(size, stream.read().hex())}/{name}"


@dataclass(frozen=True, kw_only=True)
class MirroredRun(ParquetDataset):
    """A run at a URL, as its manifest listed it at one moment."""

    stored: dict[str, Any] = field(compare=False)
    manifest: Manifest = field(compare=False)

    @classmethod
    def at(cls, url: str) -> "MirroredRun":
        remote = Remote(url)
        if (description := remote.description()) is None:
            raise InputError(f"There is no run at {remote.url}: it has no {DESCRIPTION}.")
        manifest, sizes = remote.manifest(), remote.sizes()
        if manifest is None and any(name.endswith(".parquet") for name in sizes):
            raise DamagedRunError(remote.url, MANIFEST, "is missing")
        manifest = manifest or {"files": {}}
        try:
            for name, entry in manifest["files"].items():
                refuse_wrong_size(remote.url, name, entry, sizes.get(name))
        except DamagedRunError:
            if remote.manifest() == manifest:
                raise
            return cls.at(url)  # it may have been migrated meanwhile
        names = tuple(sorted(manifest["files"]))
        return cls(remote.url, names, stored=description, manifest=manifest)

    def rollout_files(self) -> list[RolloutFile]:
        own = (name for name in self.names if name.startswith("rollouts/"))
        return [RolloutFile(f"{self.stored['run_id']}/{n}", f"{self.path}/{n}") for n in own]

    def description(self) -> dict[str, Any]:
        return self.stored

    @cached_property
    def starting_policy(self) -> Path | None:
        """A copy that lasts as long as this process."""
        listed = self.manifest.get("mirrored", {}).items()
        if not (files := {n: own for n, own in listed if n.startswith("policies/0000/")}):
            return None
        scratch = Path(tempfile.mkdtemp(prefix="rollmill-policy-"))
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        for name, entry in files.items():
            if not Remote(self.path).fetch(name, entry, scratch / name):
                raise DamagedRunError(self.path, name, "is damaged or missing")
        return RunFolder(scratch).policy(0)


RunSource = RunFolder | ParquetDataset


def open_source(text: str) -> RunSource:
    if text.startswith("hf://"):
        return _on_the_hub(text)
    if is_url(text):
        return MirroredRun.at(text)
    path = expanded(text).absolute()
    if RunFolder(path).is_run() or not path.is_dir():
        return RunFolder.existing(text)
    if (path / MANIFEST).is_file() and (path / "journal").is_dir():
        raise DamagedRunError(path, DESCRIPTION, "is missing")
    if not (path / "rollouts").is_dir():
        refuse_folder_of_runs(Path(text))
    names = (file.relative_to(path).as_posix() for file in path.rglob("*.parquet"))
    return ParquetDataset(str(path), tuple(sorted(names)))


def open_sources(texts: Sequence[str | Path]) -> tuple[RunSource, ...]:
    return distinct(open_source(str(text)) for text in texts)


def distinct(given: Iterable[RunSource]) -> tuple[RunSource, ...]:
    sources = tuple(given)
    if not sources:
        raise InputError("Name at least one run.")
    if len({source.description()["run_id"] for source in sources}) < len(sources):
        raise InputError("The same run is named twice, or beside a copy of itself.")
    return sources


def warn_of_parents(sources: Sequence[RunSource]) -> None:
    """Of a curated run that is named beside its parent, as `runs/*` easily does."""
    described = [(source.path, source.description()) for source in sources]
    places = {own["run_id"]: path for path, own in described}
    for path, own in described:
        parents = own.get("parent_ids", []) if own.get("command") == "curate" else []
        for parent in sorted(places.keys() & parents):
            log.warning(
                "%s was curated from %s, which brings back the removed rows and repeats the "
                "others. Name only one of the two.",
                path,
                places[parent],
            )


def table_files(source: RunSource, table: str) -> list[str]:
    """The sealed ones, as locations for `open_location`."""
    if isinstance(source, RunFolder):
        return [str(path) for path in source.parts(table)]
    if table == "rollouts":
        return [file.location for file in source.rollout_files()]
    own = (name for name in source.names if name.startswith(f"{table}/"))
    return [f"{source.path}/{name}" for name in own if name.endswith(".parquet")]


def scan_table(table: str, files: Sequence[Path]) -> "pl.LazyFrame":
    import polars as pl

    if not files:
        return pl.LazyFrame(schema=pl.Schema(SCHEMAS[table]))
    scans = []
    for is_old, alike in itertools.groupby(files, lambda file: _is_older_file(table, file)):
        own = list(alike)
        scans.append(
            _scan_older(table, own)
            if is_old
            else pl.scan_parquet(own, glob=False, hive_partitioning=False)
        )
    return pl.concat(scans)


def _is_older_file(table: str, file: Path) -> bool:
    import polars as pl

    scan = pl.scan_parquet(file, glob=False, hive_partitioning=False)
    return has_changed(table) and is_older(table, scan.collect_schema().names())


def _scan_older(table: str, files: Sequence[Path]) -> "pl.LazyFrame":
    import polars as pl
    from polars.io.plugins import register_io_source

    def frames(
        columns: list[str] | None, predicate: pl.Expr | None, *_: int | None
    ) -> Iterator[pl.DataFrame]:
        for path in files:
            with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                for batch in read_batches(file, table, _ROWS_AT_ONCE, columns or ()):
                    rows = pl.DataFrame(batch)
                    yield rows if predicate is None else rows.filter(predicate)

    return register_io_source(frames, schema=pl.Schema(SCHEMAS[table]))


def is_all_current(source: RunSource) -> bool:
    """Whether run.json vouches for every file's format, which saves reading their footers.

    Ask after listing the files: a run may be migrated and go on meanwhile.
    """
    if isinstance(source, RunFolder):
        is_described = source.is_run()
    else:
        is_described = isinstance(source, MirroredRun) or DESCRIPTION in source.names
    return is_described and is_migrated(source.description())


def stored_schema(location: str) -> pa.Schema:
    with open_location(location) as stream:
        return pq.read_schema(stream)


def remote_file_systems(sources: Sequence[RunSource]) -> list[Any]:
    """The fsspec file systems that their locations need."""
    urls = {path.partition(":")[0]: path for own in sources if is_url(path := str(own.path))}
    urls.pop("file", None)  # DuckDB reads these itself
    return [_hub_files() if url.startswith(_HUB) else Remote(url).files for url in urls.values()]


def pin_revision(source: RunSource, earlier_paths: Sequence[str]) -> RunSource:
    """A resumed training stays with the commit that it began with."""
    if isinstance(source, ParquetDataset) and source.is_latest and source.path not in earlier_paths:
        name = source.path.rpartition("@")[0]
        for path in earlier_paths:
            if path.rpartition("@")[0] == name:
                return _on_the_hub(path)
    return source


def rollout_files(source: RunSource, round_number: int | None = None) -> list[RolloutFile]:
    if isinstance(source, ParquetDataset):
        return source.rollout_files()
    run_id = source.description()["run_id"]
    return [
        RolloutFile(f"{run_id}/{path.relative_to(source.path)}", str(path))
        for path in source.parts("rollouts", round_number)
    ]


@contextmanager
def open_location(location: str) -> Iterator[IO[bytes]]:
    with as_input_error(f"Cannot read {location}"):
        if location.startswith(_HUB):
            with _hub_files().open(location, "rb") as remote:
                yield remote
        elif is_url(location):
            parent, _, name = location.rpartition("/")
            with Remote(parent).open(name) as stored:
                yield stored
        else:
            with Path(location).open("rb") as local:
                yield local


def require_columns(
    file: pq.ParquetFile, table: str, columns: Sequence[str], location: str
) -> None:
    if missing := missing_columns(table, file.schema_arrow.names, columns):
        raise InputError(
            f"{location} does not hold rollmill's rollouts: it has no column "
            f"{missing[0]}. `rollmill score` makes them from prompts and completions."
        )


def _on_the_hub(text: str) -> ParquetDataset:
    from huggingface_hub import HfApi

    from rollmill.pipeline.inputs.hub import resolve_commit
    from rollmill.pipeline.inputs.locations import HubDataset
    from rollmill.pipeline.inputs.source import Source

    if not (match := _HUB_NAME.fullmatch(text.removeprefix(_HUB))):
        raise InputError(f"{text} is not of the form {_HUB}OWNER/NAME, perhaps with @REVISION.")
    name, revision = match.groups()
    commit = resolve_commit(HubDataset(name), Source(path=text, revision=revision))
    with as_input_error(f"Cannot read {text}"):
        names = HfApi().list_repo_files(name, repo_type="dataset", revision=commit)
    return ParquetDataset(f"{_HUB}{name}@{commit}", tuple(sorted(names)), revision is None)


def _described_by_rows(files: Sequence[RolloutFile]) -> dict[str, Any]:
    env = model = None
    for rows in (rows for file in files for rows in file.batches(["env", "model"])):
        env, model = env or rows["env"][0], rows["model"].drop_nulls().first()
        if model:
            break
    policy = {"model": model} if model else {}
    recipe = {"env": {"name": env or "unknown"}, "seed": 0, "policy": policy, "train": {}}
    return {"model_revision": None, "tokenizer_hash": None, "recipe_name": "", "recipe": recipe}


def _hub_files() -> Any:
    from huggingface_hub import HfFileSystem

    class ExactRanges(HfFileSystem):
        """Parquet asks for exact ranges; reading ahead would fetch the other columns too."""

        def open(self, *arguments: Any, **options: Any) -> Any:
            options["cache_type"] = "none"
            return super().open(*arguments, **options)

        def modified(self, path: str, **_: Any) -> datetime:
            """DuckDB asks. A commit's files never change."""
            return datetime.fromtimestamp(0, UTC)

    return ExactRanges()
