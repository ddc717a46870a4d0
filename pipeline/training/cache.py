"""Keeps a run's learner between rounds, so that the next need not load what was just saved."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollmill.pipeline.training.learner import Learner


class TrainerCache:
    def __init__(self) -> None:
        self._kept: tuple[object, Learner] | None = None

    @property
    def is_full(self) -> bool:
        return self._kept is not None

    def put(self, label: object, learner: "Learner") -> None:
        self._kept = label, learner

    def take(self, label: object) -> "Learner | None":
        """The shelf is empty afterwards, so a training that fails leaves nothing on it."""
        if self._kept is None or self._kept[0] != label:
            self.clear()
            return None
        (_, learner), self._kept = self._kept, None
        return learner

    def clear(self) -> None:
        if self._kept:
            from rollmill.pipeline.models.loading import release_memory

            self._kept = None
            release_memory()
