"""Where a name that a sandbox chose may be written on this machine."""

import os
from pathlib import Path

from stockade.cli.common import Failure


def inside(folder: Path, relative: str, *, replacing_link: bool = False) -> Path:
    """A link that is already here would lead the write elsewhere, so none is followed."""
    path = folder
    for part in relative.split("/"):
        path /= part
        if part in ("", ".", "..") or "\0" in part:
            raise Failure(
                f"The sandbox gave the name {relative!r}, which leads outside the folder.", "unsafe_name"
            )
        if path.is_symlink() and not (replacing_link and path == folder / relative):
            raise Failure(f"{path} is a symbolic link, and nothing is written through one.", "unsafe_name")
    return path


def make_link(top: Path, name: str, target: str, destination: str, folders: set[Path]) -> bool:
    """False if it would lead out of `top` here, though within the copy it leads to `destination`.

    `folders` are the copy's, all made by now.
    """
    path = inside(top, name, replacing_link=True)
    # A backslash is a separator on Windows, and also how the API spells a byte that is not UTF-8.
    if {"\\", "\0"} & set(target + destination) or Path(target).drive:
        return False
    if not _climbs_only_from(folders, path.parent, target):
        target = os.path.relpath(top / destination, path.parent)
    # This folder may have had links of its own.
    for reached in (top / destination, path.parent / target):
        if not Path(os.path.realpath(reached)).is_relative_to(os.path.realpath(top)):
            return False
    path.unlink(missing_ok=True)
    path.symlink_to(target)
    return True


def _climbs_only_from(folders: set[Path], place: Path, target: str) -> bool:
    """Any other name may become a link, by a later copy or in another case, and `..` could then lead out."""
    for part in target.split("/"):
        if part == ".." and place not in folders:
            return False
        place = place.parent if part == ".." else place / part
    return True
