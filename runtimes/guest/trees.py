"""Walking and erasing a tree in small steps, without recursion and without following a link."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple


class Visit(NamedTuple):
    # What to append to the top's path: empty, or starting with a slash.
    suffix: str
    status: os.stat_result
    # A directory is visited twice: on entering it, and after all that is in it.
    entering: bool = False


def walk(top: str) -> Iterator[Visit]:
    waiting: list[str | Visit] = [""]
    while waiting:
        if isinstance(suffix := waiting.pop(), Visit):
            yield suffix
        elif stat.S_ISDIR((status := os.lstat(top + suffix)).st_mode):
            yield Visit(suffix, status, entering=True)
            waiting += [Visit(suffix, status), *(f"{suffix}/{name}" for name in os.listdir(top + suffix))]
        else:
            yield Visit(suffix, status)


def make_writable(directory: str, status: os.stat_result) -> None:
    """Nothing can be removed from a read-only directory, such as those of Go's module cache."""
    if status.st_uid == os.geteuid() and ~status.st_mode & stat.S_IRWXU:
        os.chmod(directory, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)


def erasing(top: str) -> Iterator[None]:
    """As much of it as can be."""
    with suppress(OSError):
        for suffix, status, entering in walk(top):
            if entering:
                make_writable(top + suffix, status)
            else:
                (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(top + suffix)
            yield
