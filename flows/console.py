"""Progress and warnings on standard error."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rollmill.pipeline.text import printable

# Other libraries' bars and advice would break up ours.
_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Arrow's own allocator holds on to about 80 MB more, for no gain in speed here.
_LEAN = {"ARROW_DEFAULT_MEMORY_POOL": "system"}


@contextmanager
def progress_shown() -> Iterator[None]:
    for name, value in (_QUIET | _LEAN).items():
        os.environ.setdefault(name, value)
    logger, handler = logging.getLogger("rollmill"), _ToStandardError()
    level, propagate = logger.level, logger.propagate
    logger.setLevel(level or logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)
