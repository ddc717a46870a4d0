"""A disk that takes nothing until the test says so."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

from rollmill.pipeline.store.journal import SegmentWriter


@contextmanager
def held_disk(owner=SegmentWriter, step="append", error=None):
    """Until the block ends, or the event that it gives is set."""
    goes_on, real = threading.Event(), getattr(owner, step)

    def held(*arguments):
        goes_on.wait()
        if error:
            raise error
        real(*arguments)

    with patch.object(owner, step, held):
        try:
            yield goes_on
        finally:
            goes_on.set()
