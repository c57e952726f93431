"""Calls about the servers in a sandbox."""

import asyncio
import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from runtimes.base.errors import RuntimeFailure
from runtimes.base.waiting import first_of
from runtimes.channel.frames import ProtocolError
from runtimes.drivers.link import Link
from runtimes.drivers.streams import Transfer, interrupted
from runtimes.node import guest_programs
from runtimes.node.activity import Activity
from runtimes.node.calls.dispatch import Context, handles_in_session
from runtimes.node.session import Session
from runtimes.protocol.errors import NodeError
from runtimes.protocol.ports import HEARTBEAT_BYTES, Listener, ListPorts, OpenPort

# A scan starts a process in the sandbox. The longer that has been quiet, the longer the last one serves.
MIN_SCAN_INTERVAL_SECONDS, MAX_SCAN_AGE_SECONDS = 0.5, 10
# Or a link's visitors could use up the streams that commands need.
MAX_PREVIEW_CONNECTIONS = 320


@dataclass
class _Scan:
    found: list[Listener] = field(default_factory=list)
    began: float = float("-inf")
    ended: float = float("-inf")
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


# Each start has a new Activity, so nothing is remembered across a rollback.
_scans: WeakKeyDictionary[Activity, _Scan] = WeakKeyDictionary()
_preview_connections: WeakKeyDictionary[Link, int] = WeakKeyDictionary()


@handles_in_session(ListPorts)
async def list_ports(context: Context, session: Session, request: ListPorts) -> list[Listener]:
    if not (activity := session.activity):
        return []
    scan = _scans.setdefault(activity, _Scan())
    oldest = time.monotonic() - min(activity.quiet_seconds / 2, MAX_SCAN_AGE_SECONDS)
    async with scan.lock:
        if scan.began < oldest:
            await asyncio.sleep(max(0, scan.ended + MIN_SCAN_INTERVAL_SECONDS - time.monotonic()))
            await _scan_again(session, activity, scan)
        return scan.found


async def _scan_again(session: Session, activity: Activity, scan: _Scan) -> None:
    async with activity.uncounted():
        # It must stay frozen, or a snapshot is being taken.
        if activity.frozen or session.lock.locked() or not session.awake:
            return
        began = time.monotonic()
        try:
            scan.found, scan.began = await guest_programs.find_listeners(session), began
        except (RuntimeFailure, ProtocolError) as error:
            if session.activity is activity and not session.lock.locked():
                raise NodeError("guest_error", f"Its ports could not be listed: {error}") from None
        finally:
            scan.ended = time.monotonic()


@handles_in_session(OpenPort)
async def open_port(context: Context, session: Session, request: OpenPort) -> None:
    began, seconds = time.monotonic(), request.active_seconds
    is_preview, background = seconds is not None, request.background or seconds == 0

    async def count(data: bytes) -> None:
        is_heartbeat = background and len(data) <= HEARTBEAT_BYTES
        if not is_heartbeat and (seconds is None or time.monotonic() - began < seconds):
            session.touch("network")
        elif session.activity:
            await session.activity.thaw()

    async def outward() -> None:
        while data := await transfer.read():
            await count(data)
            await peer.send(data)

    async def inward() -> None:
        while True:
            await count(data := await peer.receive())
            # Once the server has hung up, what it sent last must still get out.
            if transfer.attached:
                await transfer.write(data, None)

    link, transfer = await session.use(background=background), Transfer()
    if _preview_connections.setdefault(link, 0) >= MAX_PREVIEW_CONNECTIONS and is_preview:
        raise NodeError("too_many_streams", f"Its previews may have {MAX_PREVIEW_CONNECTIONS} connections.")
    link.open(transfer, {"type": "port", "port": request.port})
    _preview_connections[link] += is_preview
    try:
        await transfer.started()
        if transfer.opening is None:
            raise interrupted()
        peer = await context.accept(request, None)
        await first_of(outward(), inward())
    except ProtocolError as error:
        raise NodeError("guest_error", f"The sandbox's agent sent {error}.") from None
    finally:
        _preview_connections[link] -= is_preview
        transfer.release()
