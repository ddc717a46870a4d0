"""Runs comparisons in worker processes, which start when needed and are killed when too slow."""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import threading

from rollmill.pipeline.processes.forks import not_inherited_by_forks

# By the clock. The limit that decides a verdict is in CPU time, and the worker keeps it.
_PATIENCE_S = 120
_MOST_SLOWDOWN = 20
# What a computation can bring on itself. Any other signal came from outside.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE)


class NoVerdictError(Exception):
    """A comparison was not finished, so the answer is neither right nor wrong."""

    def __init__(self, message: str, status: str = "verifier_error") -> None:
        super().__init__(message)
        self.status = status


class EvaluationError(Exception):
    """One of the two expressions is more than a sound worker can evaluate."""


class OutOfTimeError(EvaluationError):
    pass


class _WorkerProcess:
    def __init__(self, memory_mb: int) -> None:
        self.ready = False
        lifeline, held_end = os.pipe()
        self._lifeline = not_inherited_by_forks(os.fdopen(held_end, "wb"))
        # -P: a user's own `random.py` in the working folder must not shadow the library's.
        command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
        try:
            self._process = subprocess.Popen(
                [*command, str(lifeline), str(memory_mb)],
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

    def compare(self, gold: str, answer: str, limit_s: float) -> bool:
        if not self.ready:
            try:
                self._receive(_PATIENCE_S, "Starting the math verifier")
            except EvaluationError as error:
                raise NoVerdictError(f"Starting the math verifier failed: {error}.") from error
            self.ready = True
        assert self._process.stdin
        self._process.stdin.write(json.dumps([gold, answer, limit_s]).encode() + b"\n")
        self._process.stdin.flush()
        return self._receive(_PATIENCE_S + _MOST_SLOWDOWN * limit_s, "The comparison")

    def _receive(self, patience_s: float, activity: str) -> bool:
        assert self._process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            if not selector.select(patience_s):
                raise NoVerdictError(
                    f"{activity} got too little CPU time in {patience_s:g} s.", "verifier_timeout"
                )
        if not (line := self._process.stdout.readline()):
            status = self._process.wait()
            if status == -signal.SIGPROF:
                raise OutOfTimeError("it takes too long")
            if -status in _CRASHES:
                raise EvaluationError(f"it crashes the verifier ({signal.Signals(-status).name})")
            raise NoVerdictError(f"{activity} ended with exit status {status}.")
        result = json.loads(line)
        if isinstance(result, bool):
            return result
        cause, is_in_expressions = result
        if is_in_expressions:
            raise EvaluationError(cause)
        raise NoVerdictError(f"{activity} failed: {cause}")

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


class ComparisonPool:
    def __init__(self, size: int, memory_mb: int) -> None:
        self._memory_mb = memory_mb
        self._slots = threading.Semaphore(size)
        self._lock = threading.Lock()
        self._idle: list[_WorkerProcess] = []
        self._busy: set[_WorkerProcess] = set()
        self._closed = False

    def compare(self, gold: str, answer: str, limit_s: float) -> bool:
        """Blocks until a worker is free. Raises EvaluationError or NoVerdictError."""
        with self._slots:
            try:
                worker = self._take()
                is_new = not worker.ready
                try:
                    return self._compare_on(worker, gold, answer, limit_s)
                except EvaluationError as error:
                    if is_new or isinstance(error, OutOfTimeError):
                        raise
                # Earlier answers may have filled or damaged that worker.
                return self._compare_on(self._take(new=True), gold, answer, limit_s)
            except OSError as error:
                raise NoVerdictError(f"The math verifier's process failed: {error}") from error

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().discard()
            for worker in self._busy:
                worker.kill()

    def _take(self, new: bool = False) -> _WorkerProcess:
        with self._lock:
            if self._closed:
                raise NoVerdictError("The math verifier is closed.")
            while self._idle and not self._idle[-1].alive:
                self._idle.pop().discard()
            worker = self._idle.pop() if self._idle and not new else _WorkerProcess(self._memory_mb)
            self._busy.add(worker)
            return worker

    def _compare_on(self, worker: _WorkerProcess, gold: str, answer: str, limit_s: float) -> bool:
        reusable = False
        try:
            result = worker.compare(gold, answer, limit_s)
            reusable = True
            return result
        finally:
            with self._lock:
                self._busy.remove(worker)
                if reusable and not self._closed:
                    self._idle.append(worker)
                else:
                    worker.discard()
