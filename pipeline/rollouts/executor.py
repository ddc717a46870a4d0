"""Where a run's groups are made. By default that is here, in the run's own process."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from rollmill.pipeline.rollouts.group import Group, GroupRunner, Order
from rollmill.pipeline.store.writer import RunWriter


class Executor(Protocol):
    def capacity(self) -> int:
        """How many groups may be sampled at once. On a cluster it changes."""

    def make(
        self, maker: GroupRunner, order: Order, on_sampled: Callable[[], None]
    ) -> Awaitable[Group]: ...


class LocalExecutor:
    def __init__(self, writer: RunWriter, requests_in_flight: int) -> None:
        self._writer, self._requests_in_flight = writer, requests_in_flight

    def capacity(self) -> int:
        return self._requests_in_flight

    def make(
        self, maker: GroupRunner, order: Order, on_sampled: Callable[[], None]
    ) -> Awaitable[Group]:
        return maker.finish(maker.begin(order, self._writer.take_resumed), on_sampled)
