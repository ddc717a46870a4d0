"""Runs comparisons in worker processes, which start when needed and are killed when too slow."""

import contextlib
import json
import os
import selectors
import subprocess
import sys
import threading
import time

from rollmill.pipeline.processes.forks import kept_from_forks

_START_LIMIT_S = 120


class NoVerdictError(Exception):
    """A comparison was not finished, so the answer is neither right nor wrong."""

    def __init__(self, message: str, status: str = "verifier_error") -> None:
        super().__init__(message)
        self.status = status


class _Worker:
    def __init__(self, timeout_s: float, memory_mb: int) -> None:
        self._timeout_s = timeout_s
        self._ready = False
        lifeline, held_end = os.pipe()
        self._lifeline = kept_from_forks(os.fdopen(held_end, "wb"))
        # -P: a user's own `random.py` in the working folder must not shadow the library's.
        command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
        try:
            self._process = subprocess.Popen(
                [*command, str(lifeline), str(timeout_s), str(memory_mb)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[lifeline],
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        except OSError:
            self._lifeline.close()
            raise
        finally:
            os.close(lifeline)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def compare(self, gold: str, answer: str) -> bool:
        if not self._ready:
            self._receive(_START_LIMIT_S, "Starting the math verifier")
            self._ready = True
        assert self._process.stdin
        self._process.stdin.write(json.dumps([gold, answer]).encode() + b"\n")
        self._process.stdin.flush()
        return self._receive(self._timeout_s, "The comparison")

    def _receive(self, limit_s: float, activity: str) -> bool:
        assert self._process.stdout
        started = time.monotonic()
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            line = self._process.stdout.readline() if selector.select(limit_s) else b""
        if not line and time.monotonic() - started >= limit_s:
            raise NoVerdictError(f"{activity} took over {limit_s:g} s.", "verifier_timeout")
        if not line:
            raise NoVerdictError(f"{activity} ended with exit status {self._process.wait()}.")
        result = json.loads(line)
        if not isinstance(result, bool):
            raise NoVerdictError(f"{activity} failed: {result}")
        return result

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def discard(self) -> None:
        """Only for the thread that holds this worker: another may be reading these pipes."""
        self.kill()
        for pipe in (self._process.stdin, self._process.stdout, self._lifeline):
            assert pipe
            with contextlib.suppress(OSError):
                pipe.close()


class WorkerPool:
    def __init__(self, size: int, timeout_s: float, memory_mb: int) -> None:
        self._limits = (timeout_s, memory_mb)
        self._slots = threading.Semaphore(size)
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._closed = False

    def compare(self, gold: str, answer: str) -> bool:
        """Blocks until a worker is free. Raises NoVerdictError."""
        with self._slots:
            try:
                return self._compare_on(self._take(), gold, answer)
            except OSError as error:
                raise NoVerdictError(f"The math verifier's process failed: {error}") from error

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().discard()
            for worker in self._busy:
                worker.kill()

    def _take(self) -> _Worker:
        with self._lock:
            if self._closed:
                raise NoVerdictError("The math verifier is closed.")
            while self._idle and not self._idle[-1].alive:
                self._idle.pop().discard()
            worker = self._idle.pop() if self._idle else _Worker(*self._limits)
            self._busy.add(worker)
            return worker

    def _compare_on(self, worker: _Worker, gold: str, answer: str) -> bool:
        reusable = False
        try:
            result = worker.compare(gold, answer)
            reusable = True
            return result
        finally:
            with self._lock:
                self._busy.remove(worker)
                if reusable and not self._closed:
                    self._idle.append(worker)
                else:
                    worker.discard()
