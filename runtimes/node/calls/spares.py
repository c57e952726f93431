"""Calls that prewarm sandboxes and compress snapshots."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from uuid import UUID

from runtimes.base.errors import RuntimeFailure
from runtimes.base.waiting import in_background
from runtimes.node import prewarm
from runtimes.node.calls.dispatch import (
    Context,
    handles,
    handles_in_session,
)
from runtimes.node.registry import Node
from runtimes.node.session import Session
from runtimes.protocol.errors import NodeError
from runtimes.protocol.lifecycle import BootSpare, EraseSpare, ExpectWake, ListSpares, PackSnapshot

# They are charged to nobody, so they are few and brief.
MAX_PREWARMED, PREWARM_SECONDS = 4, 60

_packer = ThreadPoolExecutor(1, "packer")


@handles_in_session(BootSpare, must_exist=False)
async def boot_spare(context: Context, session: Session, request: BootSpare) -> None:
    async with session.lock:
        if not (session.record.operation or session.prewarmed):
            try:
                # The error is that of an interruption, after which it is erased.
                with suppress(NodeError):
                    await session.orders.run(0, partial(prewarm.boot_spare, session, request.spec))
            except (RuntimeFailure, OSError) as error:
                await prewarm.discard(session)
                raise NodeError("start_failed", str(error)) from None


@handles_in_session(EraseSpare, must_exist=False)
async def erase_spare(context: Context, session: Session, request: EraseSpare) -> None:
    # A session may be waiting for its capacity, and a spare boots slowly on a busy host.
    session.orders.interrupt_before(1)
    async with session.lock:
        try:
            await prewarm.erase_spare(session)
        except RuntimeFailure as error:
            raise NodeError("stop_unconfirmed", str(error)) from None


@handles(ListSpares)
async def list_spares(context: Context, request: ListSpares) -> list[UUID]:
    return [
        UUID(name)
        for name, each in context.node.loaded.items()
        if each.prewarmed and not each.record.operation
    ]


@handles_in_session(ExpectWake)
async def expect_wake(context: Context, session: Session, request: ExpectWake) -> None:
    expected = sum(bool(each.prewarmed and each.record.operation) for each in context.node.loaded.values())
    if expected < MAX_PREWARMED and session.driver.prewarms_restores:
        in_background(_prewarm_for_a_while(context.node, session.id))


async def _prewarm_for_a_while(node: Node, session_id: str) -> None:
    with node.session(session_id) as session:
        async with session.lock:
            if session.prewarmed or session.record.phase != "suspended" or not session.snapshot.valid:
                return
            await prewarm.create_for_restore(session)
            made = session.prewarmed
    await asyncio.sleep(PREWARM_SECONDS)
    with node.session(session_id) as session, suppress(RuntimeFailure):
        async with session.lock:
            if session.prewarmed is made:
                await prewarm.drop(session)


@handles_in_session(PackSnapshot)
async def pack_snapshot(context: Context, session: Session, request: PackSnapshot) -> None:
    """Only the last step holds the lock, so a wake does not wait for it."""
    snapshot, in_thread = session.snapshot, partial(asyncio.get_running_loop().run_in_executor, _packer)
    with suppress(FileNotFoundError):
        taken = snapshot.identity()
        for path in snapshot.unpacked_files():
            with await in_thread(snapshot.packed_copy, path) as packed:
                async with session.lock:
                    if session.prewarmed or snapshot.identity() != taken:
                        break
                    await in_thread(snapshot.replace_with_packed, path, packed)
