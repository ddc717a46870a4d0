"""What every kind of tool has: a schema, and a way to run it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

from rollmill.pipeline.scoring.verdict import Verdict
from rollmill.schemas.records import ToolSchema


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


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> ToolSchema:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def took_too_long(name: str, timeout_s: float) -> str:
    return f"{name} was stopped after {timeout_s:g} s."
