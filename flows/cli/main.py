"""The entry point: runs a command, and turns its failure into one message and an exit code."""

import os
import sys
from collections.abc import Sequence
from threading import Event, Timer
from typing import Any

from rollmill.flows.cli.parser import build_parser
from rollmill.flows.console import progress_shown
from rollmill.pipeline.durable import full_disk_explained
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.processes import shutdown
from rollmill.pipeline.text import printable

_WAIT_FOR_THREADS_S = 3


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    parsed, rest = parser.parse_known_args(arguments)
    if parsed.command == "query" and not any(word.startswith("-") for word in rest):
        parsed.words += rest  # argparse ends a list at the first flag
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options = vars(parsed)
    if (command := options.pop("command")) is None:
        parser.print_help(sys.stderr)
        return 2

    # `serve` gives the flows that it runs their own time to stop.
    with shutdown.on_signals((lambda: None) if command == "serve" else _give_up) as stop_asked:
        code = _exit_code(command, options, stop_asked)
    if arguments is None:  # the process is about to end
        _exit_despite_threads(code)
    return code


def _exit_despite_threads(code: int) -> None:
    """Python waits for the threads that a user's function started, even if it was given up."""
    if shutdown.abandoned_user_code.is_set():
        leave = Timer(_WAIT_FOR_THREADS_S, os._exit, [code])
        leave.daemon = True
        leave.start()


def _exit_code(command: str, options: dict[str, Any], stop_asked: Event) -> int:
    try:
        from rollmill.flows.cli.commands import execute

        with full_disk_explained():
            with progress_shown():
                execute(command, options)
            sys.stdout.flush()
    except RollmillError as error:
        if error.summary:
            print(error.summary, flush=True)
        print(f"rollmill: {printable(str(error))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt as stop:
        print(f"\nrollmill: Stopped. {stop}".rstrip(), file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception:
        if not stop_asked.wait(0.5):  # the thread that listens may hear it after this one
            raise
        # DuckDB, and an extension that is being imported, turn Ctrl-C into an error of their own.
        print("\nrollmill: Stopped.", file=sys.stderr)
        return 1
    return 0


def _give_up() -> None:
    try:  # not through sys.stderr, whose lock the stuck thread may hold
        os.write(2, b"\nrollmill: Stopped, without waiting for work that would not end.\n")
    finally:
        os._exit(1)
