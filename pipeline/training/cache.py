"""Keeps a run's model and optimizer between rounds, to save loading what was just written."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollmill.pipeline.training.train_state import TrainState


class TrainerCache:
    """Holds one entry at most. An empty cache needs no torch."""

    def __init__(self) -> None:
        self._entry: tuple[object, TrainState] | None = None

    @property
    def is_full(self) -> bool:
        return self._entry is not None

    def put(self, key: object, state: "TrainState") -> None:
        self._entry = key, state

    def take(self, key: object) -> "TrainState | None":
        """Empties the cache, so that a training that fails leaves no half-trained state in it."""
        if self._entry is None or self._entry[0] != key:
            self.clear()
            return None
        (_, state), self._entry = self._entry, None
        return state

    def clear(self) -> None:
        if self._entry:
            from rollmill.pipeline.models.loading import release_memory

            self._entry = None
            release_memory()
