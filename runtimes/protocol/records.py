"""What the node stores about a session, so that a restarted node can go on. Field names are stored keys."""

from pathlib import Path
from typing import Literal, TypedDict
from uuid import UUID

from msgspec import Struct, convert, field, to_builtins

from runtimes.base.durable import read_json, write_json
from runtimes.protocol.specs import Origin, Spec

RECORD = "record.json"
FORMAT = 1

Phase = Literal[
    "starting", "resuming", "running", "suspending", "suspended", "stopping", "quarantined", "ended"
]
# The phases in which a sandbox may exist.
LIVE_PHASES = ("starting", "resuming", "running", "suspending", "stopping", "quarantined")


class Cause(Struct, frozen=True, omit_defaults=True):
    """Why a session's memory is gone, or must go. An empty one is false."""

    reason: str = ""
    detail: str = ""

    def __bool__(self) -> bool:
        return bool(self.reason)


class Launched(Struct, frozen=True):
    """Whether a launch restored the memory and, if not, why."""

    memory: bool = False
    reason: str = ""
    detail: str = ""


class Notice(TypedDict):
    """Something that was lost, for the next command's reply."""

    kind: str
    detail: str


class Holder(TypedDict):
    """A process that blocks a snapshot."""

    pid: int
    command: str
    path: str


class Meter(Struct, frozen=True):
    """What the host has seen of the sandbox of one generation."""

    cpu_seconds: float = 0.0
    # The latest time at which it is known to have existed.
    alive_at: float = 0.0
    # The part of `cpu_seconds` that its present cgroup does not count, since a resize made that anew.
    earlier_cpu_seconds: float = 0.0

    def updated(self, cgroup_seconds: float, alive_at: float) -> "Meter":
        earlier = self.earlier_cpu_seconds
        return Meter(max(self.cpu_seconds, earlier + cgroup_seconds), alive_at, earlier)


class Outcome(Struct, kw_only=True):
    """Where an order left the session, whether or not it succeeded."""

    phase: Phase
    snapshot: bool
    stopped: Cause
    # After a launch that succeeded.
    launched: Launched | None = None
    origin: Origin = {}
    # Why a scheduler has no machine for it yet.
    unplaced: str = ""
    snapshot_error: str = ""
    holders: list[Holder] = []
    # The latest seed that has been applied, and why this order's was not.
    seeded: UUID | None = None
    seed_error: str = ""
    meter: Meter = field(default_factory=Meter)


class Copy(Struct, frozen=True):
    """What the node has of a session whose states go to the bucket."""

    has: Literal["all", "output", "nothing"] = "all"
    # The state in the bucket that it is the same as, until its next launch.
    state: UUID | None = None
    # The generation that its files are from. A later order changes the record's own, and not the files.
    generation: int = 0
    # Whether that state has a snapshot.
    memory: bool = False


class Record(Struct, forbid_unknown_fields=True):
    phase: Phase = "suspended"
    generation: int = 0
    # The latest order, and its outcome once there is one.
    operation: int = 0
    outcome: Outcome | None = None
    spec: Spec | None = None
    origin: Origin = {}
    launched: Launched = field(default_factory=Launched)
    # Why there is no snapshot.
    stopped: Cause = field(default_factory=Cause)
    # Why its snapshot may not be restored, until a launch has dealt with that.
    restart_due: Cause = field(default_factory=Cause)
    # Those that no command has been given yet.
    notices: list[Notice] = []
    # As of the last disconnection. While the sandbox lives, its cgroup keeps the count.
    meter: Meter = field(default_factory=Meter)
    boot_id: str = ""
    hold_until: float = 0.0
    seeded: UUID | None = None
    copy: Copy = field(default_factory=Copy)
    format: int = FORMAT

    @classmethod
    def load(cls, folder: Path) -> "Record":
        """Raises ValueError for one that is damaged, or of a later release."""
        try:
            stored = convert(read_json(folder / RECORD), dict)
        except FileNotFoundError:
            return cls()
        # No spec is stored as {}.
        return convert(stored | {"spec": stored.get("spec") or None}, cls, strict=False)

    def save(self, folder: Path, *, sync: bool = True) -> None:
        folder.mkdir(exist_ok=True)
        stored = to_builtins(self) | ({} if self.spec else {"spec": {}})
        # Or an upgrade could not be rolled back once the new node had adopted its sessions.
        if self.copy == Copy():
            del stored["copy"]
        write_json(folder / RECORD, stored, sync=sync)


def current_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
