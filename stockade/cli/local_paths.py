"""Where a name that a sandbox chose may be written on this machine."""

from pathlib import Path

from stockade.cli.common import Failure


def inside(folder: Path, relative: str) -> Path:
    """A link that is already here would lead the write elsewhere, so none is followed."""
    path = folder
    for part in relative.split("/"):
        path /= part
        if part in ("", ".", "..") or "\0" in part:
            raise Failure(
                f"The sandbox gave the name {relative!r}, which leads outside the folder.", "unsafe_name"
            )
        if path.is_symlink():
            raise Failure(f"{path} is a symbolic link, and nothing is written through one.", "unsafe_name")
    return path
