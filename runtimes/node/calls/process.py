"""Calls about the node's own process. No route leads to them: only a caller of the node can make them."""

import asyncio
import logging
import os
import signal

from runtimes.base.durable import read_json, write_json
from runtimes.node.calls.dispatch import Context, dispatch, handles
from runtimes.node.leases import clock
from runtimes.protocol.errors import node_unavailable
from runtimes.protocol.node import Exit, GetProcessInfo, JoinInstallation, OnlyFor, ProcessInfo
from runtimes.protocol.reuse import KeepOpen

# For the reply to leave first.
EXIT_SECONDS = 0.1
INSTALLATION_FILE = "installation.json"

log = logging.getLogger(__name__)


@handles(GetProcessInfo)
async def get_process_info(context: Context, request: GetProcessInfo) -> ProcessInfo:
    # Not INVOCATION_ID, which a shell inherits from the unit that runs its terminal.
    under_systemd = os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())
    node = context.node
    return ProcessInfo(
        name=node.name,
        disk_id=node.disk_id,
        run=node.leases.run,
        revision=next(node.leases.revisions),
        clock=clock(),
        drivers=list(node.runtimes),
        under_systemd=under_systemd,
        installation=read_json(path) if (path := node.layout.node / INSTALLATION_FILE).exists() else "",
        leaving=node.leaving,
    )


@handles(JoinInstallation)
async def join_installation(context: Context, request: JoinInstallation) -> None:
    if not (path := context.node.layout.node / INSTALLATION_FILE).exists():
        write_json(path, request.identity.hex)


@handles(OnlyFor)
async def answer_if_meant(context: Context, request: OnlyFor) -> object:
    if request.disk_id != context.node.disk_id or request.name not in (None, context.node.name):
        raise node_unavailable("Another node, or another data folder, is now at this node's address.")
    return await dispatch(context)


@handles(KeepOpen)
async def answer_each(context: Context, request: KeepOpen) -> object:
    while True:
        await context.connection.send(await dispatch(context))


@handles(Exit)
async def exit_soon(context: Context, request: Exit) -> None:
    log.info("The operator asked the node to restart")
    asyncio.get_running_loop().call_later(EXIT_SECONDS, signal.raise_signal, signal.SIGTERM)
