"""The checkpoints of the training in progress, in one folder. Reading them needs no torch."""

import dataclasses
import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rollmill.pipeline.durable import publish, read_json, remove, write_json
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.recipe.training import EXECUTION_FIELDS, FIRST_DEFAULTS, LOSS_DEFAULTS
from rollmill.pipeline.training.job import StepMetrics, TrainingJob

log = logging.getLogger(__name__)

LOGPROBS_FILE = "logprobs.sqlite"
WEIGHTS_FILE = "weights.safetensors"
_JOB_FILE = "job.json"
_POSITION_FILE = "position.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    steps: list[StepMetrics]
    """Of the updates so far. The order of the data is seeded, so their count is its position."""
    seconds: float
    counts: list[int]
    """The number of updates in each epoch. Counting them again would take a pass over the data."""
    even_end: bool = False
    """Whether an epoch's last two updates are evened. A checkpoint without it began otherwise."""


def resume_or_start(job: TrainingJob) -> TrainingJob:
    """A resumed job reads the files that it began with, though its runs have grown since."""
    folder = job.checkpoint_folder
    if (folder / _JOB_FILE).exists():
        stored = read_json(folder / _JOB_FILE)
        names = set(stored["files"])
        same = dataclasses.replace(job, files=[file for file in job.files if file.name in names])
        if _fingerprint(same) == stored["fingerprint"]:
            return same
        if latest(folder) and stored["round"] == job.round:
            log.warning("The training's settings or files have changed, so it starts again.")
    clear(folder)
    folder.mkdir(exist_ok=True)
    files = [file.name for file in job.files]
    stored = {"round": job.round, "fingerprint": _fingerprint(job), "files": files}
    write_json(folder / _JOB_FILE, stored)
    return job


def clear(folder: Path) -> None:
    """The folder may be a link to a scratch disk, and then stays."""
    (folder / _JOB_FILE).unlink(missing_ok=True)  # first, so that nothing resumes from a part
    for pattern in ("step-*", ".step-*", ".draft", f"{LOGPROBS_FILE}*"):
        for path in folder.glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    with suppress(OSError):
        folder.rmdir()


def latest(folder: Path) -> Checkpoint | None:
    if not (paths := _saved(folder)):
        return None
    return Checkpoint(paths[-1], **read_json(paths[-1] / _POSITION_FILE))


def staging_folder(folder: Path) -> Path:
    shutil.rmtree(staging := folder / ".draft", ignore_errors=True)
    staging.mkdir(parents=True)
    return staging


def commit(checkpoint: Checkpoint, keep: int) -> None:
    """The checkpoint appears whole or not at all, and only then do older ones go."""
    position = dataclasses.asdict(checkpoint)
    write_json((staging := position.pop("path")) / _POSITION_FILE, position)
    publish(staging, staging.with_name(f"step-{len(checkpoint.steps):08d}"))
    for old in _saved(staging.parent)[:-keep]:
        remove(old)


def _saved(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*"))


def _fingerprint(job: TrainingJob) -> str:
    # Without the defaults, so that a field that a later release adds changes nothing.
    settings = job.settings.model_dump(exclude=set(EXECUTION_FIELDS), exclude_defaults=True)
    defaults = LOSS_DEFAULTS[job.settings.loss]._asdict()
    settings = {name: value for name, value in settings.items() if value != defaults.get(name, ...)}
    for name, first_default in FIRST_DEFAULTS.items():
        if (value := getattr(job.settings, name)) == first_default:
            del settings[name]
        else:
            settings[name] = value
    names = [file.name for file in job.files]
    return stable_hash(names, job.start.policy_id, job.seed, job.oldest_version, settings)
