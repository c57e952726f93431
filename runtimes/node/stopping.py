"""Stopping a session's sandbox, and recording what was kept and why."""

import asyncio
import logging
import shutil

from runtimes.base.errors import RuntimeFailure
from runtimes.node import prewarm, seeding
from runtimes.node.session import Session
from runtimes.protocol.records import Cause, current_boot_id

log = logging.getLogger(__name__)


async def stop_sandbox(session: Session, cause: Cause, *, discard: bool = False) -> None:
    """Stop the sandbox, if there is one. What it ran is lost unless a snapshot holds it."""
    await session.disconnect()
    await session.read_final_cpu()
    if discard:
        await asyncio.to_thread(session.snapshot.discard)
    if session.snapshot.valid:
        await session.sync_work()
    elif session.exists and cause != seeding.UNDER_WAY:
        session.mark_work_lost(cause.reason)
    try:
        async with session.disk.stopping(session.id):
            for runtime in session.possible_runtimes:
                await runtime.stop(session.id)
        prewarm.forget(session)
    except RuntimeFailure as error:
        await session.update(phase="quarantined", stopped=Cause("stop_unconfirmed", str(error)))
        return
    await session.update(phase="suspended", stopped=cause)


async def destroy_sandbox(session: Session) -> None:
    await session.disconnect()
    await session.read_final_cpu()
    if session.exists:
        session.mark_work_lost("deleted")
    session.disk.base_clones.drop(session.id)
    try:
        async with session.disk.stopping(session.id):
            for runtime in session.possible_runtimes:
                await runtime.destroy(session.id)
        prewarm.forget(session)
    except RuntimeFailure as error:
        await session.update(phase="quarantined", stopped=Cause("stop_unconfirmed", str(error)))
        return
    # The record stays for a while, so that a late copy of an earlier order cannot bring the session back.
    await session.update(phase="ended", spec=None, stopped=Cause())
    session.unload()
    await asyncio.to_thread(session.snapshot.discard)
    for name in ("commands", "terminals", "input", seeding.STAGING):
        await asyncio.to_thread(shutil.rmtree, session.folder / name, ignore_errors=True)


async def record_crash(session: Session, fault: str | None) -> None:
    """The sandbox has died or cannot be trusted to work. Say why, and keep its files."""
    if session.record.boot_id != current_boot_id() and not session.driver.survives_host_restart:
        reason, detail = "host_restarted", "The host restarted while the session was running."
    elif (seen := await session.runtime.inspect(session.id)).out_of_memory:
        reason, detail = "out_of_memory", f"It went past its {session.spec.limits.memory_mb} MB of memory."
    elif seen.disk_failed:
        reason, detail = "disk_failed", "The host could not write to its volume. Its disk may have been full."
    elif fault:
        reason, detail = "agent_failed", f"The sandbox's agent failed: {fault}."
    else:
        reason, detail = "crashed", "The sandbox stopped unexpectedly."
    log.warning("Session %s: %s", session.id, detail)
    await stop_sandbox(session, Cause(reason, detail), discard=True)
