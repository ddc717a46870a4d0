"""What counts as a stop of a training, which then saves the updates that it has made."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rollmill.pipeline.errors import RollmillError, StoppedShortError
from rollmill.pipeline.processes import shutdown

log = logging.getLogger(__name__)


def is_stop(error: BaseException) -> bool:
    """What a signal's handler raises, be it Python's, Prefect's or a user's; or a spent budget."""
    return isinstance(error, StoppedShortError) or not isinstance(error, Exception)


@contextmanager
def saving_after_stop() -> Iterator[None]:
    """A save that fails must not turn the stop into a failure, which Prefect would retry."""
    with shutdown.postponed(is_stopping=True):
        log.info("Saving the updates made. Another Ctrl-C stops at once.")
        try:
            yield
        except StoppedShortError:
            pass
        except RollmillError as error:
            log.warning("The updates since the last checkpoint are lost. %s", error)
