"""What every kind of tool has: a schema, and a way to run it."""

import asyncio
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

from rollmill.pipeline.scoring.verdict import Verdict
from rollmill.schemas.records import ToolSchema

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,16}(?=[>,;:])")


@dataclass(frozen=True)
class ToolResult:
    text: str
    """For the model. A toolbox makes it storable, and cuts it to the limit."""
    is_error: bool = False
    seconds: float = 0.0
    """That the tool ran, without any wait for its turn."""
    verdict: Verdict | None = None
    """One of the episode's own tools returned it."""

    @classmethod
    def error(cls, cause: str, seconds: float = 0.0) -> Self:
        return cls(f"Error: {cause}", is_error=True, seconds=seconds)


class Tool(ABC):
    schema: ToolSchema
    has_state: bool

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])

    @abstractmethod
    async def run(self, arguments: dict[str, Any], timeout_s: float) -> ToolResult: ...

    async def close(self) -> None:  # noqa: B027
        """At the end of the episode."""


class ProcessSlot:
    """An episode's leave to start processes. One covers all its tools, so none can deadlock."""

    def __init__(self, slots: asyncio.Semaphore) -> None:
        self._slots = slots
        self.is_taken = False

    async def take(self) -> None:
        if not self.is_taken:
            await self._slots.acquire()
            self.is_taken = True

    def give_back(self) -> None:
        if self.is_taken:
            self.is_taken = False
            self._slots.release()


class ToolSource(ABC):
    """An entry of `env.tools`."""

    @abstractmethod
    def tools(self, slot: ProcessSlot) -> list[Tool]:
        """For one episode. Nothing starts before their first call."""

    def close(self) -> None:  # noqa: B027
        """At the end of the run."""


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> ToolSchema:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def without_addresses(text: str) -> str:
    """An object's address differs from one process to the next, and a replay compares results."""
    return _ADDRESS.sub("", text)


def took_too_long(name: str, timeout_s: float) -> str:
    return f"{name} was stopped after {timeout_s:g} s."
