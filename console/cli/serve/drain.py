"""`stockade drain`. It talks only to the node on this machine, so it needs no token and no Django."""

import time
from argparse import Namespace

from console.cli.output import say
from console.common import data_folder
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.protocol.client import NodeClient
from runtimes.protocol.errors import NodeError
from runtimes.protocol.leaving import DrainProgress, Leave
from runtimes.terminal.safe_text import label

POLL_SECONDS = 0.25
ANSWER_SECONDS = 5


def _ask(layout: Layout) -> DrainProgress:
    """Each call marks it again, in case it has restarted since the last."""
    try:
        progress = NodeClient(layout.node_socket).call(Leave(), ANSWER_SECONDS)
    except NodeError as error:
        return DrainProgress(False, [error.detail])
    return progress or DrainProgress(False, ["Waiting for a worker to see that the node is leaving."])


def run(arguments: Namespace) -> None:
    layout, deadline = Layout.from_environment(), time.monotonic() + arguments.timeout
    shown: list[str] = []
    if not (layout.data.is_dir() and data_folder.is_locked(layout, "node")):
        say(f"No node is running on {layout.data}, so nothing was drained.")
        return
    while True:
        progress = _ask(layout)
        for line in progress.lines:
            if line not in shown:
                say(label(line))
        if progress.may_stop:
            return
        if time.monotonic() >= deadline:
            left = "".join(f"\n  {label(line)}" for line in progress.lines)
            raise SetupError(
                f"The node is not drained after {arguments.timeout} s, and goes on draining.{left}"
            )
        shown = progress.lines
        time.sleep(POLL_SECONDS)
