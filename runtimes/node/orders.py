"""Launching, suspending and destroying a session's sandbox, and picking up after a crash.

An order is safe to repeat: the same operation gets the same answer, and an older one is refused.
"""

import asyncio
import logging
import shutil
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

from runtimes.base.errors import OriginGone, RuntimeFailure, Unplaced
from runtimes.base.waiting import in_background
from runtimes.drivers.link import Link
from runtimes.drivers.streams import guest_text
from runtimes.node import guest_programs, order_runner, prewarm, snapshotting
from runtimes.node.session import AgentFailed, Session
from runtimes.protocol.records import current_boot_id
from runtimes.protocol.specs import Spec
from runtimes.protocol.wire import Fields
from runtimes.storage.snapshots import Damaged

log = logging.getLogger(__name__)


class RestoreFailed(Exception):
    """The snapshot is spent, and did not give a working sandbox."""


class NoLease(Exception):
    """No guest instruction may run."""


_STARTED_AFRESH = (
    "The session started again from its files. Its processes, its shells' state and /tmp are gone."
)
_WHY_NO_MEMORY = {Damaged: "snapshot_damaged", OriginGone: "runtime_gone", RestoreFailed: "restore_failed"}


async def carry_out(session: Session, generation: int, operation: int, work: order_runner.Work) -> Fields:
    async with session.lock:
        record = session.record
        if generation < record.generation or operation < max(record.operation, session.orders.first_wanted):
            raise order_runner.stale()
        if operation > record.operation or record.outcome is None:
            vars(record).update(generation=generation, operation=operation, outcome=None)
            answer = await session.orders.run(operation, work)
            await session.update(outcome=standing(session) | answer)
        return dict(record.outcome or {})


def standing(session: Session) -> Fields:
    """Where the session is now. Every order's answer has this, whether or not the order succeeded."""
    record = session.record
    return {"phase": record.phase, "snapshot": session.snapshot.valid, "stopped": record.stopped}


async def launch(
    session: Session, spec: Fields, hold_until: float, without_memory: Fields | None = None
) -> Fields:
    """`without_memory` says why a snapshot may not be restored."""
    record = session.record
    if record.phase not in ("suspended", "running"):
        return {}
    if not session.link:
        try:
            session.runtime_named(Spec.from_json(spec).driver)
        except RuntimeFailure as error:
            await session.update(stopped={"reason": "start_failed", "detail": str(error)})
            return {}
        try:
            record.restart_due = without_memory or record.restart_due
            if record.restart_due and session.snapshot.valid:
                if session.root_is_in_memory:
                    await _wake_to_rescue_root(session)
                await _put_away(session, **record.restart_due, discard=True)
            record.restart_due = {}
            phase = "resuming" if session.exists else "starting"
            await session.update(
                required=True, phase=phase, spec=spec, hold_until=hold_until, boot_id=current_boot_id()
            )
            session.input_folder.mkdir(exist_ok=True)
            async with session.turn_to_launch():
                await _restore_or_boot(session, Spec.from_json(spec))
        except NoLease:
            await _put_away(session, "start_failed", "It has no lease, so it is not authorised to run.")
            return {}
        except Unplaced as why:
            await session.update(phase="suspended")
            return {"unplaced": str(why)}
        except (RuntimeFailure, OSError) as error:
            await _put_away(session, "start_failed", guest_text(error))
            return {}
        # Stored with the outcome, a moment later. A crash before that finds it alive, and adopts it.
        vars(record).update(phase="running", stopped={})
    return {"launched": record.launched, "origin": record.origin}


async def _wake_to_rescue_root(session: Session) -> None:
    await session.update(required=True, phase="resuming", boot_id=current_boot_id())
    try:
        await _restore(session, session.spec)
    except (Damaged, OriginGone, RestoreFailed):
        # Nothing is left to rescue.
        return
    if (failure := await _rescue_root(session)) and session.link:
        # Its snapshot is spent, and was the only copy.
        with suppress(snapshotting.SandboxLost):
            await snapshotting.save(session, session.link, end_holders=True)
        raise RuntimeFailure(failure)


async def _restore_or_boot(session: Session, spec: Spec) -> None:
    # First, so that the snapshot is still there when the image is back.
    session.require_image(spec)
    why = session.record.stopped
    if session.snapshot.valid:
        try:
            await _restore(session, spec)
            return
        except (Damaged, OriginGone, RestoreFailed) as error:
            why = {"reason": _WHY_NO_MEMORY[type(error)], "detail": guest_text(error)}
            await session.runtime.stop(session.id)
    await asyncio.to_thread(session.snapshot.discard)
    session.lose_work(why.get("reason", "interrupted"))
    if session.record.phase == "resuming" and session.record.origin:
        session.add_notice("memory_lost", f"{why.get('detail', '')} {_STARTED_AFRESH}".strip())
    spare = await prewarm.take(session, spec, booted=True)
    origin = spare or await session.runtime.create(session.id, spec, inputs=session.input_folder)
    await session.update(required=True, origin=origin, launched={"memory": False, **why})
    _require_lease(session)
    try:
        await (session.runtime.thaw if spare else session.runtime.start)(session.id)
        await session.connect(partial(_on_failure, session))
    except Unplaced:
        await prewarm.keep_unplaced(session, spec, origin)
        raise


def _require_lease(session: Session) -> None:
    if session.lease is None:
        raise NoLease


async def _restore(session: Session, spec: Spec) -> None:
    snapshot, origin = session.snapshot, session.snapshot.origin()
    # Up to here a failure of the host leaves the snapshot valid for another try.
    steps: list[Awaitable[object]] = []
    if await prewarm.take(session, spec, booted=False) is None:
        steps += (
            session.runtime.create(session.id, spec, origin, inputs=session.input_folder),
            asyncio.to_thread(snapshot.verify),
        )
    steps.append(session.update(required=True, origin=origin, launched={"memory": True}))
    for outcome in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
    _require_lease(session)
    await asyncio.to_thread(snapshot.spend)
    try:
        await session.runtime.restore(session.id, snapshot.folder)
        erasing = in_background(asyncio.to_thread(snapshot.discard))
        try:
            await session.connect(partial(_on_failure, session))
        finally:
            await erasing
    except RuntimeFailure as error:
        raise RestoreFailed(str(error)) from error


async def suspend(
    session: Session,
    *,
    memory: bool,
    force: bool,
    if_quiet_seconds: float | None,
    detail: str = "Its memory was discarded on request.",
) -> Fields:
    """`force` ends what blocks a snapshot and, failing that, gives up the memory."""
    if not memory:
        return await _discard_memory(session, "memory_discarded", detail, force=force)
    if not (session.link and session.activity):
        if session.ahead and session.in_cluster:
            await keep_only_files(session)
        return {}
    if if_quiet_seconds is not None and not await session.activity.is_idle(if_quiet_seconds):
        return {}
    if not session.spec.keeps_memory:
        await keep_only_files(session)
        return {}
    if not (failure := await save_and_stop(session, session.link, end_holders=force)):
        return {}
    if force:
        await _discard_memory(session, "snapshot_failed", str(failure), force=True)
    else:
        session.park()
    return {"snapshot_error": str(failure), "holders": failure.holders}


async def save_and_stop(session: Session, link: Link, *, end_holders: bool) -> snapshotting.Failure | None:
    """After a failure it runs on."""
    try:
        failure = await snapshotting.save(session, link, end_holders=end_holders)
    except snapshotting.SandboxLost:
        await _bury(session, None)
        return None
    if failure is None:
        await _put_away(session)
    elif session.activity:
        session.activity.start()
        await session.update(phase="running")
    return failure


async def _discard_memory(session: Session, reason: str, detail: str, *, force: bool) -> Fields:
    if session.root_is_in_memory and (failure := await _rescue_root(session)):
        if not force:
            return {"snapshot_error": failure}
        detail = f"{detail} {failure}"
    await _put_away(session, reason, detail, discard=True)
    return {}


async def _rescue_root(session: Session) -> str:
    """Return what went wrong, if anything."""
    if activity := session.activity:
        await activity.stop()
    try:
        if not session.link:
            raise RuntimeFailure("It was not awake.")
        await session.runtime.thaw(session.id)
        await guest_programs.rescue_root(session)
    except RuntimeFailure as error:
        return f"What it had written outside /workspace, /home/user and /output could not be kept: {error}"
    finally:
        if activity:
            activity.start()
    return ""


async def keep_only_files(
    session: Session,
    reason: str = "files_only",
    detail: str = "Its runtime class keeps files, and no memory.",
) -> None:
    await session.update(phase="suspending")
    await _put_away(session, reason, detail, discard=True)


async def _put_away(session: Session, reason: str = "", detail: str = "", *, discard: bool = False) -> None:
    """Stop the sandbox, if there is one. What it ran is lost unless a snapshot holds it."""
    await session.disconnect()
    if discard:
        await asyncio.to_thread(session.snapshot.discard)
    if session.snapshot.valid:
        await session.store_work()
    elif session.exists:
        session.lose_work(reason)
    phase = "suspended"
    try:
        for runtime in session.possible_runtimes:
            await runtime.stop(session.id)
        prewarm.forget(session)
    except RuntimeFailure as error:
        phase, reason, detail = "quarantined", "stop_unconfirmed", str(error)
    await session.update(phase=phase, stopped={"reason": reason, "detail": detail} if reason else {})


async def stop(session: Session) -> Fields:
    """For a sandbox that is in quarantine or that nobody owns. Its files stay, as does a valid snapshot."""
    if session.record.phase != "ended":
        await _put_away(session, "stop_confirmed", "Its sandbox was seen to be gone.")
    return {}


async def destroy(session: Session) -> Fields:
    await session.update(phase="stopping")
    await _put_away_for_good(session)
    return {}


async def _put_away_for_good(session: Session) -> None:
    await session.disconnect()
    if session.exists:
        session.lose_work("deleted")
    try:
        for runtime in session.possible_runtimes:
            await runtime.destroy(session.id)
        prewarm.forget(session)
    except RuntimeFailure as error:
        await session.update(
            phase="quarantined", stopped={"reason": "stop_unconfirmed", "detail": str(error)}
        )
        return
    # The record stays for a while, so that a late copy of an earlier order cannot bring the session back.
    await session.update(phase="ended", spec={}, stopped={})
    session.unload()
    await asyncio.to_thread(session.snapshot.discard)
    for name in ("commands", "terminals", "input"):
        await asyncio.to_thread(shutil.rmtree, session.folder / name, ignore_errors=True)


def _on_failure(session: Session, link: Link, fault: str | None) -> None:
    async def bury() -> None:
        async with session.lock:
            if session.link is link:
                if session.in_cluster and fault is None:
                    await _connect_again(session)
                else:
                    await _bury(session, fault)

    link.close()
    in_background(bury())


async def _connect_again(session: Session) -> None:
    """An API server or a kubelet that restarts cuts the stream, and leaves the sandbox running."""
    await session.disconnect()
    try:
        await session.connect(partial(_on_failure, session))
    except RuntimeFailure as error:
        await _bury(session, "it did not answer" if isinstance(error, AgentFailed) else None)


async def _bury(session: Session, fault: str | None) -> None:
    """The sandbox has died or cannot be trusted to work. Say why, and keep its files."""
    if session.record.boot_id != current_boot_id() and not session.in_cluster:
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
    await _put_away(session, reason, detail, discard=True)


async def adopt(session: Session) -> None:
    """Take on whatever the last node left of a session. The caller holds its lock."""
    if session.record.phase == "stopping":
        await _put_away_for_good(session)
    elif session.in_cluster and session.record.phase == "suspending":
        await keep_only_files(session)
    elif session.record.phase == "running" and session.record.stopped:
        # As a backup stores one whose memory it lacks.
        await _put_away(session, **session.record.stopped)
    elif session.snapshot.valid or session.record.phase == "quarantined":
        # While a snapshot is valid, its source has not run since.
        await _put_away(session, **session.record.stopped)
    else:
        try:
            if not (await session.runtime.inspect(session.id)).alive:
                await _bury(session, None)
                return
            await asyncio.to_thread(session.snapshot.discard)
            await session.runtime.proceed(session.id)
            await session.connect(partial(_on_failure, session))
        except RuntimeFailure as error:
            await _put_away(session, "interrupted", guest_text(error))
            return
        await session.update(phase="running", stopped={})
