"""Finds a command's run folder, and holds it for the length of the command."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path

from rollmill.pipeline.recipe.resolving import Invocation
from rollmill.pipeline.stages.workspace import Workspace
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lock import claimed


def folder_for(out: str | Path | None, invocation: Invocation) -> RunFolder:
    if not out:
        name = Path(invocation.recipe).stem or invocation.command
        out = Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
    return RunFolder(Path(out).expanduser().absolute())


@contextmanager
def open_workspace(invocation: Invocation, folder: RunFolder) -> Iterator[Workspace]:
    with claimed(folder), ExitStack() as cleanup:
        workspace = Workspace(invocation, folder, cleanup)
        yield workspace
        workspace.save_description()
