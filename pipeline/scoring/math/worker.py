"""A script: answers each line `[gold, answer, seconds]` with `true` or `false`, in JSON.

On a failure it sends `[cause, whether the expressions are to blame]` and ends.
Big-integer arithmetic holds the interpreter lock, so no thread or Python signal handler could stop
it. Every limit here is one that the kernel enforces.
"""

import contextlib
import fcntl
import json
import os
import resource
import signal
import sys


def _die_with_parent(lifeline: int) -> None:
    """The parent's end of this pipe closes however it dies, and SIGIO then ends us on Linux.

    PR_SET_PDEATHSIG would not do: it fires when the *thread* that started us ends.
    """
    for number in (signal.SIGIO, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _limit_memory(memory_mb: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS, or a lower limit already
        resource.setrlimit(resource.RLIMIT_AS, (memory_mb << 20, memory_mb << 20))


def main(lifeline: int, memory_mb: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _die_with_parent(lifeline)
    _limit_memory(memory_mb)
    sys.set_int_max_str_digits(0)
    results, sys.stdout = sys.stdout, sys.stderr

    def send(result: bool | tuple[str, bool]) -> None:
        print(json.dumps(result), file=results, flush=True)

    try:
        from rollmill.pipeline.scoring.math.algebra import same_expression
        from rollmill.pipeline.scoring.math.comparison import equivalent
        from rollmill.pipeline.scoring.math.parsing import forbid_evaluating_text

        forbid_evaluating_text()
        # The parser builds its tables on first use, which no answer should be charged for.
        same_expression(r"\frac{\sqrt{4}x^{2}}{2}+\sin(1)", "x^2+1")
        send(True)
        for line in sys.stdin:
            gold, answer, limit_s = json.loads(line)
            # CPU time, so that a busy machine changes no verdict. SIGPROF ends the process.
            signal.setitimer(signal.ITIMER_PROF, limit_s)
            result = equivalent(gold, answer, same_expression)
            signal.setitimer(signal.ITIMER_PROF, 0)
            send(result)
    except MemoryError:
        send((f"it needs over {memory_mb} MB of memory", True))
    except Exception as error:
        is_broken = isinstance(error, ImportError | OSError)
        send((f"{type(error).__name__}: {error}"[:300], not is_broken))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
