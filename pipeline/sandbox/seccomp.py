"""A seccomp filter against what namespaces and resource limits leave open."""

import errno
import platform
import struct

_MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCHITECTURES = (0xC000003E, 0xC00000B7)
_REFUSED = {
    # Some kinds of socket, and the user's keyrings, belong to no namespace.
    "socket": (41, 198),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Memory that no limit would count.
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "unshare": (272, 97),
    # A program that gave way to all others would never use up its time.
    "setpriority": (141, 140),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
    # Large parts of the kernel that no solution needs.
    "ptrace": (101, 117),
    "perf_event_open": (298, 241),
    "bpf": (321, 280),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_CLONE, _CLONE3, _PRLIMIT = (56, 220), 435, (302, 261)
_CLONE_NEWUSER, _FIRST_X32_CALL = 0x10000000, 0x40000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # Offsets in struct seccomp_data.
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000


def seccomp_filter() -> bytes | None:
    """A classic BPF program, or None on a processor whose call numbers are not listed here."""
    if platform.machine() not in _MACHINES:
        return None
    machine = _MACHINES.index(platform.machine())
    allow, refuse = _step(_RETURN, _ALLOW), _step(_RETURN, _FAIL_WITH | errno.EPERM)
    steps = [_step(_LOAD, _ARCHITECTURE), _step(_IF_EQUAL, _AUDIT_ARCHITECTURES[machine], 1, 0)]
    steps += [refuse, _step(_LOAD, _NUMBER), _step(_IF_AT_LEAST, _FIRST_X32_CALL, 0, 1), refuse]
    for numbers in _REFUSED.values():
        steps += [_step(_IF_EQUAL, numbers[machine], 0, 1), refuse]
    # A filter cannot read clone3's flags. Told that it is missing, the C library uses clone.
    steps += [_step(_IF_EQUAL, _CLONE3, 0, 1), _step(_RETURN, _FAIL_WITH | errno.ENOSYS)]
    for numbers, test, bits in (
        (_CLONE, _IF_ANY_BIT, _CLONE_NEWUSER),
        (_PRLIMIT, _IF_AT_LEAST, 1),  # Another process's limits, such as the supervisor's.
    ):
        steps += [_step(_IF_EQUAL, numbers[machine], 0, 4), _step(_LOAD, _FIRST_ARGUMENT)]
        steps += [_step(test, bits, 0, 1), refuse, allow]
    return b"".join([*steps, allow])


def _step(operation: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, operand)
