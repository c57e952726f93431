"""Turns an entry's name into a path that is safe to make under a folder."""

import re
import unicodedata
from collections.abc import Iterable

from sessions.formats.archives.entries import BadArchive, Limits

MAX_PART_BYTES = 255

_FROM_INSIDE = "Make the archive from inside the folder that holds its files."


def safe_path(name: str, limits: Limits) -> str:
    """Relative, with forward slashes. Empty for the archive's own root."""
    # Before normalising, which takes quadratic time on a long run of accents.
    if len(name) > 4 * limits.path_bytes:
        raise _too_long(name, limits)
    # macOS stores é as two characters, which a script that names the file would not find.
    text = unicodedata.normalize("NFC", name).replace("\\", "/")
    parts = [part for part in text.split("/") if part not in ("", ".")]
    path = "/".join(parts)
    if "\0" in path:
        raise BadArchive("has a NUL character in its name. Rename it.", name)
    if text.startswith("/") or re.match(r"[A-Za-z]:", path):
        raise BadArchive(f"is an absolute path. {_FROM_INSIDE}", name)
    if ".." in parts:
        raise BadArchive(f'has ".." in its path. {_FROM_INSIDE}', name)
    if len(parts) > limits.depth:
        raise BadArchive(f"is more than {limits.depth} levels deep. Move it nearer the top.", name)
    if len(path.encode()) > limits.path_bytes:
        raise _too_long(name, limits)
    if any(len(part.encode()) > MAX_PART_BYTES for part in parts):
        raise BadArchive(f"has a name of more than {MAX_PART_BYTES} bytes. Shorten it.", name)
    return path


def _too_long(name: str, limits: Limits) -> BadArchive:
    return BadArchive(f"has a path of more than {limits.path_bytes:,} bytes. Shorten it.", name)


def is_macos_metadata(path: str) -> bool:
    parts = path.split("/")
    return "__MACOSX" in parts or parts[-1] == ".DS_Store" or parts[-1].startswith("._")


def top_folder(paths: Iterable[str]) -> str | None:
    """The one folder that holds all of the files, if there is one."""
    tops = {path.partition("/")[:2] for path in paths}
    name, slash = tops.pop() if len(tops) == 1 else ("", "")
    return name if slash else None


class PathTree:
    """The paths so far, which must all fit in one file system."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.files: set[str] = set()
        self._folders = {""}

    def has_folder(self, path: str) -> bool:
        return path in self._folders

    def add_folder(self, path: str, entry: str) -> None:
        while path not in self._folders:
            if path in self.files:
                raise BadArchive(
                    "needs a folder where the archive has a file or a link. Rename one of them.", entry
                )
            self._folders.add(path)
            path = path.rpartition("/")[0]
        # Each deep path implies dozens of folders that have no entry to be counted.
        if len(self._folders) - 1 > self._limits.files:
            raise self._too_many("folders", entry)

    def add_file(self, path: str, entry: str) -> None:
        if path in self.files:
            raise BadArchive("is in the archive twice. Remove or rename one of them.", entry)
        if path in self._folders:
            raise BadArchive("is both a file and a folder. Rename one of them.", entry)
        if len(self.files) >= self._limits.files:
            raise self._too_many("files", entry)
        self.add_folder(path.rpartition("/")[0], entry)
        self.files.add(path)

    def _too_many(self, things: str, entry: str) -> BadArchive:
        return BadArchive(
            f"is past the limit of {self._limits.files:,} {things}. Leave some out, or split the archive.",
            entry,
        )
