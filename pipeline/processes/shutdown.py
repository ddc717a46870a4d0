"""SIGTERM acts as Ctrl-C, and after either a command has ten seconds to end in good order.

Nothing can interrupt a model that is loading in another thread, or a user's code that blocks the
event loop. Since a run may be killed at any moment, giving up on them loses nothing.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

GRACE_PERIOD_S = 10
_SIGNALS = {signal.SIGINT, signal.SIGTERM}

abandoned_user_code = threading.Event()
"""Set once a call has passed its time limit, and may never end."""

_extensions: set[object] = set()
_interrupters: set[Callable[[], None]] = set()
_forking = threading.local()
_is_listening = False


@contextmanager
def on_signals(when_overdue: Callable[[], None]) -> Iterator[threading.Event]:
    """For the main thread. The event says that a stop was asked for."""
    global _is_listening
    asked = threading.Event()
    # Python's handlers wait for the main thread, and Prefect replaces ours. A pipe is read at once.
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    ended = threading.Event()
    arguments = (reading, asked, ended, when_overdue)
    listener = threading.Thread(target=_listen, args=arguments, name="signals", daemon=True)
    listener.start()
    wakeup_before = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    handler_before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    _is_listening = True
    try:
        yield asked
    finally:
        _is_listening = False
        ended.set()
        signal.signal(signal.SIGTERM, handler_before)
        signal.set_wakeup_fd(wakeup_before)
        os.close(writing)
        if asked.is_set():  # Python aborts if it exits while a daemon thread is in native code
            listener.join(GRACE_PERIOD_S)


@contextmanager
def extended_grace_period() -> Iterator[None]:
    """Around clean-up that has a time limit of its own, and that a kill would leave undone."""
    _extensions.add(extension := object())
    try:
        yield
    finally:
        _extensions.remove(extension)


@contextmanager
def interrupted_by(interrupt: Callable[[], None]) -> Iterator[None]:
    """Around native work that ignores signals. After a stop, another thread calls this."""
    _interrupters.add(interrupt)
    try:
        yield
    finally:
        _interrupters.discard(interrupt)


def _listen(
    reading: int, asked: threading.Event, ended: threading.Event, when_overdue: Callable[[], None]
) -> None:
    while (number := os.read(reading, 1)) and number[0] not in _SIGNALS:
        pass
    if number:
        asked.set()
        deadline = time.monotonic() + GRACE_PERIOD_S
        while not ended.wait(0.1):
            _interrupt_all()
            if _extensions:
                deadline = time.monotonic() + GRACE_PERIOD_S
            elif time.monotonic() > deadline:
                when_overdue()
    os.close(reading)


def _interrupt_all() -> None:
    for interrupt in _interrupters.copy():
        with suppress(Exception):  # its work may have ended meanwhile
            interrupt()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_forked_child() -> None:
    """A pool ends its workers with SIGTERM, which must not pass for one sent to the command."""
    if _is_listening:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child
)
