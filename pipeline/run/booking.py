"""Which round a group belongs to. That is decided when it finishes, so no round idles the engine.

A group starts with a deadline: the last round that it is fresh enough for. Places are kept for the
groups whose deadlines need them, and a round waits for those, so none is dropped for being long.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate

from rollmill.pipeline.run.position import Counts


class Booking:
    def __init__(
        self, counts: defaultdict[int, Counts], limit: Callable[[], int], keep: int | None
    ) -> None:
        """A round is full with `limit()` answered groups, or with `keep` kept ones."""
        self.counts, self._limit, self._keep = counts, limit, keep
        self._due: dict[int, int] = {}
        """For each open round, in order: the groups in flight that have it as their deadline."""

    @property
    def rounds(self) -> list[int]:
        return list(self._due)

    @property
    def in_flight(self) -> int:
        return sum(self._due.values())

    def open(self, number: int) -> None:
        self._due = dict(sorted(({number: 0} | self._due).items()))

    def places(self, number: int) -> int:
        """The groups that a round still needs. With `keep`, going by its share kept so far."""
        if self._keep is None:
            return self._room(number)
        groups, kept = self.counts[number]
        likely = math.ceil((self._keep - kept) * (groups + 1) / (kept + 1))
        return max(0, min(likely, self._room(number)))

    def needs_group(self) -> bool:
        """Whether the open rounds have a place that no group in flight will take."""
        return bool(self._due) and [*self._spare(self.places)][-1] > 0

    def has_room(self, deadline: int) -> bool:
        """Whether one more group with this deadline would take no round beyond its limit."""
        spare = zip(self._due, self._spare(self._room), strict=True)
        return all(left for number, left in spare if number >= deadline)

    def likely_round(self, deadline: int) -> int:
        """Of the group that started last, if groups finish in order."""
        places, in_flight = accumulate(map(self.places, self._due)), self.in_flight
        enough = (n for n, total in zip(self._due, places, strict=True) if total >= in_flight)
        return min(next(enough, deadline), deadline)

    def start(self, deadline: int) -> None:
        self._due[deadline] += 1

    def cancel(self, deadline: int) -> None:
        self._due[deadline] -= 1

    def round_for(self, deadline: int) -> int:
        """Of a group that has finished: the earliest with a place that no older group needs."""
        chosen = None
        for number, spare in zip(self._due, self._spare(self.places), strict=True):
            if number < deadline and not spare:
                chosen = None
            elif number <= deadline and chosen is None and self.places(number):
                chosen = number
        if chosen is not None:
            return chosen
        # More were kept than was likely, and what is paid for still needs a round.
        return max((n for n in self._due if n <= deadline and self._room(n)), default=deadline)

    def finish(self, deadline: int, number: int, *, answered: bool, kept: bool) -> None:
        self._due[deadline] -= 1
        before = self.counts[number]
        self.counts[number] = Counts(before.answered + answered, before.kept + kept)

    def close_complete(self, *, has_more_tasks: bool) -> list[int]:
        """Rounds close in order, once they are full and the groups in flight fit in later ones."""
        closed = []
        for number in self.rounds:
            if self._due[number] or (self.places(number) and (has_more_tasks or self.in_flight)):
                break
            later = (self._room(n) - due for n, due in self._due.items() if n != number)
            if min(accumulate(later), default=0) < 0:
                break
            del self._due[number]
            closed.append(number)
        return closed

    def _room(self, number: int) -> int:
        return max(0, self._limit() - self.counts[number].answered)

    def _spare(self, places: Callable[[int], int]) -> Iterator[int]:
        """For each open round: the places up to it that the groups due by then leave over."""
        spare = 0
        for number, due in self._due.items():
            yield (spare := max(0, spare + places(number) - due))
