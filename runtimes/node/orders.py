"""Launching, suspending and destroying a session's sandbox, and picking up after a crash."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from msgspec import structs

from runtimes.base.errors import OriginGone, RuntimeFailure, Unschedulable
from runtimes.base.sizes import allocated_bytes
from runtimes.base.waiting import in_background
from runtimes.drivers.link import Link
from runtimes.drivers.streams import guest_text
from runtimes.node import guest_programs, order_runner, prewarm, seeding, snapshotting
from runtimes.node.new_limits import why_restart
from runtimes.node.session import AgentFailed, Session
from runtimes.node.state_files import require_files
from runtimes.node.stopping import destroy_sandbox, record_crash, stop_sandbox
from runtimes.protocol.checkpoints import Seed
from runtimes.protocol.lifecycle import Destroy, Launch, Stop, Suspend
from runtimes.protocol.records import Cause, Copy, Launched, Meter, Outcome, current_boot_id
from runtimes.protocol.specs import Spec
from runtimes.storage.snapshots import Damaged


class RestoreFailed(Exception):
    """The snapshot is spent, and did not give a working sandbox."""


class NoLease(Exception):
    """No guest instruction may run."""


_RESTARTED = "The session started again from its files. Its processes, its shells' state and /tmp are gone."
_WHY_NO_MEMORY = {Damaged: "snapshot_damaged", OriginGone: "runtime_gone", RestoreFailed: "restore_failed"}
_FILES_ONLY = Cause("files_only", "Its runtime class keeps files, and no memory.")


async def execute(session: Session, order: Launch | Suspend | Stop | Destroy) -> Outcome:
    record, generation, operation = session.record, order.generation, order.operation
    if isinstance(order, Destroy) and generation >= record.generation:
        session.orders.interrupt_before(operation)
    async with session.lock:
        if generation < record.generation or operation < max(record.operation, session.orders.min_operation):
            raise order_runner.stale()
        if operation == record.operation and record.outcome:
            return record.outcome
        if isinstance(order, Launch):
            require_files(session, generation=order.files_generation)
            record.copy = Copy(generation=generation)
        elif isinstance(order, Suspend):
            require_files(session)
        if generation != record.generation:
            record.meter = Meter()
        record.generation, record.operation, record.outcome = generation, operation, None
        outcome = await session.orders.run(operation, partial(_perform, session, order))
        await session.update(outcome=outcome)
        return outcome


async def _perform(session: Session, order: Launch | Suspend | Stop | Destroy) -> Outcome:
    match order:
        case Launch():
            session.storage_quota = order.storage
            if order.notice:
                session.add_notice(**order.notice)
            if order.seed and (error := await _seed(session, order.seed)):
                return structs.replace(outcome_of(session), seed_error=error)
            return await launch(session, order.spec, order.hold_until, order.without_memory)
        case Suspend():
            failure = await _suspend(session, order)
            return outcome_of(session, failure)
        case Stop() if session.record.phase == "suspended" and session.record.copy.has != "all":
            # Its programs are not lost: their snapshot is in the bucket.
            pass
        case Stop() if session.record.phase != "ended":
            await stop_sandbox(session, Cause("stop_confirmed", "Its sandbox was seen to be gone."))
        case Destroy():
            await asyncio.to_thread(session.disk.ballast.release)
            await session.update(phase="stopping")
            await destroy_sandbox(session)
    return outcome_of(session)


def outcome_of(session: Session, failure: snapshotting.Failure | None = None) -> Outcome:
    record = session.record
    outcome = Outcome(
        phase=record.phase, snapshot=session.snapshot.valid, stopped=record.stopped, meter=session.meter
    )
    outcome.seeded = None if record.stopped == seeding.UNDER_WAY else record.seeded
    if failure:
        outcome.snapshot_error, outcome.holders = str(failure), failure.holders
    return outcome


async def _seed(session: Session, seed: Seed) -> str:
    """Return why it was not applied, if it was not."""
    record = session.record
    if outcome_of(session).seeded == seed.id or record.phase not in ("suspended", "running"):
        return ""
    try:
        taken = await seeding.stage(session, seed)
        await session.update(required=True, stopped=seeding.UNDER_WAY, seeded=None)
        if session.exists or session.prewarmed:
            await stop_sandbox(session, seeding.UNDER_WAY, discard=True)
        if record.phase == "suspended":
            await seeding.apply(session, seed, taken)
    except (RuntimeFailure, Damaged, OSError) as error:
        if not session.link:
            await stop_sandbox(session, Cause("start_failed", guest_text(error)))
        return guest_text(error)
    finally:
        await seeding.clean_up(session)
    return ""


async def launch(
    session: Session, spec: Spec, hold_until: float, without_memory: Cause | None = None
) -> Outcome:
    record = session.record
    if record.phase not in ("suspended", "running"):
        return outcome_of(session)
    if not session.link:
        try:
            session.runtime_named(spec.driver)
        except RuntimeFailure as error:
            await session.update(stopped=Cause("start_failed", str(error)))
            return outcome_of(session)
        try:
            record.restart_due = without_memory or record.restart_due or why_restart(session, spec.limits)
            if record.restart_due and session.snapshot.valid:
                if session.root_is_in_memory:
                    await _wake_to_rescue_root(session)
                await stop_sandbox(session, record.restart_due, discard=True)
            record.restart_due = Cause()
            if session.prewarmed and not session.exists:
                # A spare's, stored now so that taking it needs no second write.
                record.origin = session.prewarmed.origin or {}
            await session.update(
                required=True,
                phase="resuming" if session.exists else "starting",
                spec=spec,
                hold_until=hold_until,
                boot_id=current_boot_id(),
            )
            session.input_folder.mkdir(exist_ok=True)
            async with session.launch_slot():
                await _restore_or_boot(session, spec)
        except Unschedulable as why:
            await session.update(phase="suspended")
            outcome = outcome_of(session)
            outcome.unplaced = str(why)
            return outcome
        except (NoLease, RuntimeFailure, OSError) as error:
            await stop_sandbox(session, Cause("start_failed", guest_text(error)))
            return outcome_of(session)
        # Stored with the outcome, a moment later. A crash before that finds it alive, and adopts it.
        record.phase, record.stopped = "running", Cause()
    outcome = outcome_of(session)
    outcome.launched, outcome.origin = record.launched, record.origin
    return outcome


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
            why = Cause(_WHY_NO_MEMORY[type(error)], guest_text(error))
            async with session.disk.stopping(session.id):
                await session.runtime.stop(session.id)
    await asyncio.to_thread(session.snapshot.discard)
    session.mark_work_lost(why.reason or "interrupted")
    if session.record.phase == "resuming" and session.record.origin:
        session.add_notice("memory_lost", f"{why.detail} {_RESTARTED}".strip())
    spare = await prewarm.take(session, spec, booted=True)
    origin = spare or await session.runtime.create(session.id, spec, inputs=session.input_folder)
    launched = Launched(False, why.reason, why.detail)
    if (origin, launched) != (session.record.origin, session.record.launched):
        await session.update(required=True, origin=origin, launched=launched)
    try:
        async with session.disk.starting(session, session.storage_quota):
            _require_lease(session)
            await (session.runtime.thaw if spare else session.runtime.start)(session.id)
            await session.connect(partial(_on_failure, session))
    except Unschedulable:
        await prewarm.keep_unplaced(session, spec, origin)
        raise


def _require_lease(session: Session) -> None:
    if session.lease is None:
        raise NoLease("It has no lease, so it is not authorised to run.")


async def _restore(session: Session, spec: Spec) -> None:
    snapshot, origin = session.snapshot, session.snapshot.origin()
    # Up to here a failure of the host leaves the snapshot valid for another try.
    steps: list[Awaitable[object]] = []
    if await prewarm.take(session, spec, booted=False) is None:
        steps += (
            session.runtime.create(session.id, spec, origin, inputs=session.input_folder),
            asyncio.to_thread(snapshot.verify),
        )
    steps.append(session.update(required=True, origin=origin, launched=Launched(memory=True)))
    for outcome in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
    async with session.disk.starting(session, session.storage_quota, allocated_bytes(snapshot.folder)):
        await _run_from_snapshot(session)


async def _run_from_snapshot(session: Session) -> None:
    snapshot = session.snapshot
    _require_lease(session)
    await asyncio.to_thread(snapshot.invalidate)
    try:
        await session.runtime.restore(session.id, snapshot.folder)
        unlinking = in_background(asyncio.to_thread(snapshot.unlink_files))
        try:
            await session.connect(partial(_on_failure, session))
        finally:
            in_background(asyncio.to_thread((await unlinking).close))
    except RuntimeFailure as error:
        raise RestoreFailed(str(error)) from error


async def _suspend(session: Session, order: Suspend) -> snapshotting.Failure | None:
    if not order.memory:
        cause = Cause("memory_discarded", order.detail or "Its memory was discarded on request.")
        return await discard_memory(session, cause, force=order.force)
    if not (session.link and session.activity):
        if session.prewarmed and session.exists and session.driver.awaits_placement:
            await suspend_without_memory(session)
        return None
    if order.if_quiet_seconds is not None and not await session.activity.is_idle(order.if_quiet_seconds):
        return None
    if not session.spec.keeps_memory:
        await suspend_without_memory(session)
        return None
    if failure := await save_and_stop(session, session.link, end_holders=order.force):
        if order.force:
            await discard_memory(session, Cause("snapshot_failed", str(failure)), force=True)
        elif not order.runs_on:
            session.park()
    return failure


async def save_and_stop(session: Session, link: Link, *, end_holders: bool) -> snapshotting.Failure | None:
    """After a failure it runs on."""
    try:
        failure = await snapshotting.save(session, link, end_holders=end_holders)
    except snapshotting.SandboxLost:
        await record_crash(session, None)
        return None
    if failure is None:
        await stop_sandbox(session, Cause())
    elif session.activity:
        session.activity.start()
        await session.update(phase="running")
    return failure


async def discard_memory(session: Session, cause: Cause, *, force: bool) -> snapshotting.Failure | None:
    if session.root_is_in_memory and (failure := await _rescue_root(session)):
        if not force:
            return snapshotting.Failure(failure, [])
        cause = Cause(cause.reason, f"{cause.detail} {failure}")
    await stop_sandbox(session, cause, discard=True)
    return None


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


async def suspend_without_memory(session: Session, cause: Cause = _FILES_ONLY) -> None:
    await session.update(phase="suspending")
    await stop_sandbox(session, cause, discard=True)


def _on_failure(session: Session, link: Link, fault: str | None) -> None:
    async def handle() -> None:
        async with session.lock:
            if session.link is link:
                if session.driver.survives_broken_channel and fault is None:
                    await reconnect(session)
                else:
                    await record_crash(session, fault)

    link.close()
    in_background(handle())


async def reconnect(session: Session) -> None:
    """Something between the node and the sandbox may have restarted, and left the sandbox running."""
    await session.disconnect()
    try:
        await session.connect(partial(_on_failure, session))
    except RuntimeFailure as error:
        await record_crash(session, "it did not answer" if isinstance(error, AgentFailed) else None)


async def adopt(session: Session, wait_for_lease: Callable[[Session], Awaitable[None]]) -> None:
    """Take over whatever the last node left of a session. The caller holds its lock."""
    if session.record.phase == "stopping":
        await destroy_sandbox(session)
    elif session.record.stopped == seeding.UNDER_WAY:
        await stop_sandbox(session, seeding.UNDER_WAY, discard=True)
    elif session.record.phase == "suspending" and not session.spec.keeps_memory:
        await suspend_without_memory(session)
    elif session.record.phase == "running" and session.record.stopped:
        # As a backup stores one whose memory it lacks.
        await stop_sandbox(session, session.record.stopped)
    elif session.snapshot.valid or session.record.phase == "quarantined":
        # While a snapshot is valid, its source has not run since.
        await stop_sandbox(session, session.record.stopped)
    else:
        try:
            if not (await session.runtime.inspect(session.id)).alive:
                await record_crash(session, None)
                return
            await asyncio.to_thread(session.snapshot.discard)
            await wait_for_lease(session)
            await session.runtime.proceed(session.id)
            await session.connect(partial(_on_failure, session))
        except RuntimeFailure as error:
            await stop_sandbox(session, Cause("interrupted", guest_text(error)))
            return
        await session.update(phase="running", stopped=Cause())
