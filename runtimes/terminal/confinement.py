"""Takes the privileges, and nearly all system calls, from the calling process."""

import ctypes
import os
import resource
import struct

from runtimes.base import syscalls

NOBODY = 65534

_SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVS, _FILTER_MODE = 4, 22, 38, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET = 0, 4
_ALLOW, _FAIL_WITH_EPERM, _SKIP = 0x7FFF_0000, 0x0005_0001, 0x0005_0000
# The audit number of each architecture, and its numbers for these calls:
# read, write, mmap, munmap, mremap, madvise, brk, clock_gettime, rt_sigreturn, exit_group.
_ALLOWED_CALLS = {
    "x86_64": (0xC000_003E, (0, 1, 9, 11, 25, 28, 12, 228, 15, 231)),
    "aarch64": (0xC000_00B7, (63, 64, 222, 215, 216, 233, 214, 113, 139, 94)),
}
# glibc aborts if futex fails, as after pthread_once. With one thread there is nobody to wake.
_FUTEX = {"x86_64": 202, "aarch64": 98}


def drop_privileges(memory_bytes: int) -> None:
    """Import everything first: `nobody` may be unable to read the installation."""
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if os.geteuid() == 0:
        os.setgroups([])
        os.setresgid(NOBODY, NOBODY, NOBODY)
        os.setresuid(NOBODY, NOBODY, NOBODY)
    # A node that is not root may still have been given capabilities.
    syscalls.drop_capabilities()
    syscalls.prctl(_SET_NO_NEW_PRIVS, 1)
    # Otherwise any process of the same user could read this one's memory.
    syscalls.prctl(_SET_DUMPABLE, 0)


def restrict_system_calls() -> None:
    """Leave only memory and the open descriptors: no files, sockets, signals, tracing or new processes.

    This, and not the user, keeps the process from its siblings and from a node that runs as the same user.
    """
    architecture, calls = _ALLOWED_CALLS[os.uname().machine]
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        (_JUMP_IF_EQUAL, 0, len(calls) + 3, architecture),
        (_LOAD, 0, 0, _NUMBER_OFFSET),
        (_JUMP_IF_EQUAL, 0, 1, _FUTEX[os.uname().machine]),
        (_RETURN, 0, 0, _SKIP),
        *((_JUMP_IF_EQUAL, len(calls) - index, 0, call) for index, call in enumerate(calls)),
        (_RETURN, 0, 0, _FAIL_WITH_EPERM),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    syscalls.prctl(_SET_SECCOMP, _FILTER_MODE, ctypes.addressof(header))
