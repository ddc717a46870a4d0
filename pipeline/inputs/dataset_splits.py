"""Which splits of a source are read, so that test rows reach training only when asked for."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Literal

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns
from rollmill.pipeline.inputs.records import DataFile, RawRow, UnreadableRow
from rollmill.pipeline.inputs.source import ALL_SPLITS, Source
from rollmill.pipeline.paths import expanded

log = logging.getLogger(__name__)

Purpose = Literal["train", "evaluate", "decontaminate"] | None
"""What the rows are for. With None, the user has to choose among several splits."""

_UNNAMED = "unnamed"
_HELD_OUT = ("test", "validation")
# The words that `datasets` goes by, and a few more. In a name with two, the first here counts.
_WORDS = {
    "test": re.compile(r"\b(test(ing|mini)?|eval(uation)?|h[eo]ld ?out)(set)?\b"),
    "validation": re.compile(r"\b(val|valid|validation|dev)(set)?\b"),
    "train": re.compile(r"\btrain(ing)?(set)?\b"),
}
_BETWEEN_WORDS = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])")
_NO_WILDCARD = re.compile(r"[^*?\[]+")
_SPLIT_COLUMN = KnownColumns(["split"])


@lru_cache(maxsize=1024)
def split_in(name: str) -> str:
    """`train`, `validation`, `test` or `unnamed`."""
    words = _BETWEEN_WORDS.sub(" ", name).lower()
    return next((split for split, pattern in _WORDS.items() if pattern.search(words)), _UNNAMED)


def dataset_splits(names: list[str], source: Source, purpose: Purpose) -> list[str]:
    """Of a dataset, whose splits may have any names."""
    if source.split == ALL_SPLITS:
        return names
    if source.split is not None:
        if source.split not in names:
            raise _choice(source, f"has no split {source.split!r}", names)
        return [source.split]
    chosen = _suited(names, source, purpose)
    if len(chosen) > 1 and purpose != "decontaminate":
        chosen = [name for name in _WORDS if purpose and name in chosen]
        if len(chosen) != 1:
            raise _choice(source, "has several splits", names)
    _say_left_out(source, "splits", [name for name in names if name not in chosen])
    return chosen


def files_of_split(files: list[DataFile], source: Source) -> list[DataFile]:
    """Those whose names say that they hold `source.split`."""
    return [file for file in files if _split_of(file, source) == source.split]


def default_files(files: list[DataFile], source: Source, purpose: Purpose) -> list[DataFile]:
    splits = {file: _split_of(file, source) for file in files}
    found = set(splits.values())
    # With `data/test/` or `data/test-*.parquet`, the user has named the split.
    typed = expanded(source.path).parts[max(0, len(_root(source).parts) - 1) :]
    if len(found) == 1 and found <= set(map(split_in, typed)):
        return files
    chosen = _default_among(found, source, purpose)
    _say_left_out(source, "files", [file.name for file in files if splits[file] not in chosen])
    return [file for file in files if splits[file] in chosen]


def default_rows(
    read: Callable[[], Iterator[RawRow | UnreadableRow]], source: Source, purpose: Purpose
) -> Iterator[RawRow | UnreadableRow]:
    """Goes by a column `split`, if its rows are of several splits."""
    chosen: Collection[str] | None = None
    for record in read():
        stated = _stated_split(record)
        if stated is None or (purpose == "train" and split_in(stated) not in _HELD_OUT):
            yield record
            continue
        if chosen is None:
            found = set(map(split_in, filter(None, map(_stated_split, read()))))
            chosen = found if len(found) == 1 else _default_among(found, source, purpose)
            _say_left_out(source, "rows whose `split` is", sorted(found.difference(chosen)))
        if split_in(stated) in chosen:
            yield record


def rows_of_split(
    records: Iterator[RawRow | UnreadableRow], source: Source
) -> Iterator[RawRow | UnreadableRow]:
    """Those whose column `split` says that they are of `source.split`."""
    found: dict[str, None] = {}
    any_chosen = False
    for record in records:
        if (stated := _stated_split(record)) is not None:
            found[stated] = None
        if isinstance(record, UnreadableRow):
            yield record
        elif stated is not None and source.split in (stated, split_in(stated)):
            any_chosen = True
            yield record
    if not found:
        raise InputError(f"`split` is {source.split!r}, but {source.path} has no splits by name.")
    if not any_chosen:
        raise _choice(source, f"has no split {source.split!r}", list(found)[:30])


def _suited(names: Collection[str], source: Source, purpose: Purpose) -> list[str]:
    def of(*splits: str) -> list[str]:
        return [name for name in names if split_in(name) in splits]

    match purpose:
        case "train" if names and not of("train", _UNNAMED):
            raise _choice(source, "has only held-out rows, which are not for training", names)
        case "train":
            return of("train", _UNNAMED)
        case "evaluate":
            return [*(of("test") or of("validation")), *of(_UNNAMED)] or of("train")
        case "decontaminate":
            return of(*_HELD_OUT, _UNNAMED) or of("train")
    return list(names)


def _default_among(found: set[str], source: Source, purpose: Purpose) -> list[str]:
    """Of files or rows. Those that name no split go with `train`."""
    chosen = _suited(names := sorted(found), source, purpose)
    if purpose in ("evaluate", None) and len(chosen) > 1 and set(chosen) & set(_HELD_OUT):
        raise _choice(source, "has several splits", names)
    return chosen


def _split_of(file: DataFile, source: Source) -> str:
    """A folder's name counts before a file's, but no folder above the source does."""
    splits = map(split_in, file.path.parts[len(_root(source).parts) :])
    return next((split for split in splits if split != _UNNAMED), _UNNAMED)


def _root(source: Source) -> Path:
    """The path, up to a glob's first wildcard."""
    path = expanded(source.path)
    return path if path.exists() else Path(*takewhile(_NO_WILDCARD.fullmatch, path.parts))


def _stated_split(record: RawRow | UnreadableRow) -> str | None:
    for name, value in record.fields.items() if isinstance(record, RawRow) else ():
        if name in _SPLIT_COLUMN and isinstance(value, str) and len(value) < 64:
            return value.strip() or None
    return None


def _choice(source: Source, problem: str, names: Iterable[str]) -> InputError:
    listed = ", ".join([*(name for name in names if name != _UNNAMED), ALL_SPLITS])
    return InputError(f"{source.path} {problem}. Set `split` to one of: {listed}.")


def _say_left_out(source: Source, what: str, names: list[str]) -> None:
    if names:
        listed = ", ".join(names[:5]) + (", ..." if names[5:] else "")
        log.warning(
            "Of %s, left out the %s %s. `split` chooses otherwise.", source.path, what, listed
        )
