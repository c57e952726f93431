"""One viewer's input: buffered until the terminal can take it, and accounted for if it never can."""

import asyncio
import time

from runtimes.base.waiting import Changes
from runtimes.channel.frames import CHUNK_BYTES
from runtimes.node.session import Session
from runtimes.node.terminals import Terminal
from runtimes.protocol.terminals import FromViewer, InputAck, InputDropped, ToViewer, WakeWanted
from runtimes.protocol.wire import Peer
from runtimes.terminal.keys import PasteBracket, is_passive

# For all of a terminal's viewers together.
MAX_BUFFERED_BYTES = 2 * 1024 * 1024
FULL_TIMEOUT_SECONDS = 5
# After a drop, input is dropped until it pauses for this long. Or a paste would arrive with a hole in it.
PASTE_GAP_SECONDS = 0.5
DISCONNECTED_TIMEOUT_SECONDS = 60
REPORT_INTERVAL_SECONDS = 0.1
WAKE_INTERVAL_SECONDS = 1

_ENDED = "terminal_finished", "The terminal has ended."
_FULL = (
    "input_full",
    f"At most {MAX_BUFFERED_BYTES >> 20} MiB can wait for a wake, or for a program to read it.",
)


class ViewerInput:
    def __init__(self, session: Session, terminal: Terminal, peer: Peer[ToViewer, FromViewer]) -> None:
        self._session, self._terminal, self._peer = session, terminal, peer
        self._changes = Changes()
        self.buffer = bytearray()
        self._bracket = PasteBracket()
        self._wants_wake = False
        self._received = self._delivered = self._acknowledged = 0
        # Since the last report.
        self._dropped = 0
        self._cause = "", ""
        self._dropping_until = 0.0

    async def add(self, keys: bytes) -> None:
        if is_passive(keys):
            if self._terminal.running and self._session.awake and self._has_room(keys):
                self.buffer += keys
        elif time.monotonic() < self._dropping_until:
            self._drop(len(keys), *self._cause)
        elif await self._terminal.changes.until(lambda: self._has_room(keys), FULL_TIMEOUT_SECONDS):
            self.buffer += keys
            self._bracket.follow(keys)
            self._wants_wake = True
            if self._terminal.running and self._session.awake:
                self._session.unpark()
                self._session.touch("terminal")
        else:
            self._drop(len(keys), *_FULL)
            # Or the program would take all that is typed afterwards for more of the paste.
            self.buffer += self._bracket.close()
        self._received += len(keys)
        self._changes.notify()

    def drop_buffer(self, code: str, detail: str) -> None:
        if self.buffer:
            self._drop(len(self.buffer), code, detail)
            self._bracket = PasteBracket()
            self._release(len(self.buffer))

    def on_terminal_ended(self, unread_bytes: int) -> None:
        """`unread_bytes` were sent to the agent, by any viewer, and never reached the PTY."""
        if unread := min(unread_bytes, self._delivered):
            self._drop(unread, *_ENDED)

    def on_session_changed(self) -> None:
        self._terminal.changes.notify()
        self._changes.notify()

    async def deliver(self) -> None:
        while await self._changes.until(lambda: self.buffer):
            # So that two viewers' pastes do not mix, as when a page is reloaded after one.
            async with self._terminal.input_lock:
                await self._terminal.changes.until(self._deliver_what_fits)

    async def request_wakes(self) -> None:
        while await self._changes.until(self._needs_wake):
            self._wants_wake = False
            await self._peer.send(WakeWanted())
            await asyncio.sleep(WAKE_INTERVAL_SECONDS)

    async def report(self) -> None:
        while await self._changes.until(lambda: self._dropped or self._to_acknowledge()):
            # A second message for each key would slow its echo.
            await asyncio.sleep(REPORT_INTERVAL_SECONDS)
            messages: list[ToViewer] = []
            if self._dropped:
                messages.append(InputDropped(self._dropped, *self._cause))
                self._dropped = 0
            if count := self._to_acknowledge():
                messages.append(InputAck(count))
                self._acknowledged += count
            await self._peer.send(*messages)

    async def finish(self) -> None:
        """The viewer has left. Unless a wake was granted, its keys must not wait for someone else's."""

        def is_over() -> bool:
            return not (self.buffer and (self._session.awake or self._session.record.phase == "resuming"))

        await self._terminal.changes.until(is_over, DISCONNECTED_TIMEOUT_SECONDS)

    def _deliver_what_fits(self) -> bool:
        """Returns whether nothing is left."""
        if not self._terminal.running:
            self.drop_buffer(*_ENDED)
        while self.buffer and self._session.awake:
            if not self._terminal.try_write(chunk := bytes(self.buffer[:CHUNK_BYTES])):
                break
            self._delivered += len(chunk)
            self._release(len(chunk))
        return not self.buffer

    def _release(self, count: int) -> None:
        del self.buffer[:count]
        self._wants_wake &= bool(self.buffer)
        self._terminal.changes.notify()
        self._changes.notify()

    def _needs_wake(self) -> bool:
        return self._wants_wake and self._terminal.running and not self._session.awake

    def _has_room(self, keys: bytes) -> bool:
        buffered = sum(viewer.buffered_bytes for viewer in self._terminal.viewers)
        return buffered + len(keys) <= MAX_BUFFERED_BYTES

    def _to_acknowledge(self) -> int:
        return max(0, self._received - len(self.buffer) - self._acknowledged)

    def _drop(self, count: int, code: str, detail: str) -> None:
        self._dropped += count
        self._cause = code, detail
        self._dropping_until = time.monotonic() + PASTE_GAP_SECONDS
        self._changes.notify()
