"""An event loop whose clock moves only when it would wait, for code without threads or I/O."""

import asyncio
import selectors


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            return super().select()
        self.now += timeout
        return super().select(0)


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(clock := _SkippingSelector())
        self._clock = clock

    def time(self):
        return self._clock.now


def run_in_virtual_time(coroutine):
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(coroutine)
