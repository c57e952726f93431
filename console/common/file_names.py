"""Names for downloaded files that are safe, and distinct, on Linux, macOS and Windows."""

import itertools
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

from runtimes.terminal.safe_text import label

# The file in a zip that says which file is which. No artifact is given this name.
RENAMED_LIST = "RENAMED-BY-STOCKADE.txt"
MAX_NAME_BYTES = 255

# A backslash or a drive's colon would lead a Windows unzip out of its folder. It drops final dots and spaces.
_UNSAFE = re.compile(r'[\\:*?"<>|]|[. ]\Z')
_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|\Z)", re.I)


def safe_name(name: str) -> str:
    safe = _UNSAFE.sub("_", label(name))
    return f"_{safe}" if _DEVICE.match(safe) else safe


def _folded(name: str) -> str:
    """Equal for names that some file system takes for one."""
    name = unicodedata.normalize("NFD", name).rstrip(". ").upper().casefold()
    return unicodedata.normalize("NFD", re.sub("[\u200c\u200d]", "", name))


def _numbered(name: str, number: int) -> str:
    """The number goes before the extension, so that the file still opens."""
    stem, extension = posixpath.splitext(name)
    if len(extension) > 20:
        stem, extension = name, ""
    ending = (f" ({number})" if number > 1 else "") + extension
    return stem.encode()[: MAX_NAME_BYTES - len(ending.encode())].decode(errors="ignore") + ending


def _distinct(entries: list[str], reserved: tuple[str, ...]) -> dict[str, str]:
    """Names for the entries of one folder. Those that can keep their own get them first."""
    wanted = {entry: _numbered(safe_name(entry.removesuffix("/")), 1) for entry in entries}
    names, taken = {}, set(map(_folded, reserved))
    for entry in sorted(entries, key=lambda entry: (wanted[entry] != entry.removesuffix("/"), entry)):
        if _folded(wanted[entry]) not in taken:
            names[entry] = wanted[entry]
            taken.add(_folded(wanted[entry]))
    # Each count goes on where it stopped, or thousands of names that collide would take quadratic time.
    # Names that start alike share one, since long names are cut.
    numbers: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
    for entry in sorted(wanted.keys() - names.keys()):
        candidates = (_numbered(wanted[entry], number) for number in numbers[_folded(wanted[entry])[:32]])
        names[entry] = next(name for name in candidates if _folded(name) not in taken)
        taken.add(_folded(names[entry]))
    return names


def zip_names(paths: list[str], reserved: tuple[str, ...] = (RENAMED_LIST,)) -> dict[str, str]:
    """A name for each path, such that no file or folder takes the place of another."""
    # A folder's entry ends in a slash: one version of a path may be a file, and a later one a folder.
    below: defaultdict[str, list[str]] = defaultdict(list)
    for path in paths:
        first, slash, rest = path.partition("/")
        below[first + slash].append(rest)
    names: dict[str, str] = {}
    for entry, name in _distinct(list(below), reserved).items():
        if entry.endswith("/"):
            names |= {entry + path: f"{name}/{inner}" for path, inner in zip_names(below[entry], ()).items()}
        else:
            names[entry] = name
    return names
