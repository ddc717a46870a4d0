"""Works out what a source's path stands for: some files, a dataset folder or a Hub dataset."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.formats import SUFFIXES, Format, format_by_name
from rollmill.pipeline.inputs.records import DataFile
from rollmill.pipeline.inputs.source import ALL_SPLITS, RUN_KEYS, Source
from rollmill.pipeline.paths import expanded

_HUB_PREFIX = "hf://datasets/"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_NOT_DATA = re.compile(
    r"\.|~\$|__MACOSX$|(readme|licen[cs]e)\.txt$|dataset_(infos?|dict)\.json$", re.IGNORECASE
)


@dataclass(frozen=True)
class HubDataset:
    name: str


@dataclass(frozen=True)
class DatasetFolder:
    """A folder laid out like a Hub dataset, from which a config or a split is wanted."""

    path: Path
    files: list[DataFile]


def locate(source: Source) -> list[DataFile] | DatasetFolder | HubDataset:
    if source.table is None and (key := next((k for k in RUN_KEYS if getattr(source, k)), None)):
        problem = "is none" if expanded(source.path).exists() else "does not exist"
        raise InputError(f"`{key}` is for tasks from a run folder, and {source.path} {problem}.")
    try:
        location = _locate(source)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from error
    if source.revision is not None and not isinstance(location, HubDataset):
        raise InputError(f"`revision` is for Hub datasets, and {source.path} is local.")
    if source.config is not None and isinstance(location, list):
        raise InputError(f"`config` is for datasets; {source.path} has no configs.")
    return location


def _locate(source: Source) -> list[DataFile] | DatasetFolder | HubDataset:
    if source.table is not None:
        return [DataFile(source.table, source.path)]
    if "://" in source.path:
        name = source.path.removeprefix(_HUB_PREFIX).rstrip("/")
        if not _HUB_NAME.fullmatch(name):
            raise InputError(
                f"{source.path}: the only address that can be read is {_HUB_PREFIX}OWNER/NAME. "
                "Choose a part of it with `config`, `split` and `revision`."
            )
        return HubDataset(name)
    path = expanded(source.path)
    if path.is_file():
        return [DataFile(path, path.name)]
    if path.is_dir():
        files = _files_in_folder(path)
        if source.config is None and source.split in (None, ALL_SPLITS):
            return _refuse_stray_text(files, source)
        return DatasetFolder(path, files)
    if path.exists():
        raise InputError(f"{source.path} is a pipe or a device. Save the rows to a file.")
    if re.search(r"[*?\[]", source.path):
        return _refuse_stray_text(_files_matching(str(path)), source)
    if _HUB_NAME.fullmatch(source.path) and format_by_name(path) is None:
        return HubDataset(source.path)
    raise InputError(f"{source.path} does not exist.")


def _files_in_folder(folder: Path) -> list[DataFile]:
    def fail(error: OSError) -> None:
        raise error

    paths = []
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not _NOT_DATA.match(name)]
        paths += [path for name in names if _is_data(path := Path(parent, name))]
    if not paths:
        raise InputError(f"The folder {folder} has no data files ({', '.join(SUFFIXES)}).")
    return [DataFile(path, str(path.relative_to(folder))) for path in sorted(paths)]


def _files_matching(pattern: str) -> list[DataFile]:
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207 (may be absolute)
    paths = sorted({path for path in matches if _is_data(path) and not path.is_dir()})
    if not paths:
        raise InputError(f"No data file matches {pattern}.")
    return [DataFile(path, str(path)) for path in paths]


def _is_data(path: Path) -> bool:
    return format_by_name(path) is not None and not _NOT_DATA.match(path.name)


def _refuse_stray_text(files: list[DataFile], source: Source) -> list[DataFile]:
    """Any text reads as prompts, so notes that lie beside the data would become tasks unseen."""
    texts = [file for file in files if format_by_name(file.path) is Format.PLAIN_TEXT]
    if 0 < len(texts) < len(files):
        raise InputError(
            f"{source.path} mixes data files with {texts[0].name}, which could be prompts or "
            "notes. Choose the files with a glob, such as *.jsonl."
        )
    return files
