"""Files that stand for "this process is alive", which a forked child must therefore not hold.

A user's scorer or a library may fork. Its copy of the folder's lock, or of the pipe that a server
watches, would keep them both after this process has died.
"""

import os
from typing import IO, Any, TypeVar
from weakref import WeakSet

_File = TypeVar("_File", bound=IO[Any])

_files: WeakSet[IO[Any]] = WeakSet()


def not_inherited_by_forks(file: _File) -> _File:
    _files.add(file)
    return file


def _release_in_child() -> None:
    # Replaced and not closed, or the child's file object would later close another's descriptor.
    devnull = os.open(os.devnull, os.O_WRONLY)
    for file in _files:
        if not file.closed:
            os.dup2(devnull, file.fileno(), inheritable=False)
    os.close(devnull)


os.register_at_fork(after_in_child=_release_in_child)
