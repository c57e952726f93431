"""Sends SIGWINCH when a PTY changes size, on a kernel that does not.

It watches every PTY, not only the agent's own, or vim in a tmux pane would never learn of a split.
"""

import fcntl
import os
import signal
import termios
from contextlib import suppress
from itertools import product

from runtimes.guest import processes, tty_probes
from runtimes.guest.accounts import ROOT, USER, acting_as
from runtimes.guest.loop import loop
from runtimes.guest.streams import Message, before_result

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


def _attached_to(paths: set[str]) -> set[int]:
    found = set()
    for account in (USER, ROOT):
        with acting_as(account):
            for pid, fd in product(processes.process_ids(), range(3)):
                with suppress(OSError):
                    if pid not in found and os.readlink(f"/proc/{pid}/fd/{fd}") in paths:
                        found.add(pid)
    return found


class WindowSizes:
    def __init__(self) -> None:
        self._known: dict[str, bytes] = {}
        self._due = False
        # Asked at the first change of size, since it costs a fork.
        self._kernel_signals = False

    def check_soon(self) -> None:
        if not self._due and not self._kernel_signals:
            self._due = True
            loop.later(CHECK_SECONDS, self._check_when_due)

    def check(self) -> None:
        if self._kernel_signals:
            return
        before, self._known = self._known, _sizes()
        if changed := {path for path, size in self._known.items() if before.get(path, size) != size}:
            with suppress(OSError):
                self._kernel_signals = tty_probes.sends_sigwinch()
            if not self._kernel_signals:
                processes.send_signal(_attached_to(changed), signal.SIGWINCH)

    def after_work(self, request: Message) -> None:
        """A command can split a pane that no terminal shows."""
        with suppress(OSError):
            self.check()
        if self._known:
            self.check_soon()

    def _check_when_due(self) -> None:
        self._due = False
        self.check()


window_sizes = WindowSizes()
before_result.append(window_sizes.after_work)
