"""A disk that takes nothing until the test says so."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

from rollmill.pipeline.store import backlog
from rollmill.pipeline.store.journal import SegmentWriter
from support.runs import wait_until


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


@contextmanager
def disk_held_until_work_waits(server):
    """One unwritten byte is too many. Gives a future of the requests that came meanwhile."""

    def release():
        try:
            wait_until(lambda: room.called and server.bodies and not server.in_flight, 60)
            return len(server.bodies)
        finally:
            limit.stop()
            goes_on.set()

    (limit := patch.object(backlog, "MOST_UNWRITTEN_BYTES", 1)).start()
    spy = patch.object(backlog.Backlog, "room", autospec=True, side_effect=backlog.Backlog.room)
    with held_disk() as goes_on, spy as room, ThreadPoolExecutor(1) as thread:
        yield thread.submit(release)
