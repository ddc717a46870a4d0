"""Keeps a mirror up to date in the background, and waits for it when the command ends."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.mirror import Mirror
from rollmill.pipeline.store.remote import Remote, StoreError

log = logging.getLogger(__name__)

POLL_S = 2.0
PATIENCE_S = 120.0
"""For a store that keeps failing when the work is done."""
_PATIENCE_WHEN_STOPPED_S = 8.0


@contextmanager
def mirroring(folder: RunFolder, remote: Remote, *, is_proven: bool) -> Iterator[None]:
    """`is_proven`: the run has used this mirror before, so a failure now is not a typing error."""
    mirror = Mirror(folder, remote)
    try:
        mirror.claim()
    except StoreError:
        if not is_proven:
            raise
    uploader = _Uploader(mirror)
    try:
        yield
    except BaseException as stop:
        if lag := uploader.finish(
            None if isinstance(stop, Exception) else _PATIENCE_WHEN_STOPPED_S
        ):
            log.warning("%s", lag)
        raise
    if lag := uploader.finish(None):
        raise RollmillError(lag)


class _Uploader:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._ending, self._abandoned = threading.Event(), threading.Event()
        self._ended_at = 0.0
        self._failure: Exception | None = None
        self._is_level = False
        # A daemon, so that a store that hangs cannot keep a stopped process alive.
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._thread.start()

    def finish(self, timeout_s: float | None) -> str | None:
        """Says why the mirror is behind, if it is."""
        self._ended_at = time.monotonic()
        self._ending.set()
        try:
            self._thread.join(1)
            if self._thread.is_alive():
                log.info("Waiting for the mirror %s", self._mirror.remote.url)
                self._thread.join(timeout_s)
        finally:
            self._abandoned.set()
        if self._is_level:
            return None
        return (
            f"The mirror is behind. {self._failure or 'Its upload was cut short.'} The run's "
            "folder has everything, and the same command uploads the rest."
        )

    def _work(self) -> None:
        while not self._abandoned.is_set():
            is_last = self._ending.is_set()
            try:
                is_level = self._mirror.push()
            except StoreError as error:
                if self._failure is None:
                    log.warning("%s The run goes on, and the mirror is tried again.", error)
                self._failure = error
                if is_last and time.monotonic() - self._ended_at >= PATIENCE_S:
                    return
            except Exception as error:
                log.warning("The run is no longer mirrored. %s", error)
                self._failure = error
                return
            else:
                if self._failure is not None:
                    log.info("The mirror answers again.")
                self._failure = None
                if is_last and is_level:
                    self._is_level = True
                    return
            (self._abandoned if is_last else self._ending).wait(POLL_S)
