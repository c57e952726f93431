"""What zip and tar have in common: entries, limits and errors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from runtimes.base.sizes import MIB
from runtimes.terminal.safe_text import label

CHUNK_BYTES = 256 * 1024
SHOWN_NAME_LENGTH = 200

MAKE_AGAIN = "Make the archive again, and upload all of it."


@dataclass(frozen=True)
class Limits:
    files: int = 50_000
    file_bytes: int = 4096 * MIB
    total_bytes: int = 4096 * MIB
    depth: int = 64
    path_bytes: int = 1024
    # Deflate makes about 1030:1 of zeros. Even a log of one repeated line stays under this.
    ratio: int = 500
    any_ratio_up_to_bytes: int = 8 * MIB
    # Enough for `xz -9` and `zstd --long`.
    decompressor_bytes: int = 128 * MIB
    zip_directory_bytes: int = 24 * MIB
    # All pax and long-name headers together.
    tar_header_bytes: int = 64 * MIB

    @property
    def entries(self) -> int:
        """With folders, and the companion that macOS adds to each file."""
        return 3 * self.files


@dataclass
class Entry:
    """What the archive claims, unchecked. `chunks` can be read only until the next entry is asked for."""

    # Bytes that could not be decoded are surrogate escapes.
    name: str
    kind: Literal[
        "file", "folder", "symbolic link", "hard link", "sparse file", "device or other special file"
    ]
    size: int = 0
    chunks: Iterator[bytes] = field(default_factory=lambda: iter(()))
    executable: bool = False
    link_target: str = ""
    guessed_encoding: str | None = None
    # A zip can give an entry two names. Tools that do not know the Unicode one use this.
    legacy_name: str = ""

    @property
    def is_link(self) -> bool:
        return self.kind in ("symbolic link", "hard link")


class BadArchive(Exception):
    """Its text gives the cause and the fix, and is safe to show."""

    def __init__(self, problem: str, entry: str | None = None) -> None:
        super().__init__(f"The archive {problem}" if entry is None else f"{quoted(entry)} {problem}")


class OverLimit(BadArchive):
    """Its headers, or its decompressor, need more than is allowed."""


class UnknownFormat(BadArchive):
    """It is neither a zip nor a tar."""


def decode_name(raw: bytes, encoding: str | None = None) -> str:
    return raw.decode(encoding or "utf-8", "surrogateescape")


def is_utf8(raw: bytes) -> bool:
    return raw.decode(errors="ignore").encode() == raw


def quoted(name: str) -> str:
    half = SHOWN_NAME_LENGTH // 2
    if len(name) > SHOWN_NAME_LENGTH:
        name = f"{name[:half]}…{name[-half:]}"
    return f'"{label(name)}"'


def damaged(entry: str | None = None) -> BadArchive:
    return BadArchive(f"is damaged or cut short. {MAKE_AGAIN}", entry)


def size_text(size: int) -> str:
    return f"{size // MIB:,} MiB" if size % MIB == 0 else f"{size:,} bytes"
