"""Which files differ between a checkpoint and its session."""

from typing import Literal
from uuid import UUID

from msgspec import Struct

from runtimes.protocol.files import EntryType
from runtimes.protocol.messages import SessionRequest

MAX_CHANGES = 1000
# For the search, and for its turn on the node.
SEARCH_SECONDS, WAIT_SECONDS = 20, 60

ChangeKind = Literal["added", "changed", "removed"]
Cut = Literal["too_many", "too_slow", "too_deep"]


class FileChange(Struct):
    path: str
    encoded_path: str
    change: ChangeKind
    type: EntryType
    # Of a file or a symbolic link, now and in the checkpoint.
    size: int | None
    previous_size: int | None


class Comparison(Struct):
    items: list[FileChange]
    # Why `items` may not be all.
    cut: Cut | None = None


class CompareCheckpoint(SessionRequest[Comparison]):
    """It wakes nothing. The node runs one at a time for each `tenant`."""

    checkpoint: UUID
    tenant: int
