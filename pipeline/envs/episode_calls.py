"""Calls an episode's steps and tools, so that one which blocks holds up no other."""

import asyncio
from collections.abc import Callable
from typing import Any

from rollmill.pipeline.envs.user_calls import awaited


async def call_user_code(function: Callable[..., Any], *args: Any, timeout_s: float | None) -> Any:
    """What it returns, awaited, or what it raises. Raises CallTimeoutError after `timeout_s`."""
    try:
        async with asyncio.timeout(timeout_s) as limit:
            return await asyncio.to_thread(lambda: awaited(function(*args)))
    except TimeoutError:
        if limit.expired():
            raise CallTimeoutError from None
        raise


class CallTimeoutError(Exception):
    """Unlike TimeoutError, never the called code's own."""
