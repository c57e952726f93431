"""Calls about checkpoints. `Launch.seed` starts a session from one."""

from uuid import UUID

from msgspec import Struct

from runtimes.protocol.messages import Message, Request, SessionRequest
from runtimes.protocol.records import Holder, Notice
from runtimes.protocol.specs import Origin, Spec


class Taken(Message, kw_only=True):
    """It is also the checkpoint's manifest, so field names are stored keys."""

    session: UUID
    generation: int
    memory: bool
    # What it stores beside its volume, which at first shares every block with its session's.
    size_bytes: int
    paused_ms: int
    spec: Spec
    origin: Origin
    # Those that are running in its memory.
    commands: list[UUID]
    terminals: list[UUID]
    notices: list[Notice] = []
    format: int = 1


class NotTaken(Message):
    """Nothing was stored, and the session goes on."""

    cause: str
    holders: list[Holder] = []


class TakeCheckpoint(SessionRequest[Taken | NotTaken]):
    """Safe to repeat, and never wakes the session.

    It has files only, even with `memory`, if its class cannot copy memory or it sleeps without a snapshot.
    """

    checkpoint: UUID
    memory: bool = True


class EraseCheckpoint(Request[None]):
    """Safe to repeat. Sessions that began from it are unharmed."""

    checkpoint: UUID


class ListCheckpoints(Request[list[UUID]]):
    """Those that are whole."""


class HasCheckpoint(Request[bool]):
    """Whether it is whole. If it is being taken, this waits for the outcome."""

    checkpoint: UUID


class Sharing(Struct):
    # The part of each one's `Sizes` that an earlier session in the request has too.
    repeated_bytes: dict[UUID, int]
    # What each one stores that none of the sessions has, nor an earlier checkpoint in the request.
    checkpoint_bytes: dict[UUID, int]


class MeasureSharing(Request[Sharing]):
    """For one tenant, so that it is charged once for each block."""

    sessions: list[UUID]
    checkpoints: list[UUID]


class Seed(Struct):
    """Replaces a session's files, memory and running programs with a checkpoint's."""

    # New for each copy and each rollback. A seed is applied once, however many orders carry it.
    id: UUID
    checkpoint: UUID
    # The session's id for each of the checkpoint's commands and terminals. One left out keeps its id.
    programs: dict[UUID, UUID] = {}
