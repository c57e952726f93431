"""The node's process: one event loop that serves calls on a Unix socket and, if asked, over TLS."""

import asyncio
import fcntl
import logging
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from runtimes.base.errors import Unsupported
from runtimes.base.layout import Layout
from runtimes.base.node_settings import NodeSettings
from runtimes.base.waiting import first_of
from runtimes.drivers.contract import Runtime
from runtimes.node import cpu_weights, probes
from runtimes.node.calls import (  # noqa: F401  They register their handlers.
    authority,
    backup,
    bucket,
    catalog,
    checkpoints,
    commands,
    comparisons,
    edits,
    entries,
    exports,
    files,
    image_builds,
    inputs,
    kernels,
    leaving,
    lifecycle,
    ports,
    process,
    resizing,
    shared_store,
    spares,
    ssh,
    store,
    terminals,
    usage,
)
from runtimes.node.calls.dispatch import Context, dispatch
from runtimes.node.registry import Node
from runtimes.protocol import tls, wire
from runtimes.protocol.errors import NodeError
from runtimes.protocol.wire import Connection

# They wait for the disk, so many more than cores are useful when sessions suspend together.
DISK_THREADS = 32
HANDSHAKE_SECONDS = 10
# asyncio's own 30 would cut off the end of a download that a slow client has yet to take.
CLOSING_SECONDS = 3600

log = logging.getLogger(__name__)


def serve(
    layout: Layout, runtimes: list[Runtime], *, client_uid: int, address: tls.Address | None = None
) -> None:
    """Run until SIGTERM or SIGINT. Sandboxes stay running, for the next node to adopt."""
    layout.node.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(layout.node / "lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Unsupported(f"Another node is already running on {layout.data}.") from None
        os.umask(0o022)
        asyncio.run(run(layout, runtimes, NodeSettings.from_environment(), client_uid, address))


async def run(
    layout: Layout,
    runtimes: list[Runtime],
    settings: NodeSettings,
    client_uid: int,
    address: tls.Address | None = None,
) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(DISK_THREADS))
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    node = Node(layout, runtimes, settings)
    await node.recover()
    servers = [await _serve_over_tls(node, address)] if address else []
    listener = _listen(layout, client_uid)
    servers.append(await asyncio.start_unix_server(partial(_answer, node), sock=listener, backlog=1024))
    servers += await probes.serve(node.leases)
    await first_of(node.guard_disk(), cpu_weights.keep_dividing(node.loaded), stopping.wait())
    for server in servers:
        server.close()
    layout.node_socket.unlink(missing_ok=True)
    await node.shut_down()


async def _serve_over_tls(node: Node, address: tls.Address) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            tls.tune(writer.get_extra_info("socket"))
        await _answer(node, reader, writer)

    try:
        return await asyncio.start_server(
            answer,
            address.host,
            address.port,
            backlog=1024,
            ssl=address.context,
            ssl_handshake_timeout=HANDSHAKE_SECONDS,
            ssl_shutdown_timeout=CLOSING_SECONDS,
        )
    except OSError as error:
        raise Unsupported(f"The node cannot listen on STOCKADE_NODE_LISTEN: {error.strerror}.") from None


def _listen(layout: Layout, client_uid: int) -> socket.socket:
    # Made where only root can reach it, and moved into place once only its client may connect.
    draft, listener = layout.node / "node.sock", socket.socket(socket.AF_UNIX)
    draft.unlink(missing_ok=True)
    with wire.short_address(draft) as address:
        listener.bind(address)
    listener.listen()
    draft.chmod(0o600)
    os.chown(draft, client_uid, -1)
    draft.replace(layout.node_socket)
    return listener


async def _answer(node: Node, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    connection = Connection(reader, writer)
    with suppress(ConnectionError, asyncio.CancelledError):
        try:
            await connection.send(await _reply_or_error(Context(node, connection)))
        finally:
            connection.close()


async def _reply_or_error(context: Context) -> object:
    try:
        return await dispatch(context)
    except NodeError as refusal:
        return refusal
    except ConnectionError:
        raise
    except Exception as error:
        log.exception("A call failed")
        return NodeError("node_error", f"The node failed with {type(error).__name__}. Its log has the cause.")
