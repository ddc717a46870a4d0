"""Files that travel through Ray's object store, as the nodes may share no disk."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import ray

from rollmill.pipeline.errors import InputError

_CHUNK_BYTES = 16 << 20  # no side holds a whole model in memory

Parcel = Mapping[Path, list["ray.ObjectRef[bytes]"]]
"""References to each file's chunks, by its relative path."""


def pack(files: Iterable[Path], root: Path) -> Parcel:
    parcel = {}
    for path in files:
        try:
            with path.open("rb") as file:
                chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
                parcel[path.relative_to(root)] = [ray.put(chunk) for chunk in chunks]
        except OSError as error:
            raise InputError(f"Cannot send {path} to the workers: {error.strerror}.") from error
    return parcel


def unpack(parcel: Parcel, root: Path) -> None:
    for name, chunks in parcel.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        with (root / name).open("wb") as file:
            for chunk in chunks:
                file.write(ray.get(chunk))
