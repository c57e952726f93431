"""The servers in a session: which ports listen, and connections to them."""

from runtimes.protocol.client import Call
from runtimes.protocol.ports import Listener, ListPorts, OpenPort
from sessions.core import access, audit
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.lifecycle import operations
from sessions.models import Session
from sessions.nodes.node import NotRunning, node_of


def listening(session: Session) -> list[Listener]:
    """Empty unless it is running. It neither wakes the session nor keeps it awake."""
    if session.state != Session.State.RUNNING:
        return []
    return node_of(session).call(ListPorts(session.id))


def connect_port(
    session: Session, port: int, *, actor: Actor, background: bool = False
) -> Call[bytes, bytes | None]:
    """One TCP connection to a server on the sandbox's loopback. In the `background`, it wakes nothing."""
    access.require_raw_exports(session)
    if not 0 < port < 65536:
        raise Invalid("port", "It must be from 1 to 65535.")
    request = OpenPort(session.id, port, background)
    if not background:
        _, call = operations.while_awake(session, lambda: node_of(session).open(request), actor=actor)
    elif session.state == Session.State.RUNNING:
        _, call = node_of(session).open(request)
    else:
        raise NotRunning("not_running", "The session is not running.")
    audit.record("port_connected", session, actor=actor, port=port)
    return call
