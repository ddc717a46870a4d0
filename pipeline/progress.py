"""Progress on standard error: a bar in a terminal, and a plain line now and then elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Self, TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)

_T = TypeVar("_T")

SILENT_S = 2
_BAR_EVERY_S, _LINE_EVERY_S = 0.1, 10
_ENOUGH_FOR_A_PACE = 20
_BAR = "{desc} {bar} {n_fmt}/{total_fmt} {unit}{postfix}"
_COUNTER = "{desc} {n_fmt} {unit}{postfix}"


class Progress:
    def __init__(self, title: str, total: int | None, unit: str, *, done: int = 0) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._done = self._done_before = done
        self._details: str | Callable[[], str] = ""
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            self._bar = tqdm(
                desc=title,
                total=total,
                initial=done,
                unit=unit,
                bar_format=_COUNTER if total is None else _BAR,
                leave=False,
                dynamic_ncols=True,
                miniters=0,
                mininterval=0,
            )
        else:
            log.info("%s: %s", title, self._count())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close(finished=failure[0] is None)

    def close(self, *, finished: bool) -> None:
        if self._bar is not None:
            self._bar.close()
        if finished:
            self._line(f"took {tqdm.format_interval(self.elapsed_s)}")

    @property
    def elapsed_s(self) -> float:
        return max(time.monotonic() - self._started, 1e-9)

    def set_total(self, total: int) -> None:
        """For work whose amount was not known at its start."""
        self._total = total
        if self._bar is not None:
            self._bar.total, self._bar.bar_format = total, _BAR

    def update(self, done: int, details: str | Callable[[], str] = "") -> None:
        """Details that are a function are worked out only when they are shown."""
        self._done, self._details = done, details
        if self._bar is not None:
            if done == self._total or time.monotonic() - self._last_line >= _BAR_EVERY_S:
                self._last_line = time.monotonic()
                self._bar.set_postfix_str(self._described(self._time_left()), refresh=False)
                self._bar.update(done - self._bar.n)
        elif time.monotonic() - self._last_line >= _LINE_EVERY_S:
            self._line(self._time_left())

    def _time_left(self) -> str:
        if self._total is None:
            return ""
        # Results come in bursts, so the first few say little about the pace.
        if self._done - self._done_before < max(1, min(_ENOUGH_FOR_A_PACE, self._total // 10)):
            return ""
        pace = self.elapsed_s / (self._done - self._done_before)
        return f"{tqdm.format_interval(pace * max(0, self._total - self._done))} left"

    def _line(self, timing: str) -> None:
        self._last_line = time.monotonic()
        log.info("%s: %s", self._title, _joined(self._count(), self._described(timing)))

    def _count(self) -> str:
        return f"{self._done}{'' if self._total is None else f'/{self._total}'} {self._unit}"

    def _described(self, timing: str) -> str:
        return _joined(self._details() if callable(self._details) else self._details, timing)


def with_progress(items: Iterable[_T], title: str, total: int, unit: str) -> Iterator[_T]:
    """For work that is mostly quick: nothing is shown unless it takes long."""
    rest, started, done = iter(items), time.monotonic(), 0
    for item in rest:
        yield item
        done += 1
        if time.monotonic() - started > SILENT_S and done < total:
            break
    else:
        return
    with Progress(title, total, unit, done=done) as progress:
        for count, item in enumerate(rest, done + 1):
            yield item
            progress.update(count)


def _joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))
