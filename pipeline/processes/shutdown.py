"""SIGTERM acts as Ctrl-C, and after either a command has ten seconds to end in good order.

Nothing can interrupt a model that is loading in another thread, or a user's code that blocks the
event loop. Since a run may be killed at any moment, giving up on them loses nothing. Only a
trainer that saves its updates gets longer.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

GRACE_PERIOD_S = 10
_MOST_POSTPONED_S = 600
_AFTER_SECOND_CTRL_C_S = 1
_SIGNALS = {signal.SIGINT, signal.SIGTERM}

abandoned_user_code = threading.Event()
"""Set once a call has passed its time limit, and may never end."""

_extensions: set[object] = set()
_postponements: set[object] = set()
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
def postponed(*, is_stopping: bool = False) -> Iterator[None]:
    """A stop takes effect when the block ends, and only a second Ctrl-C cuts the block short.

    `is_stopping`: the first signal has come already. SIGTERM never counts as a second one, since a
    scheduler and a wrapper such as `timeout` may each send it. Keep the block brief otherwise:
    Prefect cancels a flow run only while its own handler is in place.
    """
    handlers, held = _handlers(), list[int]()

    def hold(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and (held or is_stopping):
            held.clear()
            _deliver(number, handlers[number])
        elif not (held or is_stopping):
            held.append(number)

    try:
        with ExitStack() as undo:
            undo.callback(_postponements.discard, hold)
            _postponements.add(hold)
            for number, handler in handlers.items():
                undo.callback(signal.signal, number, handler)
                signal.signal(number, hold)
            yield
    finally:
        if held:
            _deliver(held[0], handlers[held[0]])


@contextmanager
def unwound_on_sigterm() -> Iterator[None]:
    """Where SIGTERM would end the process on the spot, it does so after the block's clean-up."""
    if _handlers().get(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = []

    def unwind(number: int, frame: FrameType | None) -> None:
        received.append(number)
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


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
        os.set_blocking(reading, False)
        deadline = time.monotonic() + GRACE_PERIOD_S
        postponed_until = time.monotonic() + _MOST_POSTPONED_S
        while not ended.wait(0.1):
            _interrupt_all()
            now = time.monotonic()
            with suppress(BlockingIOError):
                if signal.SIGINT in os.read(reading, 64):
                    postponed_until = min(postponed_until, now + _AFTER_SECOND_CTRL_C_S)
            if _extensions or _postponements:
                deadline = now + GRACE_PERIOD_S
            if now > (postponed_until if _postponements else deadline):
                when_overdue()
    os.close(reading)


def _handlers() -> dict[int, Any]:
    """Those that this thread may replace, and put back. An ignored signal needs none."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    found = {int(number): signal.getsignal(number) for number in _SIGNALS}
    return {number: own for number, own in found.items() if own not in (None, signal.SIG_IGN)}


def _deliver(number: int, handler: Any) -> None:
    if callable(handler):  # sending it again would count as a second signal
        handler(number, None)
    else:
        signal.signal(number, handler)
        signal.raise_signal(number)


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
