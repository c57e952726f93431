"""Orders, and what the node knows of its sessions."""

from functools import partial
from typing import Any

from runtimes.node import orders
from runtimes.node.calls.dispatch import Context, call, session_call
from runtimes.node.session import Session
from runtimes.protocol.records import LIVE_PHASES
from runtimes.protocol.wire import Fields

_ORDERS: dict[str, Any] = {
    "launch": orders.launch,
    "suspend": orders.suspend,
    "stop": orders.stop,
    "destroy": orders.destroy,
}


@call
async def take_leases(context: Context, *, run: str, leases: dict[str, Fields]) -> Fields:
    for session_id in context.node.leases.offer(run, leases):
        if session := context.node.loaded.get(session_id):
            session.enforce_lease()
    return {}


@call
async def current_run(context: Context) -> Fields:
    return {"run": context.node.leases.run}


@call
async def journal(context: Context, *, journal_id: str, cursor: int) -> Fields:
    return context.node.journal.read(journal_id, cursor)


@call
async def order(
    context: Context, *, session: str, generation: int, operation: int, kind: str, arguments: Fields
) -> Fields:
    with context.node.session(session) as found:
        if kind == "destroy" and generation >= found.record.generation:
            found.orders.interrupt_before(operation)
        return await orders.carry_out(
            found, generation, operation, partial(_ORDERS[kind], found, **arguments)
        )


@session_call
async def hold(context: Context, session: Session, *, until: float) -> Fields:
    if until:
        await session.use()
    async with session.lock:
        await session.update(hold_until=until)
    return {}


@call
async def statuses(context: Context, *, sessions: list[str], settled: bool = False) -> Fields:
    """Never wakes or thaws. With `settled` it waits out whatever is starting or stopping each sandbox."""
    found = {}
    for session_id in sessions:
        with context.node.session(session_id) as session:
            if settled:
                async with session.lock:
                    pass
            found[session_id] = await _status(session)
    return found


async def _status(session: Session) -> Fields:
    status = orders.standing(session) | {
        "generation": session.record.generation,
        "operation": session.record.operation,
        "busy": session.lock.locked(),
        "root_is_in_memory": session.root_is_in_memory,
        "has_input": session.input_folder.exists(),
    }
    if session.record.phase in LIVE_PHASES and (activity := session.activity):
        status |= {
            "awake_because": activity.reasons,
            "quiet_seconds": activity.quiet_seconds,
            "frozen": activity.frozen,
            "leased": session.lease is not None,
            "commands": list(session.commands.running),
            "terminals": list(session.terminals.running),
            "memory_bytes": activity.memory_bytes or (await activity.inspect()).memory_bytes,
        }
    elif session.record.phase == "suspended" and session.in_cluster:
        status["unplaced"] = (await session.runtime.inspect(session.id)).unplaced
    return status
