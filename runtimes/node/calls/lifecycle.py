"""Orders, leases, and what the node knows of its sessions."""

from uuid import UUID

from runtimes.node import orders
from runtimes.node.calls.dispatch import Context, handles, handles_in_session
from runtimes.node.session import Session
from runtimes.protocol.events import JournalPage, ReadJournal
from runtimes.protocol.leases import GrantLeases
from runtimes.protocol.lifecycle import (
    Destroy,
    GetNotices,
    GetStatuses,
    HoldAwake,
    KeepRunning,
    Launch,
    Running,
    Status,
    Stop,
    Suspend,
)
from runtimes.protocol.records import LIVE_PHASES, Notice, Outcome


@handles(GrantLeases)
async def grant_leases(context: Context, request: GrantLeases) -> None:
    context.node.leases.require_run(request)
    await context.node.watchdog.extend(request.until)
    for session_id in context.node.leases.offer(request):
        if session := context.node.loaded.get(session_id):
            session.enforce_lease()


@handles(ReadJournal)
async def read_journal(context: Context, request: ReadJournal) -> JournalPage:
    return context.node.journal.read(request.journal_id, request.cursor)


async def execute_order(context: Context, order: Launch | Suspend | Stop | Destroy) -> Outcome:
    # With no limit on open calls, or a flood of them could keep a session from being deleted.
    with context.node.session(order.session.hex) as session:
        return await orders.execute(session, order)


handles(Launch)(execute_order)
handles(Suspend)(execute_order)
handles(Stop)(execute_order)
handles(Destroy)(execute_order)


@handles_in_session(HoldAwake)
async def hold_awake(context: Context, session: Session, request: HoldAwake) -> None:
    if request.until:
        await session.use()
    async with session.lock:
        await session.update(hold_until=request.until)


@handles_in_session(KeepRunning)
async def keep_running(context: Context, session: Session, request: KeepRunning) -> None:
    await session.use()


@handles_in_session(GetNotices)
async def get_notices(context: Context, session: Session, request: GetNotices) -> list[Notice]:
    return session.record.notices


@handles(GetStatuses)
async def get_statuses(context: Context, request: GetStatuses) -> dict[UUID, Status]:
    found = {}
    for key in request.sessions:
        with context.node.session(key.hex) as session:
            if request.settled:
                async with session.lock:
                    pass
            found[key] = await _status(session)
    return found


async def _status(session: Session) -> Status:
    status = Status(
        outcome=orders.outcome_of(session),
        generation=session.record.generation,
        operation=session.record.operation,
        busy=session.lock.locked(),
        root_is_in_memory=session.root_is_in_memory,
        has_input=session.input_folder.exists(),
    )
    if session.record.phase in LIVE_PHASES and (activity := session.activity):
        status.running = Running(
            awake_because=activity.reasons,
            quiet_seconds=activity.quiet_seconds,
            frozen=activity.frozen,
            leased=session.lease is not None,
            programs=[UUID(name) for name in (*session.commands.running, *session.terminals.running)],
            memory_bytes=activity.memory_bytes or (await activity.inspect()).memory_bytes,
        )
    elif session.record.phase == "suspended" and session.exists and session.driver.awaits_placement:
        status.outcome.unplaced = (await session.runtime.inspect(session.id)).unplaced
    return status
