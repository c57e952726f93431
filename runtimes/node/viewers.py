"""One viewer of a terminal. A slow one is skipped and later repainted, and never holds up the program."""

import asyncio

from runtimes.base.waiting import Changes, first_of, in_background
from runtimes.channel.frames import CHUNK_BYTES
from runtimes.node.session import Session
from runtimes.node.terminals import Terminal
from runtimes.node.viewer_input import ViewerInput
from runtimes.protocol.errors import NodeError
from runtimes.protocol.terminals import Ack, Blocked, FromViewer, Reflow, Resize, ToViewer, ViewerState
from runtimes.protocol.wire import Peer

MAX_UNACKED_BYTES = 256 * 1024
CAUGHT_UP_BYTES = 32 * 1024
# A repaint or a resize can take milliseconds of the thread that every session shares.
PAUSE_SECONDS = 0.03


class Viewer:
    def __init__(self, session: Session, terminal: Terminal, peer: Peer[ToViewer, FromViewer]) -> None:
        self._session, self._terminal, self._peer = session, terminal, peer
        self._changes = Changes()
        self._output = bytearray()
        self._messages: list[ToViewer] = []
        self._blocked: set[str] = set()
        self._unacked = 0
        self._needs_repaint = True
        self._sent_state: ViewerState | None = None
        self._closed = self._replaced = False
        self._reflows = False
        self._input = ViewerInput(session, terminal, peer)

    async def serve(self) -> None:
        self._terminal.viewers.add(self)
        delivering = in_background(self._input.deliver())
        try:
            await first_of(self._send(), self._listen(), self._input.request_wakes(), self._input.report())
        except ConnectionError:
            await self._input.finish()
            raise
        finally:
            delivering.cancel()
            self._terminal.remove_viewer(self)

    def show(self, output: bytes, blocked: list[str]) -> None:
        self._blocked.update(blocked)
        if self._unacked + len(self._output) + len(output) > MAX_UNACKED_BYTES:
            self._request_repaint()
        elif not self._needs_repaint:
            self._output += output
        self._changes.notify()

    def before_resize(self) -> None:
        # A repaint would replace the viewer's scrollback with the little that the node keeps.
        if not self._reflows:
            self._request_repaint()
        elif self._output:
            self._queue(bytes(self._output))
        self._changes.notify()

    def _request_repaint(self) -> None:
        self._output.clear()
        self._needs_repaint = True

    def close(self, *, replaced: bool = False) -> None:
        self._closed, self._replaced = True, replaced or self._replaced
        self._changes.notify()

    @property
    def buffered_bytes(self) -> int:
        return len(self._input.buffer)

    def on_terminal_ended(self, unread_bytes: int) -> None:
        self._input.on_terminal_ended(unread_bytes)

    def on_session_changed(self) -> None:
        self._terminal.apply_size()
        self._input.on_session_changed()
        self._changes.notify()

    def _state(self) -> ViewerState:
        screen = self._terminal.screen
        return ViewerState(self._session.record.phase, self._terminal.record.state, screen.cols, screen.rows)

    def _can_repaint(self) -> bool:
        return self._needs_repaint and self._unacked <= CAUGHT_UP_BYTES

    def _has_updates(self) -> bool:
        waiting = self._closed or self._output or self._messages or self._blocked
        return bool(waiting or self._can_repaint() or self._state() != self._sent_state)

    def _queue(self, output: bytes) -> None:
        """Output follows the state with the size that it was written for."""
        if self._state() != self._sent_state:
            self._sent_state = self._state()
            self._messages.append(self._sent_state)
        self._messages += (output[at : at + CHUNK_BYTES] for at in range(0, len(output), CHUNK_BYTES))
        self._unacked += len(output)
        self._output.clear()

    async def _send(self) -> None:
        while await self._changes.until(self._has_updates) and not self._closed:
            repainting = self._can_repaint()
            output = await self._terminal.screen.repaint() if repainting else bytes(self._output)
            if self._closed:
                # Its terminal's files may have gone meanwhile.
                break
            # Nothing is awaited from here until the output is cleared, or what came meanwhile would be lost.
            self._queue(output)
            self._needs_repaint &= not repainting
            messages, self._messages = self._messages, []
            messages += (Blocked(kind) for kind in sorted(self._blocked))
            self._blocked.clear()
            await self._peer.send(*messages)
            if repainting:
                await asyncio.sleep(PAUSE_SECONDS)
        if self._replaced:
            # A plain end would tell the client that the terminal is gone, and it would not reconnect.
            raise NodeError("interrupted", "The terminal was rolled back, or has moved. Connect again.")

    async def _listen(self) -> None:
        while True:
            message = await self._peer.receive()
            if isinstance(message, bytes):
                await self._input.add(message)
            elif isinstance(message, Ack):
                self._unacked = max(0, self._unacked - message.bytes)
                self._changes.notify()
            elif isinstance(message, Resize):
                self._terminal.want_size(self, message.cols, message.rows)
                await asyncio.sleep(PAUSE_SECONDS)
            elif isinstance(message, Reflow):
                self._reflows = True
            else:
                # Or they would be typed into whatever is there when someone else wakes it.
                self._input.drop_buffer(message.code, message.detail)
