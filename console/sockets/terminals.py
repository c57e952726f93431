"""/ws/terminals/{tid}: a terminal's screen, and its keyboard for those who may type."""

import json
from typing import Any

from msgspec import to_builtins

from console.common.problems import message_of
from console.common.revocation import Identify
from console.common.streaming import Check
from console.common.threads import in_own_thread
from console.sockets.relay import GONE, RelaySocket
from runtimes.base.waiting import in_background
from runtimes.protocol.client import Call
from runtimes.protocol.terminals import (
    Ack,
    FromViewer,
    InputAck,
    InputDropped,
    Reflow,
    Resize,
    ToViewer,
    ViewerState,
    WakeRefused,
    WakeWanted,
)
from sessions.core.access import Can, level_of, session_for, terminal_for
from sessions.core.errors import Conflict, Invalid, Refusal
from sessions.lifecycle import operations
from sessions.work import terminals


class Reconnect(Conflict):
    """The viewer's rights have changed. A new socket starts with the right ones."""


class TerminalSocket(RelaySocket[FromViewer, ToViewer]):
    _waking = _wake_wanted = False

    def open_call(self, identify: Identify, **arguments: Any) -> tuple[Call[FromViewer, ToViewer], Check]:
        actor = identify()
        terminal = terminal_for(actor, None, arguments["terminal_id"], need=Can.WATCH)
        self._identify, self._session_id = identify, terminal.session_id
        self._can_type = level_of(actor, terminal.session) >= Can.CONTROL
        return terminals.watch_terminal(terminal, actor=actor), self._check

    def _check(self) -> None:
        actor = self._identify()
        session = session_for(actor, self._session_id, need=Can.WATCH)
        if self._can_type != (level_of(actor, session) >= Can.CONTROL):
            raise Reconnect("access_changed", "Connect again.")

    async def from_node(self, message: ToViewer) -> bool:
        if isinstance(message, bytes):
            await self.send(bytes_data=message)
        elif message is None:
            await self.close(GONE)
        elif isinstance(message, WakeWanted):
            self._wake_wanted = True
            if not self._waking:
                self._waking = True
                in_background(self._wake())
        elif isinstance(message, ViewerState):
            await self._send_json(to_builtins(message) | {"can_type": self._can_type})
        else:
            await self._send_json(message)
        return message is not None

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        try:
            message = bytes_data if text_data is None else _parse(text_data)
        except Invalid as refusal:
            await self._send_json({"type": "error", "code": refusal.code, "detail": message_of(refusal)})
            return
        if message and (self._can_type or isinstance(message, Ack | Reflow)):
            await self.relay.send(message)
        elif message and isinstance(message, bytes):
            await self._send_json(
                InputDropped(len(message), "control_required", "You may only watch this terminal.")
            )
            await self._send_json(InputAck(len(message)))

    async def _wake(self) -> None:
        def wake() -> None:
            actor = self._identify()
            operations.wake(session_for(actor, self._session_id, need=Can.CONTROL), actor=actor)

        # One at a time, since each holds a thread for as long as the session is queued.
        try:
            while self._wake_wanted:
                self._wake_wanted = False
                await in_own_thread(wake)
        except Refusal as refusal:
            await self._send_json({"type": "error", "code": refusal.code, "detail": refusal.detail})
            await self.relay.send(WakeRefused(refusal.code, refusal.detail))
        finally:
            self._waking = False

    async def _send_json(self, message: object) -> None:
        await self.send(text_data=json.dumps(to_builtins(message)))


def _parse(text: str) -> Resize | Reflow | Ack:
    """Only what is rebuilt here reaches the node."""
    try:
        message = json.loads(text)
        kind = message["type"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise Invalid(
            "type", "A text frame is a JSON object with a `type`. Send keys in binary frames."
        ) from None
    if kind == "resize":
        terminals.check_size(message.get("cols"), message.get("rows"))
        return Resize(message["cols"], message["rows"])
    if kind == "reflow":
        return Reflow()
    if kind != "ack":
        raise Invalid("type", "It must be resize, reflow or ack.")
    if type(message.get("bytes")) is not int or message["bytes"] < 0:
        raise Invalid("bytes", "It must be a whole number, and not negative.")
    return Ack(message["bytes"])
