"""Calls in which the node waits for a command."""

import time

from msgspec import structs

from runtimes.protocol.client import DEFAULT_SECONDS, NodeClient
from runtimes.protocol.commands import StartCommand
from runtimes.protocol.messages import Reply, Request
from sessions.core import slots
from sessions.core.errors import Conflict, Unavailable
from sessions.nodes import node

# Few waits that are this short can end together, so they need no turn.
SHORT_WAIT_SECONDS = 0.25


def call(client: NodeClient, request: Request[Reply], wait_seconds: float) -> Reply:
    """The wait ends, here and in the node, if the client goes."""
    timeout = wait_seconds + DEFAULT_SECONDS
    if not (wait_seconds and (slot := slots.current.get())):
        return client.call(request, timeout)
    slot.end_turn()
    began, starts_a_command = time.monotonic(), isinstance(request, StartCommand)
    try:
        with client.start(request, timeout) as sent, slot.when_abandoned(sent.interrupt), node.refusals():
            reply = sent.receive()
    except Unavailable:
        if not slots.client_gone():
            raise
        if not starts_a_command:
            raise Conflict("client_gone", "The client left before the wait ended.") from None
        # The caller must still learn whether the command was accepted. A repeat starts nothing new.
        reply = client.call(structs.replace(request, wait_seconds=0))
    if time.monotonic() - began > SHORT_WAIT_SECONDS:
        slot.take_turn()
    return reply
