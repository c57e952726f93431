"""Processes that write straight to a volume's file. Only the node limits them, so they stop when it dies.

The node holds both ends of a pipe, and has the kernel send the process SIGSTOP when either end closes.
"""

import fcntl
import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runtimes.base import programs
from runtimes.base.waiting import in_background

_F_SETOWN, _F_SETSIG = 8, 10


@dataclass
class _Writer:
    pid: int
    pipe: tuple[int, int]
    held: bool = False


_writers: dict[Path, _Writer] = {}


def watch(file: Path, pid: int) -> None:
    """Safe to repeat. It continues a process that stopped with the last node."""
    if file in _writers and _writers[file].pid == pid:
        return
    writer = _writers[file] = _Writer(pid, os.pipe())
    for end in writer.pipe:
        fcntl.fcntl(end, _F_SETSIG, signal.SIGSTOP)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    in_background(_forget_at_exit(file, writer))
    stop_with_node(file, True)
    _signal(writer)


def stop_with_node(file: Path, stops: bool) -> None:
    if writer := _writers.get(file):
        with suppress(ProcessLookupError):
            for end in writer.pipe:
                fcntl.fcntl(end, _F_SETOWN, writer.pid if stops else 0)


def hold(file: Path, held: bool) -> None:
    if (writer := _writers.get(file)) and writer.held != held:
        writer.held = held
        _signal(writer)


def _signal(writer: _Writer) -> None:
    with suppress(ProcessLookupError):
        os.kill(writer.pid, signal.SIGSTOP if writer.held else signal.SIGCONT)


async def _forget_at_exit(file: Path, writer: _Writer) -> None:
    await programs.wait_for_exit(writer.pid)
    if _writers.get(file) is writer:
        del _writers[file]
    for end in writer.pipe:
        os.close(end)
