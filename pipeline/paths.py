"""Paths as users type them."""

import os
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """As in a shell, `~nobody` stays a plain name. pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
