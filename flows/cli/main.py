"""The entry point: runs a command, and turns its failure into one message and an exit code."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from rollmill.flows.cli.parser import build_parser
from rollmill.pipeline.errors import RollmillError, StoppedShortError
from rollmill.pipeline.text import printable

# Other libraries' bars and advice would break up ours.
_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_TELEMETRY": "1"}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    options = vars(parser.parse_args(arguments))
    if (command := options.pop("command")) is None:
        parser.print_help(sys.stderr)
        return 2

    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    logger, handler = logging.getLogger("rollmill"), _ToStandardError()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from rollmill.flows.cli.commands import COMMANDS

        COMMANDS[command](options)
        sys.stdout.flush()
    except RollmillError as error:
        if isinstance(error, StoppedShortError):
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
        logger.removeHandler(handler)
    return 0


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)
