"""/ws/sessions/{id}/ports/{port}: one TCP connection, as binary frames."""

from typing import Any

from django.http import QueryDict

from console.common.revocation import Identify
from console.common.streaming import Check, session_check
from console.sockets.relay import RelaySocket
from runtimes.protocol.client import Call
from sessions.core.access import Can, session_for
from sessions.work import ports

UNSUPPORTED_DATA = 1003


class PortSocket(RelaySocket[bytes, bytes | None]):
    def open_call(self, identify: Identify, **arguments: Any) -> tuple[Call[bytes, bytes | None], Check]:
        actor = identify()
        session = session_for(actor, arguments["session_id"], need=Can.CONTROL)
        background = QueryDict(self.scope["query_string"]).get("background") == "true"
        call = ports.connect_port(session, arguments["port"], actor=actor, background=background)
        return call, session_check(identify, session, Can.CONTROL, raw=True)

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        if bytes_data is None:
            await self.close(UNSUPPORTED_DATA)
        else:
            await self.relay.send(bytes_data)
