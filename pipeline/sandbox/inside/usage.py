"""What a program's processes are using now, from /proc."""

import os
from collections.abc import Iterable

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class Usage:
    def __init__(self, pids: Iterable[str], own_cpu_s: dict[str, float]) -> None:
        """`own_cpu_s` is kept up to date with each process's time, and outlasts the process."""
        self.cpu_s, self.memory_bytes, self.threads, self.runnable = 0.0, 0, 0, False
        for pid in pids:
            try:
                fields = _stat(f"/proc/{pid}")
                self.cpu_s += sum(map(int, fields[11:15])) / _TICKS_PER_S
                own_cpu_s[pid] = sum(map(int, fields[11:13])) / _TICKS_PER_S
                self.threads += int(fields[17])
                self.memory_bytes += int(fields[21]) * _PAGE_BYTES
                self.runnable |= any(
                    _stat(thread.path)[0] in b"RD" for thread in os.scandir(f"/proc/{pid}/task")
                )
            except (OSError, IndexError):  # It has just ended, or this system has no /proc.
                continue
        # The time of a child that nobody waits for is added to no parent's.
        self.cpu_s = max(self.cpu_s, sum(own_cpu_s.values()))


def _stat(folder: str) -> list[bytes]:
    """The fields of proc_pid_stat(5) from the third on."""
    with open(f"{folder}/stat", "rb") as file:  # noqa: PTH123
        return file.read().rpartition(b")")[2].split()
