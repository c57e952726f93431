"""The call that quiesces sessions while a backup copies them.

A snapshot is valid only with the volume that it was taken with, so a session's lock is held from its
suspension until both are copied. One that was running then wakes in the same generation, under the lease
that it still has: to the database it ran throughout, and calls on it only wait. One that cannot be
saved is frozen instead, and only its files are copied.
"""

import asyncio
import logging
from contextlib import ExitStack, suppress

from runtimes.base.errors import RuntimeFailure
from runtimes.node import orders, prewarm
from runtimes.node.calls.dispatch import Context, handles
from runtimes.node.registry import Node
from runtimes.node.session import Session
from runtimes.protocol.node import CopyNow, Held, HoldForBackup, HoldSessions
from runtimes.protocol.records import LIVE_PHASES, Cause

SNAPSHOTS_AT_ONCE = 8
BACKUP_CAUSE = Cause("backup", "It was suspended for a backup.")

log = logging.getLogger(__name__)


class _Hold:
    def __init__(self, node: Node, session_id: str, slots: asyncio.Semaphore, force: bool) -> None:
        self._node, self._slots, self._force = node, slots, force
        self._loaded = ExitStack()
        self.session = self._loaded.enter_context(node.session(session_id))
        self.was_running = False
        # Why its memory cannot be copied, or "" once it is saved.
        self.unsaved = "The node failed to suspend it. Its log has the cause."
        self.settled, self.released = asyncio.Event(), asyncio.Event()
        self.task = asyncio.create_task(self._hold())

    @property
    def is_waited_for(self) -> bool:
        return self._node.calls_on(self.session) > 1

    async def _hold(self) -> None:
        session = self.session
        with self._loaded:
            try:
                async with session.lock:
                    async with self._slots:
                        if not self.released.is_set():
                            self.was_running = session.link is not None
                            self.unsaved = await _quiesce(session, self._force)
                    self.settled.set()
                    await self.released.wait()
                    if self.was_running:
                        async with self._slots:
                            await _wake(session)
            except Exception:
                log.exception("Session %s could not be held for a backup", session.id)
            finally:
                self.settled.set()


async def _quiesce(session: Session, force: bool) -> str:
    await prewarm.drop(session)
    if session.link:
        unsaved: object = "Its runtime class cannot save memory."
        if session.spec.keeps_memory:
            unsaved = await orders.save_and_stop(session, session.link, end_holders=force)
        if session.activity:
            await session.activity.stop()
            # Even so its volume is copied at one instant, as a crash would have left it.
            with suppress(RuntimeFailure):
                await session.runtime.flush(session.id)
            return str(unsaved)
        if not session.record.stopped:
            await session.update(stopped=BACKUP_CAUSE)
    if session.record.phase in LIVE_PHASES:
        return f"It is {session.record.phase}."
    return ""


async def _wake(session: Session) -> None:
    record = session.record
    if session.activity:
        await session.runtime.thaw(session.id)
        session.activity.start()
    if session.link or not session.snapshot.valid or session.lease is None:
        return
    await orders.launch(session, session.spec, record.hold_until)
    await session.update()
    if session.link and not record.launched.memory:
        # Only a resume that the database orders can tell its user that the memory is gone.
        why = Cause(record.launched.reason, record.launched.detail)
        await orders.discard_memory(session, why, force=True)


@handles(HoldForBackup)
async def hold_for_backup(context: Context, request: HoldForBackup) -> None:
    peer = await context.accept(request, None)
    slots = asyncio.Semaphore(SNAPSHOTS_AT_ONCE)
    holds: list[_Hold] = []
    try:
        while isinstance(message := await peer.receive(), HoldSessions):
            new = [_Hold(context.node, name, slots, request.force) for name in message.sessions]
            holds += new
            await context.while_connected(_all_settled(new))
            await peer.send(Held({each.session.id: each.unsaved for each in new if each.unsaved}))
        waiting = sorted(holds, key=lambda hold: not hold.was_running)
        while waiting:
            hold = next((each for each in waiting if each.is_waited_for), waiting[0])
            waiting.remove(hold)
            await peer.send(CopyNow(hold.session.id))
            await peer.receive()
            hold.released.set()
    finally:
        for hold in holds:
            hold.released.set()
        await asyncio.gather(*(hold.task for hold in holds))


async def _all_settled(holds: list[_Hold]) -> None:
    for hold in holds:
        await hold.settled.wait()
