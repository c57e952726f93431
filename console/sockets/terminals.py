"""/ws/terminals/{tid}: a terminal's screen, and its keyboard for those who may type."""

import asyncio
import json
from typing import Any

from django.conf import settings
from msgspec import to_builtins

from console.common import moves
from console.common.problems import message_of
from console.common.revocation import Identify
from console.common.streaming import Check, Guarded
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
from sessions.core.errors import Conflict, Invalid, Refusal, Unavailable
from sessions.lifecycle import operations
from sessions.nodes.node import is_lost
from sessions.work import terminals

# Above what a node holds, so that it is reached only while there is no node to take them.
MAX_HELD_BYTES = 4 * 1024 * 1024


class Reconnect(Conflict):
    """The viewer's rights have changed. A new socket starts with the right ones."""


class TerminalSocket(RelaySocket[FromViewer, ToViewer]):
    """When its session moves, it joins the terminal on the new node, and the client stays connected."""

    _waking = _wake_wanted = _asleep = False
    _watching_move: asyncio.Task[None] | None = None

    def __init__(self, route: str) -> None:
        super().__init__(route)
        # What a new node must be sent: the viewer's wishes, and keys that the last node has not taken.
        self._wishes: dict[type, Resize | Reflow] = {}
        self._unacknowledged = bytearray()
        self._sending = asyncio.Lock()

    def open_call(self, identify: Identify, **arguments: Any) -> tuple[Call[FromViewer, ToViewer], Check]:
        actor = identify()
        terminal = terminal_for(actor, None, arguments["terminal_id"], need=Can.WATCH)
        self._identify, self._session_id, self._arguments = identify, terminal.session_id, arguments
        self._can_type = level_of(actor, terminal.session) >= Can.CONTROL
        call = terminals.watch_terminal(terminal, actor=actor)
        self._session, self._node = terminal.session, terminal.session.node_id
        return call, self._check

    def _check(self) -> None:
        actor = self._identify()
        session = session_for(actor, self._session_id, need=Can.WATCH)
        if self._can_type != (level_of(actor, session) >= Can.CONTROL):
            raise Reconnect("access_changed", "Connect again.")
        # A node that is cut off does not hang up.
        if session.node_id != self._node or is_lost(self._node):
            raise Unavailable("session_moved", "Connect again.")

    async def next_from_node(self) -> ToViewer:
        while True:
            try:
                if (message := await self.relay.receive()) is not None or not self._may_have_moved():
                    return message
            except Refusal as refusal:
                if not (self._may_have_moved() and await self._has_moved(refusal)):
                    raise
            try:
                await self._join_again()
            except Conflict:
                # The terminal or its session is gone.
                return None

    def _may_have_moved(self) -> bool:
        """Only a sleeping session can. It has taken no key that is unacknowledged, so none is typed twice."""
        return self._asleep and settings.HAS_BUCKET

    async def _has_moved(self, refusal: Refusal) -> bool:
        # A rollback interrupts it too, and keys from before that must not be typed afterwards.
        if refusal.code == "interrupted":
            await moves.wait_for_arrival(self._session)
            return self._session.node_id != self._node
        return isinstance(refusal, Unavailable)

    async def _join_again(self) -> None:
        await moves.wait_for_arrival(self._session)
        could_type = self._can_type
        call, check = await in_own_thread(lambda: self.open_call(self._identify, **self._arguments))
        peer = await call.to_async()
        async with self._sending:
            self.relay.close()
            self.relay, self._asleep = Guarded(peer, check), False
            if could_type != self._can_type:
                raise Unavailable("access_changed", "Connect again.")
            for wish in self._wishes.values():
                await self.relay.send(wish)
            if self._unacknowledged:
                await self.relay.send(bytes(self._unacknowledged))

    def _watch_for_move(self) -> None:
        """Its old node cannot know that it has gone."""

        async def hang_up_if_moved() -> None:
            await moves.wait_for_arrival(session := self._session)
            if session is self._session and session.node_id != self._node:
                self.relay.hang_up()

        self._stop_watching()
        if self._may_have_moved():
            self._watching_move = in_background(hang_up_if_moved())

    def _stop_watching(self) -> None:
        if self._watching_move:
            self._watching_move.cancel()

    async def disconnect(self, code: int) -> None:
        self._stop_watching()

    async def from_node(self, message: ToViewer) -> bool:
        if isinstance(message, InputAck):
            del self._unacknowledged[: message.bytes]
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
            self._asleep = message.session in ("suspending", "suspended")
            self._watch_for_move()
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
            await self._to_node(message)
        elif message and isinstance(message, bytes):
            await self._drop(message, "control_required", "You may only watch this terminal.")

    async def _to_node(self, message: bytes | Resize | Reflow | Ack) -> None:
        async with self._sending:
            if isinstance(message, Resize | Reflow):
                self._wishes[type(message)] = message
            elif isinstance(message, bytes):
                if self._may_have_moved() and len(self._unacknowledged) > MAX_HELD_BYTES:
                    await self._drop(message, "input_full", "Too much is waiting for the session to wake.")
                    return
                self._unacknowledged += message
            await self.relay.send(message)

    async def _drop(self, typed: bytes, code: str, detail: str) -> None:
        await self._send_json(InputDropped(len(typed), code, detail))
        await self._send_json(InputAck(len(typed)))

    async def _wake(self) -> None:
        def wake() -> None:
            actor = self._identify()
            operations.wake(session_for(actor, self._session_id, need=Can.CONTROL), actor=actor)

        # One at a time, since each holds a thread for as long as the session is queued.
        try:
            while self._wake_wanted:
                self._wake_wanted = False
                await in_own_thread(wake)
                self._watch_for_move()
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
