"""Replacing text in a file. The node does it with a read and a write, which every agent knows."""

from typing import Literal

from msgspec import Struct

from runtimes.protocol.messages import SessionRequest

MAX_FILE_BYTES = 16 * 1024 * 1024
MAX_REPLACEMENTS = 100_000


class EditOutcome(Struct):
    """Holds none of the file's bytes. Unless it is `edited`, the file is as it was."""

    state: Literal["edited", "no_match", "several_matches", "file_changed"]
    matches: int = 0
    # Of the first match.
    line: int = 0
    size: int = 0


class EditFile(SessionRequest[EditOutcome]):
    path: str
    old: bytes
    new: bytes
    replace_all: bool
