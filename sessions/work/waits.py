"""Calls in which the node waits for a command."""

from msgspec import structs

from runtimes.protocol.client import DEFAULT_SECONDS
from runtimes.protocol.messages import Reply, Request
from sessions.core import slots
from sessions.core.errors import Unavailable
from sessions.models import Session
from sessions.nodes import node


def call(session: Session, request: Request[Reply], wait_seconds: float) -> Reply:
    """If the client goes, the wait ends as if its time were up. The request must be safe to repeat."""
    client, timeout = node.node_of(session), wait_seconds + DEFAULT_SECONDS
    if not (wait_seconds and (slot := slots.current.get())):
        return client.call(request, timeout)
    try:
        with (
            client.start(request, timeout) as started,
            slot.when_abandoned(started.interrupt),
            node.refusals(),
        ):
            return started.receive()
    except Unavailable:
        if not slots.client_gone():
            raise
    # The caller must still learn whether the command was accepted.
    return client.call(structs.replace(request, wait_seconds=0))
