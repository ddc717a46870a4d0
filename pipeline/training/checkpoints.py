"""The checkpoints of the training in progress, in one folder. Reading them needs no torch."""

import dataclasses
import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rollmill.pipeline.durable import publish, read_json, remove, write_json
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.recipe.training import ARRANGEMENTS
from rollmill.pipeline.training.job import Measurements, TrainingJob

log = logging.getLogger(__name__)

LOGPROBS_FILE = "logprobs.sqlite"
WEIGHTS_FILE = "weights.safetensors"
_JOB_FILE = "job.json"
_POSITION_FILE = "position.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    steps: list[Measurements]
    """Of the updates so far. The order of the data is seeded, so their count is its position."""
    seconds: float
    counts: list[int]
    """Each epoch's updates, which it takes a pass over the data to learn."""


def resumed_or_new(job: TrainingJob) -> TrainingJob:
    """A resumed job reads the files that it began with, though its runs have grown since."""
    folder = job.checkpoint_folder
    if (folder / _JOB_FILE).exists():
        begun = read_json(folder / _JOB_FILE)
        names = set(begun["files"])
        same = dataclasses.replace(job, files=[file for file in job.files if file.name in names])
        if _fingerprint(same) == begun["fingerprint"]:
            return same
        if newest(folder) and begun["round"] == job.round:
            log.warning("The training's settings or files have changed, so it starts again.")
    clear(folder)
    folder.mkdir(exist_ok=True)
    files = [file.name for file in job.files]
    begun = {"round": job.round, "fingerprint": _fingerprint(job), "files": files}
    write_json(folder / _JOB_FILE, begun)
    return job


def clear(folder: Path) -> None:
    """The folder may be a link to a scratch disk, and then stays."""
    (folder / _JOB_FILE).unlink(missing_ok=True)  # first, so that nothing resumes from a part
    for pattern in ("step-*", ".step-*", ".draft", f"{LOGPROBS_FILE}*"):
        for path in folder.glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    with suppress(OSError):
        folder.rmdir()


def newest(folder: Path) -> Checkpoint | None:
    if not (paths := _all(folder)):
        return None
    return Checkpoint(paths[-1], **read_json(paths[-1] / _POSITION_FILE))


def empty_draft(folder: Path) -> Path:
    shutil.rmtree(draft := folder / ".draft", ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


def finish(checkpoint: Checkpoint, keep: int) -> None:
    """The checkpoint appears whole or not at all, and only then do older ones go."""
    position = dataclasses.asdict(checkpoint)
    write_json((draft := position.pop("path")) / _POSITION_FILE, position)
    publish(draft, draft.with_name(f"step-{len(checkpoint.steps):08d}"))
    for old in _all(draft.parent)[:-keep]:
        remove(old)


def _all(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*"))


def _fingerprint(job: TrainingJob) -> str:
    # Without the defaults, so that a field that a later release adds changes nothing.
    settings = job.settings.model_dump(exclude=set(ARRANGEMENTS), exclude_defaults=True)
    names = [file.name for file in job.files]
    return stable_hash(names, job.start.policy_id, job.seed, job.oldest_version, settings)
