"""The recipe fields that spread sampling and scoring over a Ray cluster."""

import re
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from rollmill.pipeline.recipe.section import Section

OFF = "off"


class RaySettings(Section):
    address: str = "auto"
    """The head's `HOST:PORT`, `auto` for this machine's cluster, or `off` (`--ray`)."""
    workers: PositiveInt | None = None
    """Default: as many as fit the nodes, also those that join later."""
    gpus: NonNegativeInt | None = None
    """For each worker. Default: those of one copy of each model that it runs."""
    cpus: PositiveFloat | None = None
    """For each worker. Default: 1 with GPUs, and else those of the smallest node."""
    files: list[str] = []
    """Files or folders that your environment reads, relative to its file."""
    wait_s: PositiveFloat = 600
    """The run stops after so long without a worker."""

    @field_validator("address", mode="before")
    @classmethod
    def _is_address(cls, value: Any) -> Any:
        if value is False:  # YAML's reading of `off`
            return OFF
        found = re.fullmatch(r"auto|off|(?:[\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", str(value))
        if not found or int(found[1] or 1) not in range(1, 1 << 16):
            raise ValueError(
                "give the head's HOST:PORT, auto or off, and start rollmill on a node of the "
                "cluster (ray:// and the dashboard's address do not work)"
            )
        return value
