"""An order as a session's row stores it, and the request that gives it to the node."""

from typing import Literal

from msgspec import Struct, convert, field

from runtimes.protocol.lifecycle import Destroy, Launch, Order, Stop, Suspend
from runtimes.protocol.records import Cause, Notice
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
    runs_on: bool = False


class StoredOrder(Struct):
    kind: Literal["launch", "suspend", "stop", "destroy"]
    arguments: Arguments = field(default_factory=Arguments)
    # The credentials that it has lost since its last resume.
    revoked: list[str] = []
    # If it has spent a state in the bucket: whether the node had that already.
    spent: Literal["", "cached", "fetched"] = ""


def order_of(session: Session) -> StoredOrder:
    return convert(session.order, StoredOrder)


def _notice_for(session: Session) -> Notice | None:
    if session.recovered_to is None:
        return None
    detail = (
        f"Its node was lost, and it went back to its state of {session.recovered_to:%Y-%m-%d %H:%M:%S} UTC. "
        "Whatever it wrote after that is gone from it."
    )
    return Notice(kind="recovered", detail=detail)


def request_for(session: Session) -> Order:
    order, numbers = order_of(session), (session.id, session.generation, session.operation)
    given = order.arguments
    if order.kind == "launch":
        hold_until = session.hold_until.timestamp() if session.hold_until else 0
        quota = storage.quota_for_launch(session)
        seed, files = seeds.order_for(session), spending.files_generation(session)
        return Launch(
            *numbers, session.spec, hold_until, given.without_memory, quota, seed, files, _notice_for(session)
        )
    if order.kind == "suspend":
        return Suspend(
            *numbers, given.memory, given.force, given.if_quiet_seconds, given.detail, given.runs_on
        )
    return Stop(*numbers) if order.kind == "stop" else Destroy(*numbers)
