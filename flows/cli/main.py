"""The entry point: runs a command, and turns its failure into one message and an exit code."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from threading import Event, Timer

from rollmill.flows.cli.parser import CommandLine, parse
from rollmill.flows.console import progress_shown
from rollmill.flows.display import as_text
from rollmill.pipeline.durable import full_disk_explained
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.processes import shutdown
from rollmill.pipeline.text import printable

_WAIT_FOR_THREADS_S = 3


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        parsed = parse(arguments)
    except (RollmillError, KeyboardInterrupt) as error:
        return _report(error)
    if isinstance(parsed, int):
        return parsed

    # `serve` gives the flows that it runs their own time to stop.
    waits = parsed.options.command == "serve"
    with shutdown.on_signals((lambda: None) if waits else _give_up) as stop_asked:
        code = _exit_code(parsed, stop_asked)
    if arguments is None:  # the process is about to end
        _exit_despite_threads(code)
    return code


def _exit_code(parsed: CommandLine, stop_asked: Event) -> int:
    try:
        with full_disk_explained():
            with progress_shown():
                _execute(parsed)
            sys.stdout.flush()
    except (RollmillError, KeyboardInterrupt) as error:
        return _report(error)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception:
        if not stop_asked.wait(0.5):  # the thread that listens may hear it after this one
            raise
        # DuckDB, and an extension that is being imported, turn Ctrl-C into an error of their own.
        return _report(KeyboardInterrupt())
    return 0


def _execute(parsed: CommandLine) -> None:
    try:
        # Users' functions print, and so does Ray when a node dies.
        with redirect_stdout(sys.stderr if parsed.as_json else sys.stdout):
            output = parsed.options.execute().unless_short()
    except RollmillError as error:
        if parsed.as_json and (figures := getattr(error, "figures", None)):
            error.summary = json.dumps(figures, indent=2)
        raise
    if parsed.as_json:
        print(json.dumps(output.figures, indent=2))
    elif output.blocks:
        print(as_text(output.blocks))


def _report(error: RollmillError | KeyboardInterrupt) -> int:
    if isinstance(error, KeyboardInterrupt):
        print(f"\nrollmill: Stopped. {error}".rstrip(), file=sys.stderr)
        return 1
    if error.summary:
        print(error.summary, flush=True)
    print(f"rollmill: {printable(str(error))}", file=sys.stderr)
    return error.exit_code


def _exit_despite_threads(code: int) -> None:
    """Python waits for the threads that a user's function started, even if it was given up."""
    if shutdown.abandoned_user_code.is_set():
        leave = Timer(_WAIT_FOR_THREADS_S, os._exit, [code])
        leave.daemon = True
        leave.start()


def _give_up() -> None:
    try:  # not through sys.stderr, whose lock the stuck thread may hold
        os.write(2, b"\nrollmill: Stopped, without waiting for work that would not end.\n")
    finally:
        os._exit(1)
