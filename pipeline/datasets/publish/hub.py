"""A repository on the Hub. All files arrive in one commit, so none is seen before the others."""

import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import parse_ratelimit_headers, validate_repo_id  # type: ignore[attr-defined]

from rollmill.pipeline.datasets.publish.manifest import (
    MANIFEST,
    names_in,
    published_names,
    stale_names,
)
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.text import shortened

log = logging.getLogger(__name__)

Kind = Literal["dataset", "model"]
_T = TypeVar("_T")

FIRST_WAIT_S = 2.0
_TRIES, _LONGEST_WAIT_S, _TIMEOUT_S = 4, 330, 30
_PASSING = (408, 409, 412, 429, 500, 502, 503, 504)  # 412: someone else committed meanwhile


def client() -> HfApi:
    """The client itself reads HF_ENDPOINT only on import."""
    return HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)


def checked_name(text: str) -> str:
    name = text.removeprefix("hf://").removeprefix("datasets/") if "://" in text else text
    try:
        validate_repo_id(name)
    except ValueError as error:
        raise InputError(f"'{text}' is not of the form OWNER/NAME. {error}") from error
    if "/" not in name:
        raise InputError(f"'{text}' is not of the form OWNER/NAME.")
    return name


class Repository:
    def __init__(self, name: str, kind: Kind, *, public: bool) -> None:
        self._name, self._kind, self._public, self._api = name, kind, public, client()
        if not get_token():
            raise InputError(
                "Publishing needs a Hugging Face token that may write: set HF_TOKEN, or run "
                "`hf auth login`. --dry-run DIR needs none."
            )
        self._patiently(self._head)  # before the shards are written, which may take minutes

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{'datasets/' * (self._kind == 'dataset')}{self._name}"

    def receive(self, draft: Path, message: str) -> tuple[str, list[str]]:
        """Returns the commit, and the stale files that it deleted."""
        return self._patiently(lambda: self._commit(draft, message))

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

    def _commit(self, draft: Path, message: str) -> tuple[str, list[str]]:
        api, name, kind = self._api, self._name, self._kind
        if (head := self._head()) is None:
            api.create_repo(name, repo_type=kind, private=not self._public, exist_ok=True)
            if (head := self._head()) is None:
                raise InputError(f"The token may not read {name}. Check its permissions.")
        parent, present = head
        new = names_in(draft)
        stale = stale_names(name, present, self._ours(parent) if MANIFEST in present else (), new)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(file, draft / file) for file in new),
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

    def _ours(self, commit: str | None) -> set[str]:
        with tempfile.TemporaryDirectory() as cache:
            file = self._api.hf_hub_download(
                self._name, MANIFEST, repo_type=self._kind, revision=commit, cache_dir=cache
            )
            return published_names(Path(file).read_bytes())

    def _patiently(self, attempt: Callable[[], _T]) -> _T:
        """The client repeats the upload of a file, but not its other requests."""
        tries = 0
        while True:
            try:
                return attempt()
            except RollmillError:
                raise
            except Exception as error:  # from the client, its HTTP library, or Xet
                tries += 1
                cause, wait_s = self._passing_cause(error, FIRST_WAIT_S * 2 ** (tries - 1))
                if tries == _TRIES or wait_s > _LONGEST_WAIT_S:
                    raise RollmillError(
                        f"Publishing to {self._name} failed: {cause}. No part of it is visible "
                        "without the rest. Repeat the command: shards that arrived are not sent "
                        "again."
                    ) from error
                log.warning("Trying again in %.0f s: %s.", wait_s, cause)
                time.sleep(wait_s)

    def _passing_cause(self, error: Exception, wait_s: float) -> tuple[str, float]:
        """With the time to wait. Raises if waiting would not help."""
        answer = next((own for own in _causes(error) if isinstance(own, HfHubHTTPError)), None)
        if answer is None:
            if isinstance(error, ValueError):
                raise InputError(f"The Hub refused the files: {_words(error)}.") from error
            return f"the connection to the Hub failed ({_words(error)})", wait_s
        status, headers = answer.response.status_code, answer.response.headers
        said = f"HTTP {status}: {_words(answer.server_message or answer.response.reason_phrase)}"
        if status in (401, 403):
            raise InputError(
                f"The Hub refused the token ({said}). It must be valid, and may write to "
                f"{self._name}: set HF_TOKEN, or run `hf auth login`."
            ) from error
        if status not in _PASSING:
            detail = _words(error) if isinstance(error, ValueError) else said
            raise InputError(f"The Hub refused {self._name}: {detail}.") from error
        if status != 429:
            return f"the Hub answered {said}", wait_s
        if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
            wait_s = max(wait_s, limit.reset_in_seconds)
        elif (after := headers.get("Retry-After", "")).isdecimal():
            wait_s = max(wait_s, int(after))
        return f"the Hub's rate limit is reached, for {wait_s:.0f} s more", wait_s


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _words(said: object) -> str:
    """Without the query of any address, which for an upload is a signature."""
    text = re.sub(r"(://\S+?)\?\S+", r"\1", " ".join(str(said).split()))
    text = text.replace(get_token() or "\0", "[key]")
    return shortened(text, 300).rstrip(".") or type(said).__name__
