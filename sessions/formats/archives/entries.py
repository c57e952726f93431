"""What the formats have in common: their entries, the limits, and the one refusal."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from runtimes.terminal.safe_text import label

MIB = 1024 * 1024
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

    @property
    def entries(self) -> int:
        """With folders, and the companion that macOS adds to each file."""
        return 3 * self.files


@dataclass(frozen=True)
class Entry:
    """As the archive tells it: the name is not yet known to be safe."""

    name: str
    kind: Literal["file", "folder", "symbolic link", "hard link", "device or other special file"]
    executable: bool
    chunks: Iterator[bytes]


class BadArchive(Exception):
    """Its text gives the cause and the fix, and is safe to show."""

    def __init__(self, problem: str, entry: str | None = None) -> None:
        super().__init__(f"The archive {problem}" if entry is None else f"{quoted(entry)} {problem}")


def quoted(name: str) -> str:
    half = SHOWN_NAME_LENGTH // 2
    if len(name) > SHOWN_NAME_LENGTH:
        name = f"{name[:half]}…{name[-half:]}"
    return f'"{label(name)}"'


def damaged(entry: str | None = None) -> BadArchive:
    return BadArchive(f"is damaged or cut short. {MAKE_AGAIN}", entry)


def amount(size: int) -> str:
    return f"{size // MIB:,} MiB" if size % MIB == 0 else f"{size:,} bytes"
