"""Divides GPUs among a run's models and its trainer, so that a round takes the least time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

TRAINER = "trainer"

Copies = list[list[str]]
"""The GPU ids of each server, or of each of the trainer's processes."""

# What taking turns costs in each round: vLLM sleeps and wakes, and the trainer loads its model.
_TURN_S = 30
_PROCESS_START_S = 30  # several processes of the trainer then start again too
_ESTIMATE_ERROR = 2


@dataclass(frozen=True)
class Demand:
    seconds: float = 0
    """A round's work, were one GPU to do it all."""
    width: int = 1
    """The GPUs of one copy."""
    least: int = 1
    most: int = 1
    """The copies that the work is worth."""
    weights: int = 0
    """Bytes."""
    given: Copies | None = None
    """Where the recipe has put it."""


def allocate(
    demands: Mapping[str, Demand], gpu_ids: Sequence[str], *, take_turns: bool | None
) -> dict[str, Copies]:
    """With `take_turns` None, whichever is faster. Where GPUs are too few, some are shared."""
    if TRAINER not in demands:
        return _apart(demands, gpu_ids) or _together(demands, gpu_ids)
    models = {name: demand for name, demand in demands.items() if name != TRAINER}
    trainer = demands[TRAINER]
    in_turns = allocate(models, gpu_ids, take_turns=None)
    sampling_s = _slowest(models, in_turns)

    def training_s(processes: int) -> float:
        return trainer.seconds / processes + _PROCESS_START_S * (processes > 1)

    counts = (min(len(gpu_ids), own) for own in (trainer.least, max(trainer.least, trainer.most)))
    in_turns[TRAINER] = trainer.given or [[own] for own in gpu_ids[: min(counts, key=training_s)]]
    if take_turns or (apart := _apart(demands, gpu_ids)) is None:
        return in_turns
    turns_s = sampling_s + _TURN_S + training_s(len(in_turns[TRAINER]))
    is_faster = take_turns is None and models and turns_s < _slowest(demands, apart)
    return in_turns if is_faster else apart


def _apart(demands: Mapping[str, Demand], gpu_ids: Sequence[str]) -> dict[str, Copies] | None:
    """Each has GPUs of its own, and the slowest gets the next. None if they are too few."""
    placed = {name: demand.given for name, demand in demands.items() if demand.given}
    taken = {gpu_id for copies in placed.values() for copy in copies for gpu_id in copy}
    free = [gpu_id for gpu_id in gpu_ids if gpu_id not in taken]
    counts = {name: demand.least for name, demand in demands.items() if not demand.given}
    left = len(free) - sum(count * demands[name].width for name, count in counts.items())
    if left < 0:
        return None

    def seconds(name: str) -> float:
        gpus = sum(map(len, placed[name])) if name in placed else counts[name] * demands[name].width
        return demands[name].seconds / gpus

    while growing := [
        name
        for name, count in counts.items()
        if count < demands[name].most and demands[name].width <= left
        if seconds(name) * _ESTIMATE_ERROR >= max(map(seconds, demands))
    ]:
        slowest = max(growing, key=seconds)
        counts[slowest] += 1
        left -= demands[slowest].width
    # The widest first, so that a server's GPUs are neighbours, which have the fastest links.
    for name in sorted(counts, key=lambda name: -demands[name].width):
        placed[name] = [
            [free.pop(0) for _ in range(demands[name].width)] for _ in range(counts[name])
        ]
    return placed


def _together(demands: Mapping[str, Demand], gpu_ids: Sequence[str]) -> dict[str, Copies]:
    """One copy of each, the largest first, on the GPUs that hold the least."""
    placed, held = {}, Counter[str]()
    for name, demand in sorted(
        demands.items(), key=lambda own: (not own[1].given, -own[1].weights)
    ):
        emptiest = sorted(gpu_ids, key=held.__getitem__)[: demand.width]
        placed[name] = demand.given or [sorted(emptiest, key=gpu_ids.index)]
        for copy in placed[name]:
            held.update(dict.fromkeys(copy, 1 + demand.weights // len(copy)))
    return placed


def _slowest(demands: Mapping[str, Demand], placed: Mapping[str, Copies]) -> float:
    return max((demands[n].seconds / sum(map(len, placed[n])) for n in demands), default=0)
