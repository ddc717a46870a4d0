"""Takes the parsing and decoding of long replies off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")

# One thread, as the work holds the GIL: the loop then waits for one reply at most.
_THREAD = ThreadPoolExecutor(1, thread_name_prefix="long-replies")


async def aside_if(is_long: bool, work: Callable[[], _T]) -> _T:
    return await asyncio.get_running_loop().run_in_executor(_THREAD, work) if is_long else work()
