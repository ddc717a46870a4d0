"""`rollmill publish`."""

import logging
import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rollmill.flows.display import Block, Commands, Table
from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.typed import program, shown
from rollmill.pipeline.datasets.publish.columns import WHY_EMPTY
from rollmill.pipeline.datasets.publish.dataset import Written, write_dataset
from rollmill.pipeline.datasets.publish.hub import Kind, Repository, checked_name
from rollmill.pipeline.datasets.publish.local import LocalFolder
from rollmill.pipeline.datasets.publish.manifest import names_in, write_manifest
from rollmill.pipeline.datasets.publish.origins import NOT_KNOWN, Origin, model_flag
from rollmill.pipeline.datasets.publish.policy import policy_in, write_policy
from rollmill.pipeline.datasets.publish.tables import Selection
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.store.folder import RunFolder

log = logging.getLogger(__name__)


def job(
    run: str | Path,
    name: str,
    *,
    dry_run: str | Path | None = None,
    public: bool = False,
    policy: bool = False,
    license: str | None = None,
    include_removed: bool = False,
    no_evals: bool = False,
    shard_mb: float = 256,
) -> Outcome:
    """Publishes a run as the Hugging Face dataset `name` (OWNER/NAME), or a policy as a model.

    `run` is a run folder or a policy's folder; with `policy`, a run stands for its newest policy.
    The repository is private unless `public`. With `dry_run`, the same files go to that folder and
    nothing is uploaded. Rows that curation removed are left out unless `include_removed`, and
    `no_evals` leaves out the held-out tasks. `license` is the Hub's id of your own licence.
    """
    name, source = checked_name(name), expanded(run).absolute()
    _check(dry_run, license, shard_mb)
    is_policy = policy or any((source / f"{own}config.json").is_file() for own in ("", "adapter_"))
    if is_policy and (include_removed or no_evals):
        raise InputError("--include-removed and --no-evals are for a run's data, not for a policy.")
    kind: Kind = "model" if is_policy else "dataset"
    folder = policy_in(source) if is_policy else RunFolder.existing(run).path
    place = LocalFolder(Path(dry_run), source) if dry_run else Repository(name, kind, public=public)
    out = place.path if isinstance(place, LocalFolder) else None

    figures: dict[str, Any] = {"name": name, "kind": kind, "private": not public}
    with _draft(out) as draft:
        if is_policy:
            origins, blocks = write_policy(folder, draft, name, licence=license), []
        else:
            written = write_dataset(
                RunFolder(folder),
                draft,
                name,
                licence=license,
                selection=Selection(removed_rows=include_removed, evals=not no_evals),
                shard_bytes=math.ceil(shard_mb * 1e6),
            )
            _mind_keys(written.with_a_key, is_open=public and not dry_run)
            origins, blocks = written.origins, _contents(written)
            figures["rows"] = written.contents.rows
            figures["removed_left_out"] = written.contents.removed_left_out
        write_manifest(draft)
        files = names_in(draft)
        size = sum((draft / file).stat().st_size for file in files)
        amount = f"{len(files)} files, {tqdm.format_sizeof(size, 'B')}"
        if isinstance(place, LocalFolder):
            stale, figures["out"] = place.receive(draft), str(place.path)
            headline = f"Wrote the {kind} to {shown(place.path)}: {amount}. Nothing was uploaded."
        else:
            log.info("Uploading %s", amount)
            figures["commit"], stale = place.receive(draft, f"Publish the {kind} with rollmill")
            figures["url"], who = place.url, "public" if public else "private"
            headline = f"Published the {who} {kind} {place.url}: {amount}."
    figures |= {"files": files, "bytes": size, "deleted": stale}
    headline += f" Deleted {len(stale)} files of an earlier publication." * bool(stale)
    blocks = [headline, *blocks, *_about_sources(origins, is_policy=is_policy)]
    if not is_policy:
        blocks += _next_steps(shown(out) if out else f"hf://datasets/{name}", origins)
    return Outcome(blocks, figures, out=out)


def _check(dry_run: str | Path | None, licence: str | None, shard_mb: float) -> None:
    if dry_run == "":  # an unset shell variable must not turn into an upload
        raise InputError("--dry-run needs the name of a folder.")
    if licence is not None and not (
        isinstance(licence, str) and re.fullmatch(r"[a-z0-9][a-z0-9.-]*", licence)
    ):
        raise InputError(f"--license takes the Hub's id, such as apache-2.0, not '{licence}'.")
    if not (isinstance(shard_mb, int | float) and 0 < shard_mb < math.inf):
        raise InputError(f"--shard-mb must be above 0, not {shard_mb!r}.")


@contextmanager
def _draft(out: Path | None) -> Iterator[Path]:
    """On the disk of a dry run's folder, so that its files can be moved there."""
    beside = out and next(folder for folder in (out, *out.parents) if folder.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".rollmill-publish-", dir=beside) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            yield draft
    except OSError as error:
        if out is not None:
            raise InputError(f"Cannot write to --dry-run {out}: {error}") from error
        raise RollmillError(
            f"Cannot prepare the files: {error}. TMPDIR chooses the folder for them."
        ) from error


def _mind_keys(columns: list[str], *, is_open: bool) -> None:
    if not columns:
        return
    found = f"A key from your environment stands in {', '.join(columns)}, which is data"
    advice = "Remove those rows with `rollmill curate`."
    if is_open:
        raise InputError(f"{found}, so nothing was made public. {advice}")
    log.warning("%s and is not changed. %s", found, advice)


def _contents(written: Written) -> list[Block]:
    rows, left_out = written.contents.rows, written.contents.removed_left_out
    notes = [
        f"There is no {own} config: {why}." for own, why in WHY_EMPTY.items() if own not in rows
    ]
    if left_out:
        notes.append(f"Left out the {left_out:,} rows that curation removed.")
    if "evals" in rows:
        notes.append("It includes held-out tasks and their answers; --no-evals leaves them out.")
    return [Table(["folder", "rows"], [[own, f"{n:,}"] for own, n in rows.items()]), *notes]


def _about_sources(origins: list[Origin], *, is_policy: bool) -> list[Block]:
    notes: list[Block] = []
    if unknown := dict.fromkeys(own.name for own in origins if own.licence == NOT_KNOWN):
        notes.append(f"The card gives no licence for: {'; '.join(unknown)}.")
    if local := [own.name for own in origins if own.is_folder and own.role.endswith("model")]:
        use = "loads an adapter" if is_policy else "trains on it"
        notes.append(
            f"The model was a local folder, so only its name, {local[0]}, is published. "
            f"Whoever {use} must supply that model."
        )
    return notes


def _next_steps(place: str, origins: list[Origin]) -> list[Block]:
    lines = [f"query {place} pass_rate", f"train {place} --algo sft{model_flag(origins)}"]
    return ["Next:", Commands([f"{program()} {line}" for line in lines])]
