"""`rollmill publish`: stages the files of a dataset or a policy, then uploads or moves them."""

import logging
import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from rollmill.pipeline.datasets.publish.cards import DatasetStats
from rollmill.pipeline.datasets.publish.dataset import write_dataset
from rollmill.pipeline.datasets.publish.destinations import (
    HubRepository,
    LocalFolder,
    RepoType,
    list_files,
    parse_repo_id,
    write_manifest,
)
from rollmill.pipeline.datasets.publish.policy import find_publishable, write_policy
from rollmill.pipeline.datasets.publish.provenance import NOT_KNOWN, Origin, model_flag
from rollmill.pipeline.datasets.publish.tables import RowSelection
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.paths import expanded, split_best
from rollmill.pipeline.store.folder import RunFolder

log = logging.getLogger(__name__)

_MAX_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class PublishResult:
    name: str
    kind: RepoType
    files: list[str]
    bytes: int
    deleted: list[str]
    """Files of an earlier publication."""
    origins: list[Origin]
    contents: DatasetStats | None
    """Of a dataset."""
    folder: Path | None
    """Of a dry run."""
    url: str | None
    commit: str | None

    @property
    def missing_configs(self) -> dict[str, str]:
        """Why each has no rows."""
        return dict(self.contents.missing_configs) if self.contents else {}

    @property
    def without_licence(self) -> list[str]:
        return list(dict.fromkeys(own.name for own in self.origins if own.licence == NOT_KNOWN))

    @property
    def local_models(self) -> list[str]:
        return [own.name for own in self.origins if own.is_folder and own.role.endswith("model")]

    @property
    def model_flag(self) -> str:
        return model_flag(self.origins)


def publish(
    run: str | Path,
    name: str,
    *,
    dry_run: str | Path | None = None,
    public: bool = False,
    policy: bool = False,
    licence: str | None = None,
    include_removed: bool = False,
    evals: bool = True,
    columns: Sequence[str] = (),
    shard_mb: float = 256,
) -> PublishResult:
    """`run` is a run folder, a policy's folder or `RUN:best`. With `policy`, a run's newest."""
    place, wants_best = split_best(run)
    name, source = parse_repo_id(name), expanded(place).absolute()
    _check_options(dry_run, licence, shard_mb)
    is_model = any((source / f"{own}config.json").is_file() for own in ("", "adapter_"))
    is_policy = policy or bool(wants_best) or is_model
    if is_policy and (include_removed or not evals or columns):
        raise InputError(
            "--include-removed, --no-evals and --columns are for a run's data, not for a policy."
        )
    kind: RepoType = "model" if is_policy else "dataset"
    folder = (
        find_publishable(expanded(run).absolute()) if is_policy else RunFolder.existing(run).path
    )
    target = (
        LocalFolder(Path(dry_run), source) if dry_run else HubRepository(name, kind, public=public)
    )
    out = target.path if isinstance(target, LocalFolder) else None

    with _staging_folder(out) as staging:
        if is_policy:
            origins, contents = write_policy(folder, staging, name, licence=licence), None
        else:
            written = write_dataset(
                RunFolder(folder),
                staging,
                name,
                licence=licence,
                selection=RowSelection(removed_rows=include_removed, evals=evals, columns=columns),
                shard_bytes=math.ceil(shard_mb * 1e6),
            )
            _check_for_keys(written.columns_with_key, is_public=public and not dry_run)
            _check_tools(written.private_in_tools, is_public=public and not dry_run)
            origins, contents = written.origins, written.contents
        write_manifest(staging)
        files = list_files(staging)
        size = sum((staging / file).stat().st_size for file in files)
        if isinstance(target, LocalFolder):
            url, commit, deleted = None, None, target.write(staging)
        else:
            log.info("Uploading %d files, %s", len(files), tqdm.format_sizeof(size, "B"))
            url = target.url
            commit, deleted = target.write(staging, f"Publish the {kind} with rollmill")
    return PublishResult(
        name=name,
        kind=kind,
        files=files,
        bytes=size,
        deleted=deleted,
        origins=origins,
        contents=contents,
        folder=out,
        url=url,
        commit=commit,
    )


def _check_options(dry_run: str | Path | None, licence: str | None, shard_mb: float) -> None:
    if dry_run == "":  # an unset shell variable must not turn into an upload
        raise InputError("--dry-run needs the name of a folder.")
    if licence is not None and not (
        isinstance(licence, str) and re.fullmatch(r"[a-z0-9][a-z0-9.-]*", licence)
    ):
        raise InputError(f"--license takes the Hub's id, such as apache-2.0, not '{licence}'.")
    if not (isinstance(shard_mb, int | float) and 0 < shard_mb < math.inf):
        raise InputError(f"--shard-mb must be above 0, not {shard_mb!r}.")


@contextmanager
def _staging_folder(out: Path | None) -> Iterator[Path]:
    """On the disk of a dry run's folder, so that its files can be moved there."""
    beside = out and next(folder for folder in (out, *out.parents) if folder.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".rollmill-publish-", dir=beside) as scratch:
            (staging := Path(scratch, "staging")).mkdir()
            yield staging
    except OSError as error:
        if out is not None:
            raise InputError(f"Cannot write to --dry-run {out}: {error}") from error
        raise RollmillError(
            f"Cannot prepare the files: {error}. TMPDIR chooses the folder for them."
        ) from error


def _check_for_keys(columns: list[str], *, is_public: bool) -> None:
    if not columns:
        return
    found = f"A key from your environment stands in {', '.join(columns)}, which is data"
    advice = "Remove those rows with `rollmill curate`."
    if is_public:
        raise InputError(f"{found}, so nothing was made public. {advice}")
    log.warning("%s and is not changed. %s", found, advice)


def _check_tools(private: list[str], *, is_public: bool) -> None:
    """They cannot be scrubbed: the row's token ids spell them too."""
    if not private:
        return
    found = (
        f"Tools' schemas, calls or results hold {', '.join(private[:_MAX_SHOWN])}"
        f"{', and more' * (len(private) > _MAX_SHOWN)}. They are data"
    )
    advice = (
        "Remove those rows with `rollmill curate --where "
        "\"NOT contains(concat(tools, messages), 'WORDS')\"`."
    )
    if is_public:
        raise InputError(f"{found}, so nothing was made public. {advice}")
    log.warning("%s and are not changed. %s", found, advice)
