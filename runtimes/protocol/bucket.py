"""Calls that move sessions and checkpoints between a node and the bucket. Each is safe to repeat.

An upload is given up when its caller hangs up, and each has a new target. A fetch goes on, and a repeated
request waits for the same one.
"""

from typing import Any
from uuid import UUID

from msgspec import Struct

from runtimes.protocol.messages import Request, SessionRequest
from runtimes.protocol.specs import Origin


class Bucket(Struct, frozen=True):
    name: str
    # Empty, or ending with a slash.
    prefix: str = ""
    endpoint: str | None = None
    region: str | None = None
    # Without them, the node looks where boto3 always does.
    access_key: str | None = None
    secret_key: str | None = None

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> "Bucket":
        """Those of the blobs' storage, which are boto3's."""
        names = ("endpoint_url", "region_name", "aws_access_key_id", "aws_secret_access_key")
        return cls(options["bucket"], options["prefix"], *(options[name] for name in names))


class StateRef(Struct, frozen=True):
    """Where a state lies, and its key. A node keeps neither."""

    bucket: Bucket
    id: UUID
    key: bytes


class Stored(Struct, kw_only=True):
    """An upload that is whole. It counts once a row has committed it."""

    taken_at: float
    # Of its own objects.
    size_bytes: int
    # Every other state in whose objects some of it lies: at most its base, and what that needs.
    needs: list[UUID]
    # Its sandbox ran on, so it is not its session's latest state.
    running: bool = False
    memory: bool = False
    origin: Origin = {}
    root_is_in_memory: bool = False


class StoreSession(SessionRequest[Stored]):
    """One that sleeps, with its snapshot, or the files of one that runs. It never holds up an order."""

    # It is refused unless these are the node's own.
    generation: int
    operation: int
    target: StateRef
    # An earlier state under the same key. What is in that is not sent again.
    base: UUID | None = None


class FetchSession(SessionRequest[None]):
    """Replace whatever the node has of it, unless that is the same state.

    It is refused with `stale_order` if that runs or has had a later order. Afterwards the node counts this
    operation as carried out, so a launch must have a later one.
    """

    generation: int
    operation: int
    source: StateRef
    # False for a snapshot that is spent.
    memory: bool
    # Otherwise only its records, output and screens.
    whole: bool = True


class EvictSession(SessionRequest[None]):
    """Erase the node's copy. It is refused as `FetchSession` is."""

    operation: int


class StoreCheckpoint(Request[Stored]):
    checkpoint: UUID
    target: StateRef
    base: UUID | None = None


class FetchCheckpoint(Request[None]):
    checkpoint: UUID
    source: StateRef
