import asyncio
import sqlite3
import threading
import time

import pytest

from rollmill.pipeline.envs import episode_calls, users_loop
from rollmill.pipeline.envs.episode_calls import (
    CallTimeoutError,
    HeldUpError,
    call_user_code,
    episode_thread,
)
from rollmill.pipeline.processes import shutdown


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(episode_calls, "_GRACE_S", 0.1)
    monkeypatch.setattr(shutdown, "abandoned_user_code", threading.Event())


def call(function, *arguments, timeout_s=30):
    return call_user_code(function, *arguments, timeout_s=timeout_s)


def together(*calls) -> list:
    async def main():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(main())


@pytest.mark.parametrize("kind", ["plain", "async that never awaits", "to_thread"])
def test_blocking_calls_all_run_at_once(kind):
    barrier = threading.Barrier(200)

    async def never_awaits():
        return barrier.wait()

    async def to_thread():
        return await asyncio.to_thread(barrier.wait)

    function = {"plain": barrier.wait, "to_thread": to_thread}.get(kind, never_awaits)
    assert sorted(together(*(call(function) for _ in range(200)))) == list(range(200))


def test_coroutines_share_a_loop_that_is_not_the_callers():
    async def loop():
        return asyncio.get_running_loop()

    async def main():
        first, second = await call(loop), await call(lambda: loop())
        assert first is second is not asyncio.get_running_loop()

    asyncio.run(main())


def test_an_episode_keeps_its_thread_even_after_a_timeout(monkeypatch):
    monkeypatch.setattr(episode_calls, "_GRACE_S", 30)

    def spin():
        while True:
            pass

    async def episode(number):
        with episode_thread():
            database = await call(sqlite3.connect, ":memory:")
            with pytest.raises(CallTimeoutError):
                await call(spin, timeout_s=0.02)
            found = await call(lambda: database.execute(f"SELECT {number}").fetchone()[0])
            await call(database.close)
            return found

    assert together(*map(episode, range(3))) == [0, 1, 2]


def test_an_episode_goes_on_after_a_call_that_cannot_be_interrupted():
    release = threading.Event()

    async def main():
        with episode_thread():
            with pytest.raises(CallTimeoutError):
                await call(release.wait, timeout_s=0.02)
            await call(release.set)

    asyncio.run(main())
    assert release.is_set() and shutdown.abandoned_user_code.is_set()


@pytest.mark.parametrize("error", [TimeoutError, StopIteration, asyncio.CancelledError])
def test_the_codes_own_errors_are_not_taken_for_ours(error):
    def fail():
        raise error

    [raised] = together(call(fail))
    assert type(raised) is (TimeoutError if error is TimeoutError else RuntimeError)


@pytest.mark.parametrize("timeout_s", [0.02, None])
def test_a_timeout_or_a_cancellation_ends_a_coroutine(timeout_s):
    began, ended = threading.Event(), threading.Event()

    async def wait():
        try:
            began.set()
            await asyncio.sleep(600)
        finally:
            ended.set()

    async def main():
        task = asyncio.create_task(call(wait, timeout_s=timeout_s))
        await asyncio.to_thread(began.wait)
        if timeout_s is None:
            task.cancel()
        with pytest.raises(CallTimeoutError if timeout_s else asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert ended.wait(30)


def test_a_coroutine_that_blocks_uses_up_only_its_own_time():
    async def innocent():
        for _ in range(4):
            await asyncio.sleep(0.001)
        return "done"

    async def block():
        while True:
            time.sleep(0.2)
            await asyncio.sleep(0)

    async def starts_a_task():
        await asyncio.gather(block())

    done, late = together(call(innocent, timeout_s=0.3), call(starts_a_task, timeout_s=0.5))
    assert done == "done" and isinstance(late, CallTimeoutError)


def test_a_loop_that_stays_blocked_is_replaced_and_nothing_runs_twice(monkeypatch):
    monkeypatch.setattr(users_loop, "_BLOCKED_S", 0.1)
    release, is_blocked, begun = threading.Event(), threading.Event(), []

    async def work(name, seconds):
        begun.append(name)
        await asyncio.sleep(seconds)
        return name

    async def hang():
        await asyncio.sleep(0)
        is_blocked.set()
        release.wait()

    async def queued():
        await asyncio.to_thread(is_blocked.wait)
        return await call(work, "queued", 0)

    stranded, hung, moved = together(call(work, "begun", 20), call(hang, timeout_s=0.1), queued())
    release.set()
    assert (type(stranded), type(hung), moved) == (HeldUpError, CallTimeoutError, "queued")
    assert begun == ["begun", "queued"]
