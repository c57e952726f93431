"""One viewer's input: held until the terminal can take it, and accounted for if it never can."""

import asyncio
import time
from typing import TYPE_CHECKING

from runtimes.base.waiting import Changes
from runtimes.channel.frames import CHUNK_BYTES
from runtimes.node.terminals import Terminal
from runtimes.protocol.wire import Fields, Peer
from runtimes.terminal.keys import PasteBracket, is_passive

if TYPE_CHECKING:
    from runtimes.node.session import Session

# For all of a terminal's viewers together.
MAX_HELD_BYTES = 2 * 1024 * 1024
FULL_TIMEOUT_SECONDS = 5
# After a drop, input is dropped until it pauses for this long. Or a paste would arrive with a hole in it.
PASTE_GAP_SECONDS = 0.5
DEPARTED_TIMEOUT_SECONDS = 60
REPORT_INTERVAL_SECONDS = 0.1
WAKE_INTERVAL_SECONDS = 1

_ENDED = "terminal_finished", "The terminal has ended."
_FULL = "input_full", f"At most {MAX_HELD_BYTES >> 20} MiB can wait for a wake, or for a program to read it."


class Typist:
    def __init__(self, session: "Session", terminal: Terminal, peer: Peer) -> None:
        self._session, self._terminal, self._peer = session, terminal, peer
        self._changes = Changes()
        self.held = bytearray()
        self._bracket = PasteBracket()
        self._wants_wake = False
        self._received = self._delivered = self._acknowledged = 0
        # Since the last report.
        self._dropped = 0
        self._cause: Fields = {}
        self._dropping_until = 0.0

    async def type(self, keys: bytes) -> None:
        if is_passive(keys):
            if self._terminal.running and self._session.awake and self._has_room(keys):
                self.held += keys
        elif time.monotonic() < self._dropping_until:
            self._drop(len(keys), **self._cause)
        elif await self._terminal.changes.until(lambda: self._has_room(keys), FULL_TIMEOUT_SECONDS):
            self.held += keys
            self._bracket.follow(keys)
            self._wants_wake = True
            if self._terminal.running and self._session.awake:
                self._session.unpark()
                self._session.touch("terminal")
        else:
            self._drop(len(keys), *_FULL)
            # Or the program would take all that is typed afterwards for more of the paste.
            self.held += self._bracket.close()
        self._received += len(keys)
        self._changes.announce()

    def drop_held(self, code: str, detail: str) -> None:
        if self.held:
            self._drop(len(self.held), code, detail)
            self._bracket = PasteBracket()
            self._release(len(self.held))

    def on_terminal_ended(self, unread_bytes: int) -> None:
        """`unread_bytes` were sent to the agent, by any viewer, and never reached the PTY."""
        if unread := min(unread_bytes, self._delivered):
            self._drop(unread, *_ENDED)

    def on_session_changed(self) -> None:
        self._terminal.changes.announce()
        self._changes.announce()

    async def deliver(self) -> None:
        while await self._changes.until(lambda: self.held):
            # So that two viewers' pastes do not mix, as when a page is reloaded after one.
            async with self._terminal.typing:
                await self._terminal.changes.until(self._deliver_what_fits)

    async def ask_for_wakes(self) -> None:
        while await self._changes.until(self._needs_wake):
            self._wants_wake = False
            await self._peer.send({"type": "wake"})
            await asyncio.sleep(WAKE_INTERVAL_SECONDS)

    async def report(self) -> None:
        while await self._changes.until(lambda: self._dropped or self._to_acknowledge()):
            # A second message for each key would slow its echo.
            await asyncio.sleep(REPORT_INTERVAL_SECONDS)
            messages = []
            if self._dropped:
                messages.append({"type": "input_dropped", "bytes": self._dropped, **self._cause})
                self._dropped = 0
            if count := self._to_acknowledge():
                messages.append({"type": "input_ack", "bytes": count})
                self._acknowledged += count
            await self._peer.send(*messages)

    async def finish(self) -> None:
        """The viewer has left. Unless a wake was granted, its keys must not wait for someone else's."""

        def is_over() -> bool:
            return not (self.held and (self._session.awake or self._session.record.phase == "resuming"))

        await self._terminal.changes.until(is_over, DEPARTED_TIMEOUT_SECONDS)

    def _deliver_what_fits(self) -> bool:
        """Returns whether nothing is left."""
        if not self._terminal.running:
            self.drop_held(*_ENDED)
        while self.held and self._session.awake:
            if not self._terminal.try_write(chunk := bytes(self.held[:CHUNK_BYTES])):
                break
            self._delivered += len(chunk)
            self._release(len(chunk))
        return not self.held

    def _release(self, count: int) -> None:
        del self.held[:count]
        self._wants_wake &= bool(self.held)
        self._terminal.changes.announce()
        self._changes.announce()

    def _needs_wake(self) -> bool:
        return self._wants_wake and self._terminal.running and not self._session.awake

    def _has_room(self, keys: bytes) -> bool:
        held = sum(len(viewer.typist.held) for viewer in self._terminal.viewers)
        return held + len(keys) <= MAX_HELD_BYTES

    def _to_acknowledge(self) -> int:
        return max(0, self._received - len(self.held) - self._acknowledged)

    def _drop(self, count: int, code: str, detail: str) -> None:
        self._dropped += count
        self._cause = {"code": code, "detail": detail}
        self._dropping_until = time.monotonic() + PASTE_GAP_SECONDS
        self._changes.announce()
