"""ssh connections to a session."""

from runtimes.protocol.client import Call
from runtimes.protocol.ssh import ConnectSsh
from sessions.core import access, audit
from sessions.core.actors import Actor
from sessions.lifecycle import operations
from sessions.models import Session
from sessions.nodes.node import node_of


def connect_ssh(session: Session, *, actor: Actor) -> Call[bytes, bytes | None]:
    """Wake it, and start a server that lets this one connection in as `user`."""
    access.require_raw_exports(session)
    _, call = operations.while_awake(
        session, lambda: node_of(session).open(ConnectSsh(session.id)), actor=actor
    )
    audit.record("ssh_connected", session, actor=actor)
    return call
