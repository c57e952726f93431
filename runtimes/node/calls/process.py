"""Calls about the node's own process. No route leads to them: only a caller of the node can make them."""

import asyncio
import logging
import os
import signal

from runtimes.node.calls.dispatch import Context, call
from runtimes.protocol.wire import Fields

# For the reply to leave first.
LEAVE_SECONDS = 0.1

log = logging.getLogger(__name__)


@call
async def supervision(context: Context) -> Fields:
    # Not INVOCATION_ID, which a shell inherits from the unit that runs its terminal.
    return {"systemd": os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())}


@call
async def leave(context: Context) -> Fields:
    """Exit as on SIGTERM, with the sandboxes left running."""
    log.info("The operator asked the node to restart")
    asyncio.get_running_loop().call_later(LEAVE_SECONDS, signal.raise_signal, signal.SIGTERM)
    return {}
