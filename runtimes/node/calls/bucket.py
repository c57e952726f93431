"""Calls that move sessions and checkpoints between the node and the bucket."""

import asyncio
from functools import partial

from runtimes.node import capturing, checkpoint_copies, session_copies
from runtimes.node.calls.dispatch import Context, handles, handles_in_session
from runtimes.node.session import Session
from runtimes.node.transfers import failures_explained
from runtimes.protocol.bucket import (
    EvictSession,
    FetchCheckpoint,
    FetchSession,
    StoreCheckpoint,
    Stored,
    StoreSession,
)


@handles_in_session(StoreSession, must_exist=False)
async def store_session(context: Context, session: Session, request: StoreSession) -> Stored:
    work = failures_explained()(capturing.store_session)
    return await context.while_connected(work(context.node.transfers, session, request))


@handles(FetchSession)
async def fetch_session(context: Context, request: FetchSession) -> None:
    node = context.node

    async def fetch() -> None:
        with node.session(request.session.hex) as session:
            await session_copies.fetch(node.transfers, session, request)

    key = request.session, request.source, request.operation, request.memory, request.whole
    await context.while_connected(node.transfers.join(key, fetch))


@handles_in_session(EvictSession, must_exist=False)
async def evict_session(context: Context, session: Session, request: EvictSession) -> None:
    # A full disk is the usual reason for it, and its record must be written first.
    await asyncio.to_thread(session.disk.ballast.release)
    async with failures_explained():
        await session_copies.evict(session, request.operation)


@handles(StoreCheckpoint)
async def store_checkpoint(context: Context, request: StoreCheckpoint) -> Stored:
    work = failures_explained()(checkpoint_copies.store)
    return await context.while_connected(work(context.node.transfers, context.node.layout.node, request))


@handles(FetchCheckpoint)
async def fetch_checkpoint(context: Context, request: FetchCheckpoint) -> None:
    node = context.node
    fill = partial(checkpoint_copies.fetch, node.transfers, node.disk, request.source)
    work = partial(node.checkpoints.ensure, request.checkpoint, fill)
    await context.while_connected(node.transfers.join((request.checkpoint, request.source), work))
