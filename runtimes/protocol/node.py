"""Calls about the node as a whole: its process, its host, and what it stores."""

from uuid import UUID

from msgspec import Struct

from runtimes.protocol.images import ImageBuildStatus
from runtimes.protocol.messages import Message, Request, SessionRequest, StreamRequest
from runtimes.protocol.specs import BuildInfo, Capabilities, Options


class ProcessInfo(Struct):
    name: str
    # Made once for each data folder.
    disk_id: str
    # New each time that the node starts.
    run: str
    # For leases that are read from the database after this reply: a number above all before, and its time.
    revision: int
    clock: float
    drivers: list[str]
    under_systemd: bool
    # The identity of the one that its data folder belongs to. Empty until it has joined one.
    installation: str
    # `stockade drain` has been run since it started.
    leaving: bool


class GetProcessInfo(Request[ProcessInfo]):
    pass


class JoinInstallation(Request[None]):
    """Only the first counts."""

    identity: UUID


class OnlyFor(Request[object]):
    """It goes ahead of another request, which only that node answers. Addresses are used again."""

    disk_id: str
    name: str | None


class Exit(Request[None]):
    """As on SIGTERM, with the sandboxes left running."""


class Host(Struct):
    cores: int
    memory_mb: int
    disk_mb: int
    disk_free_mb: int
    cpu_features: list[str]


class GetHost(Request[Host]):
    pass


class DiskState(Struct):
    # Something has taken the room that is kept for the database.
    full: bool
    # How many tenants with a running session can write no more, because of what the disk has left.
    refused_tenants: int


class GetDiskState(Request[DiskState]):
    pass


class StorageQuota(Struct):
    tenant: str
    quota_bytes: int
    stored_bytes: int
    # The part of that which is not on the node's disk.
    bucket_bytes: int
    # What `stored_bytes` counts for the volume of each session that may be running.
    volume_bytes: dict[UUID, int]


class SetStorageQuotas(Request[None]):
    quotas: list[StorageQuota]


class ImageInfo(Struct):
    name: str
    digest: str
    size_bytes: int


class Catalog(Struct):
    # What each runtime class can do, or why it is unavailable.
    classes: dict[str, Capabilities | str]
    # By driver, with the current one first.
    builds: dict[str, list[BuildInfo]]
    images: list[ImageInfo]
    # The images that are built on first use, and have not been.
    unbuilt: dict[str, ImageBuildStatus]


class GetCatalog(Request[Catalog]):
    # Each runtime class's driver and options.
    classes: dict[str, tuple[str, Options]]


class ListLiveSessions(Request[list[UUID]]):
    """Those that may have a sandbox."""


class ListStoredSessions(Request[list[UUID]]):
    """Those that have a volume."""


class Sizes(Struct):
    volume_bytes: int
    snapshot_bytes: int
    output_bytes: int


class GetSizes(Request[dict[UUID, Sizes]]):
    sessions: list[UUID]


class GetSamples(SessionRequest[list[tuple[float, float, int]]]):
    """Since it last woke: times, each with the CPU seconds used so far and the memory in bytes."""


class ForgetEnded(Request[None]):
    """Erase the records of sessions that ended more than a day ago."""


class CollectStore(Request[None]):
    # The digests that the database's sessions name.
    in_use: list[str] | None = None


class HoldSessions(Message):
    sessions: list[str]


class Held(Message):
    # Why each of these could not be saved.
    without_memory: dict[str, str]


class NextSession(Message):
    """Release the last one."""


class CopyNow(Message):
    session: str


class HoldForBackup(StreamRequest[None, HoldSessions | NextSession, Held | CopyNow | None]):
    """Each `HoldSessions` gets a `Held`. Then each `NextSession` gets a `CopyNow`, or None after the last.

    Whatever is still held is released when the caller hangs up.
    """

    force: bool
