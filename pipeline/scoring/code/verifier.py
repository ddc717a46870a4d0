"""Decides whether a program passes its tests. The decision is made outside the program's reach."""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from rollmill.pipeline.recipe.section import Limits
from rollmill.pipeline.sandbox.launcher import CPUS, Launcher, SandboxError
from rollmill.pipeline.sandbox.process import JobResult, Sandbox, wait_for_results
from rollmill.pipeline.scoring.code.comparison import (
    has_decimals,
    same_json,
    same_output,
    words_in_any_case,
)
from rollmill.pipeline.scoring.code.extraction import last_program
from rollmill.pipeline.scoring.code.harness import jobs
from rollmill.pipeline.scoring.code.suites import CallSuite, PythonSuite, StdinSuite, Suite
from rollmill.pipeline.scoring.verdict import Verdict
from rollmill.pipeline.text import shortened

_SLOTS = threading.BoundedSemaphore(CPUS)
_REASON_CHARS = 200


class _BrokenTestError(Exception):
    """The test cannot run, whatever the program."""


class CodeVerifier:
    """Any number of threads may share one. Each program gets a sandbox of its own."""

    def __init__(
        self,
        limits: Limits | None = None,
        *,
        packages: Sequence[str] = (),
        float_tolerance: float = 1e-6,
        unsafe_no_sandbox: bool = False,
    ) -> None:
        self.launcher = Launcher(jobs, limits or Limits(), tuple(packages), not unsafe_no_sandbox)
        self._time_s, self._tolerance = self.launcher.limits.time_s, float_tolerance
        self._running: set[Sandbox] = set()
        self._closings = 0

    def check(self, reply: str, suite: Suite, statement: str = "") -> Verdict:
        """A wrong program's `given_answer` names the first test that it failed, and how.

        The problem's `statement` may allow output in any letter case.
        """
        if (source := last_program(reply, suite)) is None:
            return Verdict(0.0, correct=False, format_error="no_code")
        try:
            with ExitStack() as stack:
                for number, fault in enumerate(self._faults(source, suite, statement, stack), 1):
                    if fault:
                        reason = shortened(f"test {number}: {fault}", _REASON_CHARS)
                        return Verdict(0.0, correct=False, given_answer=reason)
        except (SandboxError, OSError) as error:
            return Verdict.failed("sandbox_error", str(error))
        except _BrokenTestError as error:
            return Verdict.failed("scorer_error", f"The test cannot run: {error}")
        return Verdict(1.0, correct=True)

    def problem(self) -> str | None:
        """Why no program can run here, if that is so."""
        imports = "".join(f"import {name}\n" for name in ("random", *self.launcher.packages))
        # The imports are given time, so that a tight limit is not taken for a broken sandbox.
        try:
            with self._sandbox() as sandbox:
                sandbox.submit({"kind": "script", "source": imports})
                return _fault_of(*wait_for_results([sandbox], max(self._time_s, Limits().time_s)))
        except (SandboxError, OSError) as error:
            return str(error)

    def close(self) -> None:
        """Ends the programs that are running or waiting. Their verdicts are errors."""
        self._closings += 1
        for sandbox in self._running.copy():
            sandbox.hang_up()

    def _faults(
        self, source: str, suite: Suite, statement: str, stack: ExitStack
    ) -> Iterator[str | None]:
        """Runs each test when asked for its result."""
        closings = self._closings
        stack.enter_context(_SLOTS)
        program = stack.enter_context(self._sandbox())
        if closings != self._closings:
            raise SandboxError("the verifier was closed")
        match suite:
            case StdinSuite():
                return self._stdin_faults(program, source, suite, statement)
            case CallSuite():
                return self._call_faults(program, source, suite)
            case PythonSuite():
                tests = stack.enter_context(self._sandbox())
                return (self._test(program, tests, source, suite, case) for case in suite.cases)

    def _stdin_faults(
        self, sandbox: Sandbox, source: str, suite: StdinSuite, statement: str
    ) -> Iterator[str | None]:
        any_case = words_in_any_case(statement)
        decimals = any(has_decimals(expected) for _, expected in suite.cases)
        for stdin, expected in suite.cases:
            sandbox.submit({"kind": "script", "source": source}, stdin)
            [ran] = wait_for_results([sandbox], self._time_s)
            right = same_output(
                ran.stdout, expected, self._tolerance, decimals=decimals, any_case=any_case
            )
            yield _fault_of(ran) or (None if right else "wrong output")

    def _call_faults(self, sandbox: Sandbox, source: str, suite: CallSuite) -> Iterator[str | None]:
        job = {"kind": "call", "source": source, "function": suite.function}
        for arguments, accepted in suite.cases:
            sandbox.submit(job | {"arguments": arguments})
            [ran] = wait_for_results([sandbox], self._time_s)
            right = any(same_json(ran.stdout, result, self._tolerance) for result in accepted)
            yield _fault_of(ran) or (None if right else "wrong result")

    def _test(
        self, program: Sandbox, tests: Sandbox, source: str, suite: PythonSuite, case: str
    ) -> str | None:
        requests, replies = os.pipe(), os.pipe()
        try:
            serving = {"kind": "serve", "source": source, "setup": suite.setup, "stub": suite.stub}
            testing = {"kind": "test", "test": case, "setup": suite.setup, "names": suite.names}
            tests.submit(testing, pipes=(replies[0], requests[1]))
            program.submit(serving, pipes=(requests[0], replies[1]))
        finally:
            for fd in (*requests, *replies):
                os.close(fd)
        served, tested = wait_for_results([program, tests], self._time_s)
        if not tested.stdout:
            return _fault_of(served) or _fault_of(tested) or "crashed"
        result, detail = json.loads(tested.stdout)
        if result == "broken":
            raise _BrokenTestError(detail)
        if result == "failed":
            return str(detail)
        return _fault_of(served) or (None if result == "passed" else "ended before the test did")

    @contextmanager
    def _sandbox(self) -> Iterator[Sandbox]:
        sandbox = Sandbox(self.launcher)
        self._running.add(sandbox)
        try:
            yield sandbox
        finally:
            self._running.discard(sandbox)
            sandbox.close()


def _fault_of(ran: JobResult) -> str | None:
    if ran.exceeded:
        return f"over the {ran.exceeded} limit"
    if ran.exit_code:
        return ran.stderr.strip().rpartition("\n")[2] or f"exit code {ran.exit_code}"
    return None
