"""Saving a running sandbox's memory, and clearing what blocks that."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from runtimes.base.errors import HalfOpenSockets, HoldsDeletedFiles, RuntimeFailure
from runtimes.drivers.link import Link
from runtimes.drivers.streams import Transfer, guest_text
from runtimes.node import guest_programs
from runtimes.node.disk_guard import HELD
from runtimes.node.session import Session
from runtimes.protocol.errors import NodeError
from runtimes.protocol.events import HoldersEnded
from runtimes.protocol.records import Holder

# A handshake that lost a packet sends it again after 1, 3 and 7 s.
HANDSHAKE_TRIES, HANDSHAKE_SECONDS = 12, 8
# A script may start a holder again, and a second kind of holder shows only once the first has gone.
FORCED_ROUNDS = 3
HOLDERS_IN_TEXT = 3

# Gives the error that it met, if any, and then leaves the sandbox running.
Attempt = Callable[[], Awaitable[Exception | None]]


class SandboxLost(Exception):
    """It did not go on after a snapshot that failed."""


@dataclass(frozen=True)
class Failure:
    cause: str
    holders: list[Holder]

    def __str__(self) -> str:
        return f"{self.cause} Held by {_describe_holders(self.holders)}." if self.holders else self.cause


def _describe_holders(holders: list[Holder]) -> str:
    named = [f"pid {each['pid']} ({each['command']}): {each['path']}" for each in holders[:HOLDERS_IN_TEXT]]
    more = [f"{len(holders) - HOLDERS_IN_TEXT} more"] if len(holders) > HOLDERS_IN_TEXT else []
    return "; ".join(named + more)


async def save(session: Session, link: Link, *, end_holders: bool) -> Failure | None:
    """With a valid snapshot the sandbox is left paused. After a failure it runs, and nothing watches it."""
    if session.activity:
        await session.activity.stop()
    if session.disk.holds(session.id):
        return Failure(HELD, [])
    return await clearing_blockers(session, link, partial(_attempt, session, link), end_holders=end_holders)


async def clearing_blockers(
    session: Session, link: Link, attempt: Attempt, *, end_holders: bool = False
) -> Failure | None:
    error = await _between_handshakes(session, attempt)
    if isinstance(error, HoldsDeletedFiles) and await _release_shells(session, link):
        error = await _between_handshakes(session, attempt)
    ended: list[Holder] = []
    for _ in range(FORCED_ROUNDS if end_holders else 0):
        if not (error and (holders := await guest_programs.find_holders(session, error, end=True))):
            break
        ended += holders
        session.report(HoldersEnded(holders))
        session.add_notice("processes_ended", f"A forced suspension ended {_describe_holders(ended)}.")
        error = await _between_handshakes(session, attempt)
    return Failure(guest_text(error), await guest_programs.find_holders(session, error)) if error else None


async def _between_handshakes(session: Session, attempt: Attempt) -> Exception | None:
    for _ in range(HANDSHAKE_TRIES):
        if not isinstance(error := await attempt(), HalfOpenSockets):
            break
        if await guest_programs.find_holders(session, error, wait_seconds=HANDSHAKE_SECONDS):
            break
    return error


async def _attempt(session: Session, link: Link) -> Exception | None:
    try:
        await _take(session, link)
    except (RuntimeFailure, OSError) as error:
        try:
            await asyncio.to_thread(session.snapshot.discard)
            await session.runtime.proceed(session.id)
        except (RuntimeFailure, OSError) as lost:
            raise SandboxLost from lost
        link.unblock_input()
        return error
    return None


async def _take(session: Session, link: Link) -> None:
    await session.update(required=True, phase="suspending")
    await session.runtime.thaw(session.id)
    link.accept_connections(False)
    # Or a connection that it had just accepted would arrive too late to be waited for.
    await sync_with_agent(session, link)
    await session.egress.drain()
    link.block_input()
    # Input that the agent has not taken yet would be lost with the pipe.
    await sync_with_agent(session, link)
    await asyncio.to_thread(session.snapshot.begin)
    async with session.disk.saving(session.id, (await session.runtime.inspect(session.id)).memory_bytes):
        await session.runtime.snapshot(session.id, session.snapshot.folder)
    await session.runtime.check_snapshot(session.id, session.snapshot.folder)
    await asyncio.to_thread(session.snapshot.commit, session.record.origin)


async def sync_with_agent(session: Session, link: Link) -> None:
    if await link.ping(session.settings.agent_seconds) is None:
        raise RuntimeFailure("The sandbox's agent did not answer.")


async def _release_shells(session: Session, link: Link) -> bool:
    """Whether an idle persistent shell held a deleted file, and no longer does."""
    asking = Transfer()
    with suppress(NodeError, TimeoutError):
        link.open(asking, {"type": "release_shells"})
        return bool((await asyncio.wait_for(asking.result(), session.settings.agent_seconds)).get("released"))
    asking.release()
    return False
