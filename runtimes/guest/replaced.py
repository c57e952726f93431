"""Replacing and removing files that a process holds, on a gVisor that cannot snapshot a deleted one.

Such a file is moved to a hidden folder on its own mount, and erased once nothing holds it.
"""

import os
import shutil
from collections.abc import Container
from contextlib import suppress

from runtimes.guest import holders
from runtimes.guest.accounts import ROOT, USER, acting_as
from runtimes.guest.loop import loop

ENABLED = "KEEP_REPLACED_FILES" in os.environ
FOLDER = ".stockade-held-"
SWEEP_SECONDS = 20
# A rename cannot leave its mount. The last is on the root filesystem, and open to every user.
_MOUNTS = ("/workspace", "/home/user", "/output", "/var/tmp")
# A link to the name that a file had, for as long as nothing else has that name.
_LINK_SUFFIX = ".was"

_sweep_is_due = False


def held_paths() -> Container[str]:
    """The caller is root."""
    return {hold.path for hold in holders.holds()} if ENABLED else ()


def rename_over(source: str, target: str, held: Container[str]) -> None:
    if os.path.isdir(source) or os.path.isdir(target) or not (slot := _slot_for(target, held)):
        os.rename(source, target)
        return
    os.symlink(real_path(target), slot + _LINK_SUFFIX)
    try:
        os.rename(target, slot)
        os.rename(source, target)
    finally:
        _finish_replacement(slot + _LINK_SUFFIX)


def remove(path: str, held: Container[str], *, is_directory: bool) -> None:
    if (slot := _slot_for(path, held)) and not (is_directory and os.listdir(path)):
        os.rename(path, slot)
    else:
        (os.rmdir if is_directory else os.unlink)(path)


def real_path(path: str) -> str:
    """A link at its end is not followed."""
    folder, name = os.path.split(os.path.normpath(path))
    return os.path.join(os.path.realpath(folder), name)


def _slot_for(path: str, held: Container[str]) -> str | None:
    global _sweep_is_due
    if not held or (path := real_path(path)) not in held or holders.IN_SANDBOX.match(path) or FOLDER in path:
        return None
    top = next((top for top in _MOUNTS if path.startswith(f"{top}/")), _MOUNTS[-1])
    folder = f"{top}/{FOLDER}{os.geteuid()}"
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        if not os.path.lexists(f"{folder}/.gitignore"):
            with open(f"{folder}/.gitignore", "x") as ignored:
                ignored.write("*\n")
    except OSError:
        # On a full disk, the write matters more than the next snapshot.
        return None
    if not _sweep_is_due:
        _sweep_is_due = True
        loop.later(SWEEP_SECONDS, sweep)
    return f"{folder}/{os.urandom(6).hex()}"


def _finish_replacement(link: str) -> None:
    """A replacement that was cut short puts the old file back."""
    if not os.path.lexists(target := os.readlink(link)):
        with suppress(FileNotFoundError):
            os.rename(link.removesuffix(_LINK_SUFFIX), target)
    os.unlink(link)


def sweep() -> None:
    global _sweep_is_due
    _sweep_is_due = False
    for top in _MOUNTS:
        for account in (USER, ROOT):
            folder = f"{top}/{FOLDER}{account.uid}"
            # One that another user made could lead root to move that user's files anywhere.
            with suppress(OSError):
                if os.lstat(folder).st_uid == account.uid:
                    held = held_paths()
                    with acting_as(account):
                        _sweep_is_due |= _empty(folder, held)
    if _sweep_is_due:
        loop.later(SWEEP_SECONDS, sweep)


def _empty(folder: str, held: Container[str]) -> bool:
    """Return whether something in it is still held."""
    for name in os.listdir(folder):
        if name.endswith(_LINK_SUFFIX):
            _finish_replacement(f"{folder}/{name}")
    paths = [f"{folder}/{name}" for name in os.listdir(folder) if name != ".gitignore"]
    if not any(path in held for path in paths):
        shutil.rmtree(folder)
        return False
    for path in paths:
        if path not in held:
            (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)
    return True
