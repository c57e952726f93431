"""Sends SIGWINCH when a PTY changes size, which gVisor does not do.

It watches every PTY, not only the agent's own, or vim in a tmux pane would never learn of a split.
"""

import fcntl
import os
import signal
import termios
from contextlib import suppress

from runtimes.guest import processes
from runtimes.guest.accounts import ROOT, USER, acting_as
from runtimes.guest.loop import loop

CHECK_SECONDS = 0.25


def _sizes() -> dict[str, bytes]:
    sizes = {}
    for path in (f"/dev/pts/{name}" for name in os.listdir("/dev/pts") if name.isdigit()):
        with suppress(OSError):
            fd = os.open(path, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
            try:
                sizes[path] = fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8))
            finally:
                os.close(fd)
    return sizes


def _drawing_on(paths: set[str]) -> set[int]:
    found = set()
    for account in (USER, ROOT):
        with acting_as(account):
            for pid in processes.process_ids():
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/1") in paths:
                        found.add(pid)
    return found


class Windows:
    def __init__(self) -> None:
        self._known: dict[str, bytes] = {}
        self._due = False

    def check_soon(self) -> None:
        if not self._due:
            self._due = True
            loop.later(CHECK_SECONDS, self.check)

    def check(self) -> None:
        self._due = False
        before, self._known = self._known, _sizes()
        if changed := {path for path, size in self._known.items() if before.get(path, size) != size}:
            processes.send_signal(_drawing_on(changed), signal.SIGWINCH)


windows = Windows()
