"""Giving a running sandbox new limits and variables."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from runtimes.base.errors import RuntimeFailure
from runtimes.base.sizes import MIB
from runtimes.drivers import changes_needing
from runtimes.drivers.link import Link
from runtimes.drivers.streams import Transfer
from runtimes.node import orders
from runtimes.node.calls.dispatch import Context, handles_in_session
from runtimes.node.disk_guard import HELD
from runtimes.node.new_limits import why_restart
from runtimes.node.session import Session
from runtimes.node.snapshotting import Failure
from runtimes.protocol.errors import NodeError
from runtimes.protocol.lifecycle import Resize, Resized
from runtimes.protocol.specs import Spec


def _not_running() -> NodeError:
    return NodeError("not_running", "The session is not running.")


@handles_in_session(Resize)
async def resize(context: Context, session: Session, request: Resize) -> Resized:
    async with session.lock:
        if not session.link or request.generation != session.record.generation:
            raise _not_running()
        if session.resized is None or request.revision > session.resized.revision:
            await session.update(spec=replace(session.spec, env=request.env))
            failure = await _set_limits(session, replace(session.spec, limits=request.limits))
            session.resized = Resized(request.revision, session.spec.limits)
            if failure:
                session.resized.error, session.resized.holders = str(failure), failure.holders
        return structs.replace(session.resized, limits=session.spec.limits)


async def _set_limits(session: Session, spec: Spec) -> Failure | None:
    """After a failure, it has the limits that it had."""
    before, link, activity = session.spec, session.link, session.activity
    if spec == before:
        return None
    # Each way lets its guest run.
    if not (session.awake and link and activity):
        raise _not_running()
    if session.disk.holds(session.id):
        raise NodeError("host_disk_full", HELD)
    if why_restart(session, spec.limits):
        return Failure("It could not be restarted without losing what it has installed.", [])
    session.unpark()
    await activity.thaw()
    if changes_needing("restore", before, spec.limits):
        return await _save_and_restore(session, link, spec)
    try:
        await session.runtime.resize(session.id, spec)
    except RuntimeFailure as error:
        return Failure(str(error), [])
    await session.update(spec=spec)
    if spec.limits.memory_mb != before.limits.memory_mb:
        await _tell_agent(session, link)
    return None


async def _save_and_restore(session: Session, link: Link, spec: Spec) -> Failure | None:
    """A node that is killed in between leaves it suspended, and its next launch has the new limits."""
    if failure := await orders.save_and_stop(session, link, end_holders=False):
        return failure
    record = session.record
    if session.snapshot.valid:
        record.meter = structs.replace(record.meter, earlier_cpu_seconds=record.meter.cpu_seconds)
        await orders.launch(session, spec, record.hold_until)
        await session.update(phase=record.phase)
    if not session.link:
        raise _not_running()
    return None


async def _tell_agent(session: Session, link: Link) -> None:
    """Or it would go on killing processes at the old limit."""
    asking = Transfer()
    try:
        link.open(asking, {"type": "set_memory", "memory_bytes": session.spec.limits.memory_mb * MIB})
        # A slow agent still reads it, before any later command.
        with suppress(TimeoutError):
            await asyncio.wait_for(asking.result(), session.settings.agent_seconds)
    except NodeError:
        # An agent from an old snapshot learns its limit only from the handshake.
        await orders.reconnect(session)
    finally:
        asking.release()
