"""A substitute for /dev/tty, on a kernel that cannot open it.

It links to a descriptor that a terminal's programs inherit. Any other program finds no such file, and fails
as it would without a terminal. A link to stdin or stderr would let `> /dev/tty` truncate a redirected file.
"""

import fcntl
import os
from functools import cache

from runtimes.guest import tty_probes
from runtimes.guest.accounts import UNPRIVILEGED

# Above those that shells choose, and within what `select` can take.
_LOWEST_FD = 1000


@cache
def substitute_fds() -> tuple[int, ...]:
    """The descriptor that a terminal's first program must have open on it, if any. The agent reserves it."""
    if UNPRIVILEGED or tty_probes.has_dev_tty():
        return ()
    with open(os.devnull) as nothing:
        fd = fcntl.fcntl(nothing, fcntl.F_DUPFD_CLOEXEC, _LOWEST_FD)
    os.unlink("/dev/tty")
    os.symlink(f"/proc/self/fd/{fd}", "/dev/tty")
    return (fd,)
