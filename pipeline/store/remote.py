"""A run at a URL, through fsspec. Credentials and endpoints come from the environment."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from rollmill.pipeline.durable import publish
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.paths import mirror_url
from rollmill.pipeline.store.folder import parse_description
from rollmill.pipeline.store.manifest import (
    DESCRIPTION,
    MANIFEST,
    Entry,
    Manifest,
    checksums,
    parse_manifest,
)

_ATOMIC_PROTOCOLS = ("s3", "s3a", "gs", "gcs", "az", "abfs")
_BLOCK_BYTES = 16 << 20


class RemoteError(InputError):
    """The store did not answer, or refused. It may do better later."""


class Remote:
    def __init__(self, url: str) -> None:
        import fsspec

        self.url = mirror_url(url)
        self.protocol = self.url.partition(":")[0]
        options: dict[str, Any] = {"use_listings_cache": False}
        self._put_options = {}
        if self.protocol in ("s3", "s3a"):
            # Parquet asks for exact ranges, and the default parts would take 500 MB of memory.
            options |= {"default_cache_type": "none", "max_concurrency": 2}
            # Some servers answer a range with the checksum of the whole object.
            options["config_kwargs"] = {"response_checksum_validation": "when_required"}
            self._put_options = {"chunksize": _BLOCK_BYTES}
        try:
            with self._as_remote_error(unchanged=ImportError):
                self.files, self._root = fsspec.url_to_fs(self.url, **options)
        except ImportError as error:
            remedy = "pip install 'rollmill[s3]'" if self._put_options else error
            raise InputError(f"{self.protocol}:// needs another package: {remedy}") from error

    def sizes(self) -> dict[str, int]:
        """Of all that lies there, by name."""
        with self._as_remote_error(), suppress(FileNotFoundError):
            found = self.files.find(self._root, detail=True)
            names = {path.removeprefix(f"{self._root}/"): own for path, own in found.items()}
            return {name: own["size"] for name, own in names.items() if name and name[-1] != "/"}
        return {}

    def read(self, name: str) -> bytes | None:
        with self._as_remote_error(), suppress(FileNotFoundError):
            return bytes(self.files.cat_file(self._path(name)))
        return None

    def open(self, name: str) -> IO[bytes]:
        stream: IO[bytes] = self.files.open(self._path(name), "rb")
        return stream

    def description(self) -> dict[str, Any] | None:
        content = self.read(DESCRIPTION)
        return None if content is None else parse_description(content, self.url)

    def manifest(self) -> Manifest | None:
        content = self.read(MANIFEST)
        return None if content is None else parse_manifest(content, self.url)

    def fetch(self, name: str, entry: Entry, target: Path) -> bool:
        """Returns whether the store had a good copy. `target` appears whole, or not at all."""
        draft = target.with_name(f".{target.name}.draft")
        try:
            with self._as_remote_error(), suppress(FileNotFoundError), self.open(name) as stream:
                draft.parent.mkdir(parents=True, exist_ok=True)
                with draft.open("wb") as local:
                    shutil.copyfileobj(stream, local, _BLOCK_BYTES)
                if file_sha256(draft) in checksums(entry):
                    publish(draft, target)
                    return True
            return False
        finally:
            draft.unlink(missing_ok=True)

    def write(self, name: str, content: object) -> None:
        with self._replacing(name) as path:
            self.files.pipe_file(path, json.dumps(content, indent=2).encode() + b"\n")

    def put(self, name: str, file: Path) -> None:
        with self._replacing(name) as path:
            self.files.put_file(str(file), path, **self._put_options)

    def remove(self, name: str) -> None:
        with self._as_remote_error(), suppress(FileNotFoundError):
            self.files.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextmanager
    def _replacing(self, name: str) -> Iterator[str]:
        final = self._path(name)
        with self._as_remote_error():
            if self.protocol in _ATOMIC_PROTOCOLS:
                yield final
                return
            parent, _, own = final.rpartition("/")
            self.files.makedirs(parent, exist_ok=True)
            yield (draft := f"{parent}/.{own}.draft")
            if self.protocol == "file":
                publish(Path(draft), Path(final))
            else:
                self.files.mv(draft, final)

    @contextmanager
    def _as_remote_error(self, unchanged: type[Exception] = InputError) -> Iterator[None]:
        try:
            yield
        except unchanged:
            raise
        except Exception as error:  # each store's client has its own kinds
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            raise RemoteError(f"Cannot use {self.url}: {cause}.") from error
