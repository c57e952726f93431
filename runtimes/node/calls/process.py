"""Calls about the node's own process. No route leads to them: only a caller of the node can make them."""

import asyncio
import logging
import os
import signal

from runtimes.node.calls.dispatch import Context, handles
from runtimes.protocol.node import Exit, GetProcessInfo, ProcessInfo

# For the reply to leave first.
EXIT_SECONDS = 0.1

log = logging.getLogger(__name__)


@handles(GetProcessInfo)
async def get_process_info(context: Context, request: GetProcessInfo) -> ProcessInfo:
    # Not INVOCATION_ID, which a shell inherits from the unit that runs its terminal.
    under_systemd = os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())
    return ProcessInfo(context.node.leases.run, list(context.node.runtimes), under_systemd)


@handles(Exit)
async def exit_soon(context: Context, request: Exit) -> None:
    log.info("The operator asked the node to restart")
    asyncio.get_running_loop().call_later(EXIT_SECONDS, signal.raise_signal, signal.SIGTERM)
