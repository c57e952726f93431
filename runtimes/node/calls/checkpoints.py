"""Calls about checkpoints."""

import asyncio
from contextlib import suppress
from uuid import UUID

from runtimes.base.errors import RuntimeFailure
from runtimes.node.calls.dispatch import Context, handles, handles_in_session
from runtimes.node.session import Session
from runtimes.protocol.checkpoints import (
    EraseCheckpoint,
    HasCheckpoint,
    ListCheckpoints,
    MeasureSharing,
    NotTaken,
    Sharing,
    TakeCheckpoint,
    Taken,
)
from runtimes.protocol.errors import NodeError
from runtimes.storage import sharing
from runtimes.storage.checkpoints import StoredCheckpoint
from runtimes.storage.pool import Pool


@handles_in_session(TakeCheckpoint, must_exist=False)
async def take_checkpoint(context: Context, session: Session, request: TakeCheckpoint) -> Taken | NotTaken:
    return await context.node.checkpoints.take(session, request.checkpoint, memory=request.memory)


@handles(EraseCheckpoint)
async def erase_checkpoint(context: Context, request: EraseCheckpoint) -> None:
    try:
        await context.node.checkpoints.erase(request.checkpoint)
    except (RuntimeFailure, OSError) as error:
        raise NodeError("node_error", f"The checkpoint could not be erased: {error}") from None


@handles(ListCheckpoints)
async def list_checkpoints(context: Context, request: ListCheckpoints) -> list[UUID]:
    return await asyncio.to_thread(context.node.checkpoints.whole)


@handles(HasCheckpoint)
async def has_checkpoint(context: Context, request: HasCheckpoint) -> bool:
    return await context.node.checkpoints.has(request.checkpoint)


@handles(MeasureSharing)
async def measure_sharing(context: Context, request: MeasureSharing) -> Sharing:
    node, count = context.node, len(request.sessions)
    stored = [StoredCheckpoint(node.layout.node, key.hex) for key in request.checkpoints]
    folders = [*(node.folder / key.hex for key in request.sessions), *(each.folder for each in stored)]
    repeated = await asyncio.to_thread(sharing.repeated_bytes, Pool(node.layout.node), folders)
    found = Sharing(dict(zip(request.sessions, repeated[:count], strict=True)), {})
    for checkpoint, counted_bytes in zip(stored, repeated[count:], strict=True):
        # Drivers that use the pool all give the same figure.
        volume_bytes = max([await each.checkpoint_bytes(checkpoint.id) for each in node.runtimes.values()])
        size_bytes = volume_bytes + await asyncio.to_thread(_bytes_beside_volume, checkpoint)
        found.checkpoint_bytes[UUID(checkpoint.id)] = max(0, size_bytes - counted_bytes)
    return found


def _bytes_beside_volume(checkpoint: StoredCheckpoint) -> int:
    size_bytes = checkpoint.memory_bytes() + checkpoint.program_bytes()
    with suppress(FileNotFoundError):
        size_bytes += sharing.input_of(checkpoint.folder)[1]
    return size_bytes
