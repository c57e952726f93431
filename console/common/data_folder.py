"""The data folder, and the small files in it through which the commands find each other."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtimes.backup import UNFINISHED_RESTORE
from runtimes.base.durable import read_json, write_json
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError

ADDRESS_VARIABLES = ("STOCKADE_HOST", "STOCKADE_PORT", "STOCKADE_PUBLIC_URL")


def create(layout: Layout) -> os.stat_result:
    if os.path.exists(layout.data / UNFINISHED_RESTORE):
        raise SetupError(
            f"A restore into {layout.data} has not finished. "
            "Wait for it or, if it was interrupted, unmount what is in it, empty it and restore again."
        )
    try:
        layout.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        return layout.data.stat()
    except OSError as error:
        raise SetupError(
            f"Cannot use {layout.data} as the data folder: {error.strerror}. Set STOCKADE_DATA to another."
        ) from error


def claim(layout: Layout) -> None:
    """Make the folder, closed to other users, and check that it is this user's."""
    status = create(layout)
    if status.st_mode & stat.S_ISVTX:
        raise SetupError(f"{layout.data} is shared by all users. Set STOCKADE_DATA to a folder of its own.")
    # Even root is refused: its database files would lock the folder's owner out.
    if status.st_uid != os.geteuid():
        raise SetupError(
            f"{layout.data} belongs to the user with id {status.st_uid}. "
            "Run this as that user, or set STOCKADE_DATA to another folder."
        )
    if stat.S_IMODE(status.st_mode) != 0o700:
        layout.data.chmod(0o700)


def take_lock(layout: Layout, name: str, *, shared: bool = False, wait: bool = False) -> int | None:
    """Return a descriptor that holds the lock until it is closed, or None if another process has it."""
    # Read-only and readable by all, because root's node and the folder's owner use the same files.
    descriptor = os.open(layout.data / f"{name}.lock", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_locked(layout: Layout, name: str) -> bool:
    descriptor = take_lock(layout, name)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None


@contextmanager
def exclusive_lock(layout: Layout, name: str) -> Iterator[None]:
    descriptor = take_lock(layout, name, wait=True)
    assert descriptor is not None
    try:
        yield
    finally:
        os.close(descriptor)


def mark_ready(layout: Layout, name: str) -> None:
    _pid_file(layout, name).write_text(str(os.getpid()))


def is_ready(layout: Layout, name: str, pid: int | None) -> bool:
    try:
        return _pid_file(layout, name).read_text() == str(pid)
    except FileNotFoundError:
        return False


def _pid_file(layout: Layout, name: str) -> Path:
    return layout.data / f"{name}.pid"


def set_address(host: str, port: int) -> None:
    """Django's settings derive the public address from these, so this must come before they load."""
    os.environ.update(STOCKADE_HOST=host, STOCKADE_PORT=str(port))


def save_address(layout: Layout) -> None:
    address = {name: os.environ[name] for name in ADDRESS_VARIABLES if os.environ.get(name)}
    with exclusive_lock(layout, "setup"):
        write_json(layout.data / "address.json", address, sync=False)


def load_address(layout: Layout) -> None:
    """Use the address that web last listened on. STOCKADE_PUBLIC_URL takes precedence."""
    try:
        address = read_json(layout.data / "address.json")
    except (FileNotFoundError, ValueError):
        return
    if not os.environ.get("STOCKADE_PUBLIC_URL"):
        os.environ.update({name: address[name] for name in ADDRESS_VARIABLES if name in address})
