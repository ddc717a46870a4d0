"""Where published files go: a repository on the Hub, or a dry run's folder.

Their manifest lists them, which is how a later publication knows them from anyone else's.
"""

import json
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import pyarrow.parquet as pq
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, HfUri, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from rollmill.pipeline.durable import publish, write_json
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.store.sampled import REMOVED
from rollmill.pipeline.text import shortened
from rollmill.schemas.tables import SCHEMAS

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
_DATA_FOLDERS = (*SCHEMAS, "sft", "dpo", REMOVED)

# Without these, no reader takes the folder for a dataset or a model.
_INDEX_FILES = ("README.md", "run.json", "config.json", "adapter_config.json")

RepoType = Literal["dataset", "model"]
_T = TypeVar("_T")

FIRST_WAIT_S = 2.0
# The header `RateLimit: "api";r=0;t=55` has the requests that remain and the seconds to the reset.
_QUOTA_SPENT = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")
_MAX_ATTEMPTS, _MAX_WAIT_S, _TIMEOUT_S = 4, 330, 30
# 412: someone else committed meanwhile.
_TRANSIENT_STATUSES = (408, 409, 412, 429, 500, 502, 503, 504)


def client() -> HfApi:
    """The client itself reads HF_ENDPOINT only on import."""
    return HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)


def parse_repo_id(text: str) -> str:
    name = text.removeprefix("hf://").removeprefix("datasets/") if "://" in text else text
    try:
        return HfUri(type="dataset", id=name).id
    except ValueError as error:
        cause = str(error).removeprefix("Invalid HF URI. ")
        raise InputError(f"'{text}' is not of the form OWNER/NAME. {cause}") from error


class HubRepository:
    """All files arrive in one commit, so none is seen before the others."""

    def __init__(self, name: str, kind: RepoType, *, public: bool) -> None:
        self._name, self._kind, self._public, self._api = name, kind, public, client()
        if not get_token():
            raise InputError(
                "Publishing needs a Hugging Face token that may write: set HF_TOKEN, or run "
                "`hf auth login`. --dry-run DIR needs none."
            )
        self._with_retries(self._head)  # before the shards are written, which may take minutes

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{'datasets/' * (self._kind == 'dataset')}{self._name}"

    def write(self, staging: Path, message: str) -> tuple[str, list[str]]:
        """Returns the commit, and the stale files that it deleted."""
        return self._with_retries(lambda: self._commit(staging, message))

    def _head(self) -> tuple[str | None, list[str]] | None:
        """The newest commit and its files, if the repository exists."""
        try:
            info = self._api.repo_info(self._name, repo_type=self._kind, timeout=_TIMEOUT_S)
        except RepositoryNotFoundError:
            return None
        if not info.private and not self._public:
            raise InputError(
                f"{self._name} exists and is public. Add --public to publish there for anyone to "
                "read, or choose another name."
            )
        if info.private and self._public:
            raise InputError(
                f"{self._name} exists and is private. rollmill does not change that, since its "
                "earlier commits would become public too. Leave out --public, choose another "
                f"name, or make it public at {self.url}/settings."
            )
        names = self._api.list_repo_files(self._name, repo_type=self._kind, revision=info.sha)
        return info.sha, names

    def _commit(self, staging: Path, message: str) -> tuple[str, list[str]]:
        api, name, kind = self._api, self._name, self._kind
        if (head := self._head()) is None:
            api.create_repo(name, repo_type=kind, private=not self._public, exist_ok=True)
            if (head := self._head()) is None:
                raise InputError(f"The token may not read {name}. Check its permissions.")
        parent, present = head
        new = list_files(staging)
        stale = _stale_files(
            name, present, self._published(parent) if MANIFEST in present else (), new
        )
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(file, staging / file) for file in new),
            *(CommitOperationDelete(file, is_folder=False) for file in stale),
        ]
        commit = api.create_commit(
            name, operations, commit_message=message, repo_type=kind, parent_commit=parent
        ).oid
        if lost := set(new) - set(api.list_repo_files(name, repo_type=kind, revision=commit)):
            raise InputError(
                f"The Hub left out {min(lost)}, so {name} is incomplete. If a .gitignore there "
                "matches it, remove that, and publish again."
            )
        return commit, stale

    def _published(self, commit: str | None) -> set[str]:
        with tempfile.TemporaryDirectory() as cache:
            file = self._api.hf_hub_download(
                self._name, MANIFEST, repo_type=self._kind, revision=commit, cache_dir=cache
            )
            return _published_files(Path(file).read_bytes())

    def _with_retries(self, attempt: Callable[[], _T]) -> _T:
        """The client repeats the upload of a file, but not its other requests."""
        tries = 0
        while True:
            try:
                return attempt()
            except RollmillError:
                raise
            except Exception as error:  # from the client, its HTTP library, or Xet
                tries += 1
                cause, wait_s = self._transient_cause(error, FIRST_WAIT_S * 2 ** (tries - 1))
                if tries == _MAX_ATTEMPTS or wait_s > _MAX_WAIT_S:
                    raise RollmillError(
                        f"Publishing to {self._name} failed: {cause}. No part of it is visible "
                        "without the rest. Repeat the command: shards that arrived are not sent "
                        "again."
                    ) from error
                log.warning("Trying again in %.0f s: %s.", wait_s, cause)
                time.sleep(wait_s)

    def _transient_cause(self, error: Exception, wait_s: float) -> tuple[str, float]:
        """With the time to wait. Raises if waiting would not help."""
        answer = next((own for own in _causes(error) if isinstance(own, HfHubHTTPError)), None)
        if answer is None:
            if isinstance(error, ValueError):
                raise InputError(f"The Hub refused the files: {_summary(error)}.") from error
            return f"the connection to the Hub failed ({_summary(error)})", wait_s
        status, headers = answer.response.status_code, answer.response.headers
        said = f"HTTP {status}: {_summary(answer.server_message or answer.response.reason_phrase)}"
        if status in (401, 403):
            raise InputError(
                f"The Hub refused the token ({said}). It must be valid, and may write to "
                f"{self._name}: set HF_TOKEN, or run `hf auth login`."
            ) from error
        if status not in _TRANSIENT_STATUSES:
            detail = _summary(error) if isinstance(error, ValueError) else said
            raise InputError(f"The Hub refused {self._name}: {detail}.") from error
        if status != 429:
            return f"the Hub answered {said}", wait_s
        if reset := _QUOTA_SPENT.search(headers.get("RateLimit", "")):
            wait_s = max(wait_s, int(reset[1]))
        elif (after := headers.get("Retry-After", "")).isdecimal():
            wait_s = max(wait_s, int(after))
        return f"the Hub's rate limit is reached, for {wait_s:.0f} s more", wait_s


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _summary(said: object) -> str:
    """Without the query of any address, which for an upload is a signature."""
    text = re.sub(r"(://\S+?)\?\S+", r"\1", " ".join(str(said).split()))
    text = text.replace(get_token() or "\0", "[key]")
    return shortened(text, 300).rstrip(".") or type(said).__name__


class LocalFolder:
    """Gets the files that the Hub would."""

    def __init__(self, path: Path, source: Path) -> None:
        self.path = expanded(path).resolve()
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--dry-run {path} is a file, and a folder is needed.")
        if self.path.is_relative_to(source.resolve()):
            raise InputError(f"--dry-run {path} is inside what is published. Choose a new folder.")
        if self.path.is_dir() and any(self.path.iterdir()) and not self._published():
            raise InputError(
                f"--dry-run {path} holds files that `rollmill publish` did not write. "
                "Choose a new or empty folder."
            )

    def write(self, staging: Path) -> list[str]:
        """Returns the stale files that it deleted."""
        if not self.path.exists():
            publish(staging, self.path)
            return []
        new, ours = list_files(staging), self._published()
        stale = _stale_files(str(self.path), list_files(self.path), ours, new)
        # Old and new are all listed first, so that a repeat after a crash knows them as its own.
        listed: dict[str, object] = {name: {} for name in sorted({*ours, *new})}
        write_json(self.path / MANIFEST, {"files": {}, "published": listed})
        for name in sorted(ours.intersection(list_files(self.path)) - {MANIFEST}, key=_is_data):
            (self.path / name).unlink()
            for folder in Path(name).parents[:-1]:
                with suppress(OSError):
                    (self.path / folder).rmdir()
        for name in sorted(new, key=lambda name: (name == MANIFEST, not _is_data(name))):
            publish(staging / name, self.path / name)
        return stale

    def _published(self) -> set[str]:
        file = self.path / MANIFEST
        return _published_files(file.read_bytes()) if file.is_file() else set()


def _is_data(name: str) -> bool:
    return name not in _INDEX_FILES


def list_files(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def write_manifest(staging: Path) -> None:
    """`files` is as in any run folder; `published` has the others."""
    manifest: dict[str, dict[str, Any]] = {"files": {}, "published": {}}
    for name in list_files(staging):
        path = staging / name
        rows = {"rows": pq.read_metadata(path).num_rows} if path.suffix == ".parquet" else {}
        section = "files" if name.partition("/")[0] in SCHEMAS else "published"
        manifest[section][name] = rows | {"bytes": path.stat().st_size, "sha256": file_sha256(path)}
    write_json(staging / MANIFEST, manifest)


def _published_files(manifest: bytes) -> set[str]:
    """Empty, if this is the manifest of a run or of something else."""
    try:
        content = json.loads(manifest)
        return {MANIFEST, *content["files"], *content["published"]}
    except (ValueError, KeyError, TypeError):
        return set()


def _stale_files(
    place: str, present: Collection[str], ours: Collection[str], new: Collection[str]
) -> list[str]:
    """Refuses where another's file would be replaced, or be read as part of the dataset."""
    for name in sorted(set(present) - set(ours)):
        if name in new or (name.endswith(".parquet") and name.partition("/")[0] in _DATA_FOLDERS):
            fate = "be replaced" if name in new else "be read as part of the dataset"
            raise InputError(
                f"{place} has a file {name} that `rollmill publish` did not put there, and it "
                f"would {fate}. Nothing was changed. Move it, or publish to another place."
            )
    return sorted(set(present).intersection(ours).difference(new))
