"""Calls that move files through the agent."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec import to_builtins

from runtimes.base import file_names
from runtimes.channel.frames import ProtocolError
from runtimes.drivers.streams import GuestMessage, Transfer, checked, interrupted
from runtimes.node.calls.dispatch import AboutSession, Context, handles_in_session
from runtimes.node.session import Session
from runtimes.protocol.errors import NodeError
from runtimes.protocol.files import ReadFile, WriteFile, Written


@asynccontextmanager
async def transferring(session: Session, request: AboutSession) -> AsyncIterator[Transfer]:
    """Pass a request of runtimes.protocol.files on to the agent."""
    fields = {name: value for name, value in to_builtins(request).items() if value is not None}
    del fields["session"]
    link, transfer = await session.use(), Transfer()
    link.open(transfer, {"type": fields.pop("call"), **fields})
    session.transfers += 1
    try:
        yield transfer
    except ProtocolError as error:
        raise NodeError("guest_error", f"The sandbox's agent sent {error}.") from None
    finally:
        session.transfers -= 1
        session.touch()
        transfer.release()


async def _opened(transfer: Transfer) -> GuestMessage:
    await transfer.started()
    if transfer.opening is None:
        raise interrupted()
    return transfer.opening


@handles_in_session(ReadFile)
async def read_file(context: Context, session: Session, request: ReadFile) -> None:
    async def relay(transfer: Transfer) -> None:
        peer = await context.accept(request, max(0, checked(await _opened(transfer), "size", int)))
        while data := await transfer.read():
            await peer.send(data)

    async with transferring(session, request) as transfer:
        await context.while_connected(relay(transfer))


@handles_in_session(WriteFile)
async def write_file(context: Context, session: Session, request: WriteFile) -> Written:
    async with transferring(session, request) as transfer:
        await _opened(transfer)
        peer, digest, size = await context.accept(request, None), hashlib.sha256(), 0
        while (data := await peer.receive()) is not None:
            await transfer.write(data)
            digest.update(data)
            size += len(data)
        transfer.end_input()
        await context.while_connected(transfer.result())
        return Written(file_names.readable(request.path), size, digest.hexdigest())
