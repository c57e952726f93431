"""Calls that move files and connections through the agent."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from runtimes.base.waiting import first_of
from runtimes.channel.frames import ProtocolError
from runtimes.drivers.streams import Transfer, checked, interrupted
from runtimes.node.calls.dispatch import Context, session_call
from runtimes.node.session import Session
from runtimes.protocol.wire import Fields, NodeError


@asynccontextmanager
async def transferring(
    session: Session, request: Fields, *, keeps_awake: bool = True
) -> AsyncIterator[Transfer]:
    link, transfer = await session.use(), Transfer()
    link.open(transfer, request)
    session.transfers += keeps_awake
    try:
        yield transfer
    except ProtocolError as error:
        raise NodeError("guest_error", f"The sandbox's agent sent {error}.") from None
    finally:
        session.transfers -= keeps_awake
        session.touch()
        transfer.release()


async def _opened(transfer: Transfer) -> Fields:
    await transfer.started()
    if transfer.opening is None:
        raise interrupted()
    return transfer.opening


@session_call
async def read_file(context: Context, session: Session, **request: object) -> Fields:
    """Takes path, and offset and length if wanted. Answers {size}, then sends the bytes."""

    async def relay(transfer: Transfer) -> Fields:
        await context.peer.send({"size": max(0, checked(await _opened(transfer), "size", int))})
        while data := await transfer.read():
            await context.peer.send(data)
        return {}

    async with transferring(session, {"type": "read_file", **request}) as transfer:
        return await context.while_connected(relay(transfer))


@session_call
async def write_file(context: Context, session: Session, **request: object) -> Fields:
    """Answers {}, then takes bytes until a JSON message. Without that last message nothing is replaced."""
    async with transferring(session, {"type": "write_file", **request}) as transfer:
        await _opened(transfer)
        await context.peer.send({})
        digest, size = hashlib.sha256(), 0
        while isinstance(data := await context.peer.receive(), bytes):
            await transfer.write(data)
            digest.update(data)
            size += len(data)
        transfer.end_input()
        await context.while_connected(transfer.result())
        return {"size": size, "sha256": digest.hexdigest()}


@session_call
async def connect_port(context: Context, session: Session, *, port: int) -> Fields:
    """Answers {}, then carries bytes both ways. Traffic keeps the session awake; silence does not."""

    async def outward(transfer: Transfer) -> Fields:
        while data := await transfer.read():
            session.touch("network")
            await context.peer.send(data)
        return {}

    async def inward(transfer: Transfer) -> Fields:
        while isinstance(data := await context.peer.receive(), bytes):
            session.touch("network")
            # Once the server has hung up, its last words must still get out.
            if transfer.attached:
                await transfer.write(data, None)
        return {}

    async with transferring(session, {"type": "port", "port": port}, keeps_awake=False) as transfer:
        await _opened(transfer)
        await context.peer.send({})
        return await first_of(outward(transfer), inward(transfer))
