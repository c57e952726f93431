"""Probes which terminal features this kernel has. The agent emulates the rest.

A snapshot restores only on the kernel that took it, so each answer holds for the agent's life.
"""

import errno
import fcntl
import os
import select
import signal
import termios
from functools import cache

from runtimes.guest.modes import get_modes
from runtimes.guest.ptys import set_size

# Linux hands a PTY's input to a kernel thread, which a busy host can keep waiting.
_LINE_TIMEOUT_MS = 5000


@cache
def discards_line(key: int) -> bool:
    """Whether a key such as VKILL or VINTR throws away what was typed before it."""
    master, replica = os.openpty()
    try:
        os.write(master, b"a%cb\n" % get_modes(replica).keys[key])
        poller = select.poll()
        poller.register(replica, select.POLLIN)
        return not (poller.poll(_LINE_TIMEOUT_MS) and os.read(replica, 16).startswith(b"a"))
    finally:
        os.close(master)
        os.close(replica)


@cache
def has_dev_tty() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError as error:
        # The agent has no terminal, for which a kernel that knows /dev/tty answers ENXIO.
        return error.errno != errno.EIO
    return True


@cache
def sends_sigwinch() -> bool:
    """Raises OSError if no process can be started now."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    status = 1
    try:
        os.setsid()
        master, replica = os.openpty()
        fcntl.ioctl(replica, termios.TIOCSCTTY, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH, signal.SIGHUP])
        set_size(master, {"rows": 1, "cols": 1})
        status = 0 if signal.sigtimedwait([signal.SIGWINCH], 0) else 1
    finally:
        os._exit(status)
