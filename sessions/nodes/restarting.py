"""Having the node exit, for whatever runs it to start it again. Sandboxes run on meanwhile."""

import time
from contextlib import suppress

from sessions.core import access, audit
from sessions.core.actors import Actor
from sessions.core.errors import Unavailable
from sessions.nodes import node

RETURN_SECONDS = 120


def is_run_by_systemd() -> bool:
    return node.ask("supervision")["systemd"]


def restart_node(*, actor: Actor) -> None:
    """Returns once a new node answers."""
    access.require_operator(actor)
    earlier = node.ask("current_run")["run"]
    audit.record("node_restart_requested", None, actor=actor)
    node.ask("leave")
    deadline = time.monotonic() + RETURN_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.1)
        with suppress(Unavailable):
            if node.ask("current_run", patience=5)["run"] != earlier:
                return
    raise Unavailable(
        "node_unavailable", f"The node did not come back in {RETURN_SECONDS} s. Start it again."
    )
