"""Calls that do work before it is needed, or after."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from runtimes.base.errors import RuntimeFailure
from runtimes.base.waiting import in_background
from runtimes.drivers import DRIVERS
from runtimes.node import prewarm
from runtimes.node.calls.dispatch import Context, any_session_call, call, session_call
from runtimes.node.registry import Node
from runtimes.node.session import Session
from runtimes.protocol.specs import Spec
from runtimes.protocol.wire import Fields, NodeError

# They are charged to nobody, so they are few and brief.
MAX_EXPECTED, EXPECTED_SECONDS = 4, 60

_packer = ThreadPoolExecutor(1, "packer")


@any_session_call
async def boot_spare(context: Context, session: Session, *, spec: Fields) -> Fields:
    async with session.lock:
        if not (session.record.operation or session.ahead):
            try:
                await prewarm.boot_spare(session, Spec.from_json(spec))
            except (RuntimeFailure, OSError) as error:
                await prewarm.let_go(session)
                raise NodeError("start_failed", str(error)) from None
    return {}


@any_session_call
async def erase_spare(context: Context, session: Session) -> Fields:
    async with session.lock:
        try:
            await prewarm.erase_spare(session)
        except RuntimeFailure as error:
            raise NodeError("stop_unconfirmed", str(error)) from None
    return {}


@call
async def spares(context: Context) -> Fields:
    unused = (name for name, each in context.node.loaded.items() if each.ahead and not each.record.operation)
    return {"spares": list(unused)}


@session_call
async def expect_wake(context: Context, session: Session) -> Fields:
    """Answers at once."""
    expected = sum(bool(each.ahead and each.record.operation) for each in context.node.loaded.values())
    if expected < MAX_EXPECTED and DRIVERS[session.spec.driver].creates_ahead:
        in_background(_expect(context.node, session.id))
    return {}


async def _expect(node: Node, session_id: str) -> None:
    with node.session(session_id) as session:
        async with session.lock:
            if session.ahead or session.record.phase != "suspended" or not session.snapshot.valid:
                return
            await prewarm.create_for_restore(session)
            made = session.ahead
    await asyncio.sleep(EXPECTED_SECONDS)
    with node.session(session_id) as session, suppress(RuntimeFailure):
        async with session.lock:
            if session.ahead is made:
                await prewarm.drop(session)


@session_call
async def pack_snapshot(context: Context, session: Session) -> Fields:
    """Only the last step holds the lock, so a wake does not wait for it."""
    snapshot, in_thread = session.snapshot, partial(asyncio.get_running_loop().run_in_executor, _packer)
    with suppress(FileNotFoundError):
        taken = snapshot.identity()
        for path in snapshot.unpacked_files():
            with await in_thread(snapshot.packed_copy, path) as packed:
                async with session.lock:
                    if session.ahead or snapshot.identity() != taken:
                        break
                    await in_thread(snapshot.replace_with_packed, path, packed)
    return {}
