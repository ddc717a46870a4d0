"""How far the writer is behind, so that a slow disk makes new work wait and fills no memory."""

import logging
import threading
from concurrent.futures import Future
from pathlib import Path

log = logging.getLogger(__name__)

MOST_UNWRITTEN_BYTES = 64 << 20
MOST_UNSEALED_BYTES = 512 << 20  # they are on disk, but a reader of the run loads them all


class Backlog:
    """Any thread may call it, and none waits for the disk in it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._unwritten = self._unsealed = 0
        self._waiters: list[Future[None]] = []
        self._has_warned = self._is_abandoned = False

    @property
    def is_full(self) -> bool:
        is_over = self._unwritten >= MOST_UNWRITTEN_BYTES or self._unsealed >= MOST_UNSEALED_BYTES
        return is_over and not self._is_abandoned

    @property
    def has_waiters(self) -> bool:
        return not all(waiter.cancelled() for waiter in self._waiters)

    def room(self) -> Future[None]:
        """Done once it is not full."""
        waiter = Future[None]()
        with self._lock:
            self._waiters.append(waiter)
            is_first = self.is_full and not self._has_warned
            self._has_warned |= is_first
        if is_first:
            log.warning(
                "The disk of %s is the limit: new groups wait while it catches up. A faster disk "
                "for --out would speed the run up.",
                self._folder,
            )
        self.add()
        return waiter

    def add(self, *, unwritten: int = 0, unsealed: int = 0) -> None:
        """In bytes: of the queue to the journal, and of the rows in its closed segments."""
        with self._lock:
            self._unwritten += unwritten
            self._unsealed += unsealed
            if not self._waiters or self.is_full:
                return
            waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if waiter.set_running_or_notify_cancel():
                waiter.set_result(None)

    def abandon(self) -> None:
        """It will never shrink, so nothing is to wait for it."""
        self._is_abandoned = True
        self.add()
