"""The entry point: runs a command, and turns its failure into one message and an exit code."""

import os
import signal
import sys
from collections.abc import Sequence

from rollmill.flows.cli.parser import build_parser
from rollmill.flows.console import progress_shown
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.text import printable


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

    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from rollmill.flows.cli.commands import execute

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
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
    return 0
