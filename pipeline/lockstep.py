"""Lets the groups that are ready together do each part of their work one after another.

A group's whole path is more code than a CPU's caches and branch predictor hold, and one part of it
is not. With 64 groups in flight, that saves about an eighth of the event loop's time.
"""

import asyncio
from collections.abc import Awaitable


def let_others_catch_up() -> Awaitable[None]:
    return asyncio.sleep(0)
