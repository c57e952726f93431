"""The file that an upload is written to, beside its target, until it is whole.

While it exists, a link to it is kept in the home folder. By that link the next boot finds and erases the
draft of a sandbox that was killed.
"""

import os
import re
from contextlib import suppress

from runtimes.guest.accounts import ROOT, USER, acting_as

DRAFT, NEW = ".stockade-upload-", "-new"
_LINK = "-link"
_NAME = re.compile(rf"{re.escape(DRAFT)}[0-9a-f]{{12}}({NEW})?")


def _link_to(draft: str) -> str:
    return os.path.join(USER.home, os.path.basename(draft) + _LINK)


def create(folder: str, *, replaces: bool) -> tuple[str, int]:
    """Its path and descriptor."""
    draft = os.path.join(folder, f"{DRAFT}{os.urandom(6).hex()}{'' if replaces else NEW}")
    # A session that has closed its home folder can still be sent files.
    with suppress(OSError):
        os.symlink(draft, _link_to(draft))
    try:
        return draft, os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError:
        erase(draft)
        raise


def erase(draft: str) -> None:
    """Or only its link, once it has been renamed."""
    for path in (draft, _link_to(draft)):
        with suppress(OSError):
            os.unlink(path)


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
