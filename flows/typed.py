"""Paths and commands as the user would type them here."""

import os
import shlex
import shutil
import sys
from pathlib import Path


def shown(path: Path) -> str:
    nearby = path.is_relative_to(Path.cwd())
    return shlex.quote(os.path.relpath(path) if nearby else str(path))


def program() -> str:
    """`make run` leaves the environment unactivated, where a bare `rollmill` would not be found."""
    beside_python = Path(sys.executable).with_name("rollmill")
    return (
        shown(beside_python)
        if beside_python.exists() and not shutil.which("rollmill")
        else "rollmill"
    )
