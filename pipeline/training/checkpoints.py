"""The checkpoints of the training in progress, in one folder. Reading them needs no torch."""

import dataclasses
import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.pipeline.durable import publish, read_json, remove, write_json
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.recipe.training import EXECUTION_FIELDS, LOSS_DEFAULTS
from rollmill.pipeline.training.job import StepMetrics, TrainingJob

log = logging.getLogger(__name__)

LOGPROBS_FILE = "logprobs.sqlite"
WEIGHTS_FILE = "weights.safetensors"
_JOB_FILE = "job.json"
_POSITION_FILE = "position.json"
# An older job.json has no `settings`. Its fingerprint covers those that differed from these.
_FIRST_DEFAULTS: dict[str, object] = {
    "schedule": "constant",
    "warmup_steps": 0,
    "epochs": 1,
    "enabled": True,
    "algo": "grpo",
    "learning_rate": 1e-5,
    "batch_size": 256,
    "schedule_over": "round",
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "weights": "lora",
    "lora_rank": 16,
    "lora_alpha": 32,
    "lora_layers": None,
    "loss": "ppo",
    "decoupled": True,
    "weight_cap": 5.0,
    "dtype": "auto",
    "clip_low": None,
    "clip_high": None,
    "loss_mean": None,
    "constant_length": None,
    "scale_advantages": True,
    "kl_weight": 0.0,
    "mask_cut_off": False,
    "reward_weight": 0.0,
    "assume_on_policy": False,
    "beta": 0.1,
    "min_margin": 0.0,
    "pairs_per_task": 1,
}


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
        if _is_same(same, stored):
            return same
        if latest(folder) and stored["round"] == job.round:
            log.warning("The training's settings or files have changed, so it starts again.")
    clear(folder)
    folder.mkdir(exist_ok=True)
    files = [file.name for file in job.files]
    stored = {"round": job.round, "fingerprint": _fingerprint(job), "files": files}
    write_json(folder / _JOB_FILE, stored | {"settings": _settings(job)})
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


def _is_same(job: TrainingJob, stored: dict[str, Any]) -> bool:
    """No default enters, so a release may change one. A field that it adds is no difference."""
    settings = _settings(job)
    if "settings" in stored:
        is_unchanged = all(
            settings.get(name, own) == own for name, own in stored["settings"].items()
        )
        return is_unchanged and _fingerprint(job) == str(stored["fingerprint"])
    given = {name: settings[name] for name, own in _FIRST_DEFAULTS.items() if settings[name] != own}
    return _fingerprint(job, given) == str(stored["fingerprint"])


def _settings(job: TrainingJob) -> dict[str, Any]:
    settings = job.settings.model_dump(mode="json", exclude=set(EXECUTION_FIELDS))
    defaults = LOSS_DEFAULTS[job.settings.loss]._asdict()
    return settings | {name: None for name, own in defaults.items() if settings[name] == own}


def _fingerprint(job: TrainingJob, *settings: object) -> str:
    names = [file.name for file in job.files]
    return stable_hash(names, job.start.policy_id, job.seed, job.oldest_version, *settings)
