"""An order as a session's row stores it, and the request that gives it to the node."""

from typing import Literal

from msgspec import Struct, convert, field

from runtimes.protocol.lifecycle import Destroy, Launch, Order, Stop, Suspend
from runtimes.protocol.records import Cause
from sessions.capacity import storage
from sessions.lifecycle import seeds
from sessions.models import Session
from sessions.stored import spending


class Arguments(Struct, omit_defaults=True):
    """Those of `Suspend` and `Launch` that the row's other columns do not give."""

    memory: bool = True
    force: bool = False
    if_quiet_seconds: float | None = None
    detail: str = ""
    without_memory: Cause | None = None


class StoredOrder(Struct):
    kind: Literal["launch", "suspend", "stop", "destroy"]
    arguments: Arguments = field(default_factory=Arguments)
    # The credentials that it has lost since its last resume.
    revoked: list[str] = []
    # If it has spent a state in the bucket: whether the node had that already.
    spent: Literal["", "cached", "fetched"] = ""


def order_of(session: Session) -> StoredOrder:
    return convert(session.order, StoredOrder)


def request_for(session: Session) -> Order:
    order, numbers = order_of(session), (session.id, session.generation, session.operation)
    given = order.arguments
    if order.kind == "launch":
        hold_until = session.hold_until.timestamp() if session.hold_until else 0
        quota = storage.quota_for_launch(session)
        seed, files = seeds.order_for(session), spending.files_generation(session)
        return Launch(*numbers, session.spec, hold_until, given.without_memory, quota, seed, files)
    if order.kind == "suspend":
        return Suspend(*numbers, given.memory, given.force, given.if_quiet_seconds, given.detail)
    return Stop(*numbers) if order.kind == "stop" else Destroy(*numbers)
