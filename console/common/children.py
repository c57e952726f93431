"""Starting a process that the terminal cannot interrupt, and that ends when its parent does."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from runtimes.base import syscalls

PR_SET_PDEATHSIG = 1
# `python -m` looks here first, so a child runs the same code as its parent and none from the caller's folder.
CODE_FOLDER = Path(__file__).resolve().parents[2]


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...

    def send_signal(self, number: int, /) -> None: ...


def stockade_command(name: str) -> list[str]:
    return [sys.executable, "-m", "console.cli", name]


def spawn(argv: Sequence[str], env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
    """Call this from the main thread: the kernel signals the child when the calling thread ends."""
    parent = os.getpid()

    def end_with_parent() -> None:
        syscalls.prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
        if os.getppid() != parent:
            os._exit(1)

    return subprocess.Popen(
        argv,
        env=env,
        cwd=CODE_FOLDER,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=end_with_parent,
    )
