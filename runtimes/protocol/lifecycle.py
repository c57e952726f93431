"""Calls that start and stop sandboxes, and that report their state."""

from uuid import UUID

from msgspec import Struct

from runtimes.protocol.checkpoints import Seed
from runtimes.protocol.messages import Request, SessionRequest
from runtimes.protocol.node import StorageQuota
from runtimes.protocol.records import Cause, Holder, Notice, Outcome
from runtimes.protocol.specs import Limits, Spec


class Order(SessionRequest[Outcome]):
    """Safe to repeat: the same operation gets the same outcome, and an older one is refused."""

    generation: int
    operation: int


class Launch(Order):
    spec: Spec
    hold_until: float = 0
    # Why its snapshot may not be restored.
    without_memory: Cause | None = None
    storage: StorageQuota | None = None
    # A sandbox that runs is stopped first. `Outcome.seeded` tells whether it has been applied.
    seed: Seed | None = None
    # The node must have the session's files as of this generation or a later one. Otherwise it refuses with
    # `not_on_node`, and the order counts as never given. It is 0 for a session that has no files yet.
    files_generation: int = 0
    # For the next command.
    notice: Notice | None = None


class Suspend(Order):
    memory: bool = True
    # End whatever blocks a snapshot and, failing that, give up the memory.
    force: bool = False
    if_quiet_seconds: float | None = None
    # Why the memory is discarded, if not on request.
    detail: str = ""
    # If it cannot be saved it goes on, rather than stay frozen until it is used.
    runs_on: bool = False


class Stop(Order):
    """For a sandbox that is in quarantine or that nobody owns. Its files stay, as does a valid snapshot."""


class Destroy(Order):
    """Stop it and erase its files. It interrupts an earlier order."""


class Running(Struct, kw_only=True):
    """What is known only of a sandbox that runs."""

    awake_because: list[str]
    quiet_seconds: float
    frozen: bool
    leased: bool
    # Its unfinished commands and terminals.
    programs: list[UUID]
    memory_bytes: int


class Status(Struct, kw_only=True):
    outcome: Outcome
    generation: int
    operation: int
    # An order, a copy or a backup holds its lock.
    busy: bool
    root_is_in_memory: bool
    has_input: bool
    running: Running | None = None


class GetStatuses(Request[dict[UUID, Status]]):
    """Never wakes or thaws. With `settled` it waits out whatever is starting or stopping each sandbox."""

    sessions: list[UUID]
    settled: bool = False


class HoldAwake(SessionRequest[None]):
    until: float


class Resized(Struct):
    # The latest that the node has been given.
    revision: int
    # Those in force. If they are not those asked for, `error` says why.
    limits: Limits
    error: str = ""
    holders: list[Holder] = []


class Resize(SessionRequest[Resized]):
    """Change a running sandbox, keeping its processes. A repeated or older revision changes nothing."""

    generation: int
    revision: int
    limits: Limits
    env: dict[str, str]


class KeepRunning(SessionRequest[None]):
    """Thaw it, or fail with `not_running`."""


class GetNotices(SessionRequest[list[Notice]]):
    """Those that no command has been given yet. They stay pending."""


class BootSpare(SessionRequest[None]):
    spec: Spec


class EraseSpare(SessionRequest[None]):
    """Unless it has become a session."""


class ListSpares(Request[list[UUID]]):
    pass


class ExpectWake(SessionRequest[None]):
    """Answers at once, and creates the empty sandbox in the background."""


class PackSnapshot(SessionRequest[None]):
    """Compress it."""
