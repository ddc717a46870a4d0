"""A script: runs a command, and ends its whole process group when standard input closes.

The kernel closes that pipe however the parent dies, so this works after `kill -9` too.
Its first argument is a folder to remove once the command has ended, or is empty. Unless the second
is empty, it and the command ignore SIGTERM, and the command is ended by SIGKILL alone.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading

_GRACE_S = 4


def _signal_group(child: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, number)


def main(command: list[str], *, ignores_sigterm: bool) -> int:
    if ignores_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the command inherits it
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127

    def stop() -> None:
        _signal_group(child, signal.SIGKILL if ignores_sigterm else signal.SIGTERM)
        timer = threading.Timer(_GRACE_S, _signal_group, (child, signal.SIGKILL))
        timer.daemon = True
        timer.start()

    def stop_when_parent_ends() -> None:
        while os.read(0, 1):
            pass
        stop()

    if not ignores_sigterm:
        signal.signal(signal.SIGTERM, lambda *_: stop())
    threading.Thread(target=stop_when_parent_ends, daemon=True).start()
    code = child.wait()
    _signal_group(child, signal.SIGKILL)  # its own children may linger
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    _, scratch, ignoring, *arguments = sys.argv
    try:
        sys.exit(main(arguments, ignores_sigterm=bool(ignoring)))
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
