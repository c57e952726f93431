"""/ws/sessions/{id}/ssh: one ssh connection, as binary frames."""

from typing import Any

from console.common.revocation import Identify
from console.common.streaming import Check, session_check
from console.sockets.ports import PortSocket
from runtimes.protocol.client import Call
from sessions.core.access import Can, session_for
from sessions.work import ssh


class SshSocket(PortSocket):
    def open_call(self, identify: Identify, **arguments: Any) -> tuple[Call[bytes, bytes | None], Check]:
        actor = identify()
        session = session_for(actor, arguments["session_id"], need=Can.CONTROL)
        return ssh.connect_ssh(session, actor=actor), session_check(identify, session, Can.CONTROL, raw=True)
