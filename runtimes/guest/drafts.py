"""Where an upload, or a move between filesystems, is written until it is whole: beside its target.

While it exists, a link to it is kept in the home folder. By that link the next boot finds and erases the
draft of a sandbox that was killed.
"""

import errno
import os
import re
from contextlib import suppress

from runtimes.guest import trees
from runtimes.guest.accounts import ROOT, USER, acting_as
from runtimes.guest.streams import Refused

DRAFT = ".stockade-upload-"
# How its name ends, by which a watch knows what it stands for.
REPLACING, NEW, MOVED = "", "-new", "-moved"
# One flush of a whole large file would stall the session's terminals for seconds.
SYNC_EVERY_BYTES = 16 * 1024 * 1024
_LINK = "-link"
_NAME = re.compile(rf"{re.escape(DRAFT)}[0-9a-f]{{12}}({NEW}|{MOVED})?")


def _link_to(draft: str) -> str:
    return os.path.join(USER.home, os.path.basename(draft) + _LINK)


def reserve(folder: str, kind: str) -> str:
    """A path for one, which must be passed to `erase` in the end."""
    draft = os.path.join(folder, f"{DRAFT}{os.urandom(6).hex()}{kind}")
    # A session that has closed its home folder can still be sent files.
    with suppress(OSError):
        os.symlink(draft, _link_to(draft))
    return draft


def create(folder: str, *, replaces: bool) -> tuple[str, int]:
    """Its path and descriptor."""
    draft = reserve(folder, REPLACING if replaces else NEW)
    try:
        return draft, os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError:
        erase(draft)
        raise


def set_attributes(file: str | int, attributes: dict[str, bytes]) -> None:
    try:
        for name, value in attributes.items():
            os.setxattr(file, name, value)
    except OSError as error:
        unsupported = error.errno == errno.EOPNOTSUPP
        why = "This filesystem has no extended attributes" if unsupported else error.strerror
        raise Refused("no_attributes", f"The sandbox cannot keep this metadata. {why}.") from None


def sync_directory(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def erase(draft: str) -> None:
    """Or only its link, once it has been renamed."""
    for _ in trees.erasing(draft):
        pass
    with suppress(OSError):
        os.unlink(_link_to(draft))


def erase_abandoned() -> None:
    """At boot. Earlier agents made no links, so their drafts are looked for at the top of /output too."""
    for top in (USER.home, "/output"):
        with suppress(OSError), os.scandir(top) as found:
            for entry in found:
                if _NAME.fullmatch(entry.name.removesuffix(_LINK)):
                    _erase_found(entry)


def _erase_found(entry: os.DirEntry[str]) -> None:
    # With its owner's rights, or the user could make a link that has root erase a file.
    with suppress(OSError), acting_as(USER if entry.stat(follow_symlinks=False).st_uid else ROOT):
        draft = os.readlink(entry.path) if entry.is_symlink() else entry.path
        if _NAME.fullmatch(os.path.basename(draft)):
            erase(draft)
