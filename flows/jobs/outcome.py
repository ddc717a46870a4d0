"""What a job gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollmill.flows.display import Block, as_text
from rollmill.pipeline.errors import StoppedShortError


@dataclass(frozen=True)
class Outcome:
    blocks: list[Block]
    figures: dict[str, Any] = field(default_factory=dict)
    shortfall: str | None = None
    out: Path | None = None
    """The folder or file that was written."""

    def unless_short(self) -> "Outcome":
        """Raises, so that a short run neither exits with 0 nor shows as Completed."""
        if self.shortfall:
            raise StoppedShortError(self.shortfall, summary=as_text(self.blocks))
        return self
