"""Calls about files.

A request with a tag of its own is passed on to the agent, so old agents fix that tag and its fields' names.
"""

from datetime import datetime
from typing import Literal, Never, TypedDict
from uuid import UUID

from msgspec import Struct

from runtimes.base.importer import Budget
from runtimes.protocol.messages import Reply, SessionRequest, StreamRequest

EntryType = Literal["file", "directory", "symlink", "other"]
ChangeType = Literal["create", "write", "remove", "rename", "chmod"]


class Entry(Struct, kw_only=True):
    # `name` and `path` are as `file_names.readable` gives them.
    name: str
    path: str
    encoded_path: str
    type: EntryType
    size: int
    mode: int
    uid: int
    gid: int
    modified_at: datetime
    target: str | None
    target_type: EntryType | None
    attributes: dict[str, str]
    # Of what a link leads to in the end. None if that is missing, or the agent is old.
    resolved_path: str | None = None
    resolved_mode: int | None = None


class PathRequest(SessionRequest[Reply], kw_only=True):
    path: str
    user: str = "user"
    # The prefix of the extended attributes that each `Entry` is to have.
    attributes: str = ""


class Stat(PathRequest[Entry], tag="stat", kw_only=True):
    follow: bool = False


class MakeDirectory(PathRequest[Entry], tag="make_directory"):
    pass


class Move(PathRequest[Entry], tag="move", kw_only=True):
    source: str


class Remove(PathRequest[None], tag="remove", kw_only=True):
    recursive: bool


class DirectoryPage(Struct):
    entries: list[Entry]
    next: str | None


class ListDirectory(PathRequest[DirectoryPage], tag="list_directory", kw_only=True):
    after: str
    limit: int


class StartWatch(PathRequest[None], tag="start_watch", kw_only=True):
    watch: str
    recursive: bool
    # Whether each change comes with its entry.
    entries: bool


class Change(Struct):
    name: str
    type: ChangeType
    entry: Entry | None


class ReadWatch(SessionRequest[list[Change]], tag="read_watch"):
    """The changes since the last call."""

    watch: str
    wait_seconds: float = 0


class StopWatch(SessionRequest[None], tag="stop_watch"):
    watch: str


class ReadFile(StreamRequest[int, Never, bytes | None], tag="read_file"):
    """Opens with the file's size."""

    session: UUID
    path: str
    user: str = "user"
    offset: int = 0
    length: int | None = None


class Written(Struct):
    path: str
    size: int
    sha256: str


class WriteFile(StreamRequest[None, bytes | None, Written], tag="write_file"):
    """Without the closing None, nothing is replaced."""

    session: UUID
    path: str
    user: str = "user"
    executable: bool | None = None
    attributes: dict[str, str] = {}


class FileHeader(Struct):
    """The file's bytes follow it."""

    path: str
    size: int
    executable: bool
    # In /input only. With a `target` it is a symbolic link, and `folder` is made so that it does not dangle.
    target: str = ""
    folder: str = ""


class StoreInput(StreamRequest[bool, FileHeader | bytes | None, None]):
    """Fills /input before the first start. Opens with whether that is still needed."""

    session: UUID


class Skipped(TypedDict):
    path: str
    reason: str


class CopySummary(Struct):
    skipped: list[Skipped]
    skipped_count: int
    # The session's, when the copy was taken. A copy from an earlier release does not say.
    generation: int | None = None
    size: int = 0


class CopyOutput(SessionRequest[CopySummary]):
    """Take a stable copy of /output. Safe to repeat."""

    publication: UUID
    paths: list[str] | None
    budget: Budget


class ReadCopy(StreamRequest[None, Never, FileHeader | bytes | None]):
    session: UUID
    publication: UUID


class DropCopies(SessionRequest[None]):
    publications: list[UUID]
