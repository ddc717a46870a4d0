"""How many connections this process can have. The usual limit of 1,024 open files is too low."""

import resource
from contextlib import suppress

_WANTED = (1 << 15, 10_240)  # macOS may refuse the first, whatever its hard limit says


def room_for_connections() -> int:
    """Raises the limit as far as is allowed, and leaves half of it to files and sandboxes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED[0]
    for wanted in _WANTED:
        if (most := wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)) > soft:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
                soft = most
    return soft // 2
