"""`stockade attach`. All that it draws has been through the node's filter."""

import asyncio
import json
import os
import signal
import sys
import termios
import tty
from argparse import Namespace
from contextlib import suppress
from typing import Any

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from stockade import Client, Unavailable
from stockade.cli.common import RETRY_SECONDS, Failure, label, print_json, warn, with_client
from stockade.cli.sockets import DENIED, GONE, first_of, open_socket

# Whatever the program had turned on: the other screen, mouse and focus reports, pasting, keys and colours.
RESTORE = (
    b"\x1b[?1049l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l\x1b[?2026l"
    b"\x1b[?1l\x1b>\x1b(B\x0f\x1b[4l\x1b[?7h\x1b[0m\x1b[0 q\x1b[?25h\x1b7\x1b[r\x1b8\r\n"
)
LEAST, MOST_COLS, MOST_ROWS = 2, 500, 200


def _size() -> dict[str, int]:
    cols, rows = os.get_terminal_size(0)
    return {"cols": min(max(cols or 80, LEAST), MOST_COLS), "rows": min(max(rows or 24, LEAST), MOST_ROWS)}


def _draw(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.flush()


@with_client()
def attach(client: Client, arguments: Namespace) -> int:
    key = arguments.detach_key.upper()
    if len(key) != 1 or not "@" <= key <= "_" or key in "[MIJ":
        raise Failure("The detach key is a letter other than I, J or M, or one of @ \\ ] ^ _.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Failure("attach needs a terminal. In a script, use `stockade run`.")
    path = f"/sessions/{client.session(arguments.session).id}/terminals"
    terminal = _choose(client, path, arguments)
    warn(f"Attaching to terminal {terminal[:8]}. Ctrl-{key} detaches.")
    modes = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSANOW)
        asyncio.run(_Viewer(client, terminal, bytes([ord(key) & 0x1F])).view())
    finally:
        _draw(RESTORE)
        termios.tcsetattr(0, termios.TCSADRAIN, modes)
    now = client.request("GET", f"{path}/{terminal}")
    if arguments.json:
        print_json(now)
    else:
        warn(
            "Detached. It goes on running."
            if now["state"] == "running"
            else f"The terminal's state is {now['state']}."
        )
    return int(now["exit_code"] or now["state"] == "lost")


def _choose(client: Client, path: str, arguments: Namespace) -> str:
    found: list[dict[str, Any]] = []
    page: dict[str, Any] = {"next": None}
    while not arguments.new and (page["next"] or "items" not in page):
        page = client.request("GET", path, limit=500, cursor=page["next"])
        found += [each for each in page["items"] if each["state"] == "running"]
    ids = [str(each["id"]) for each in found if each["id"].startswith(arguments.terminal or "")]
    if arguments.terminal and not ids:
        raise Failure(
            f"No terminal of the session that is running has the id {arguments.terminal}.", "not_found"
        )
    return ids[-1] if ids else str(client.request("POST", path, _size())["id"])


class _Viewer:
    def __init__(self, client: Client, terminal: str, detach: bytes) -> None:
        self._client, self._path, self._detach = client, f"/ws/terminals/{terminal}", detach
        self._outgoing: asyncio.Queue[bytes | str] = asyncio.Queue()
        self._leaving = asyncio.Event()

    async def view(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(0, self._on_keys)
        loop.add_signal_handler(signal.SIGWINCH, self._on_resize)
        loop.add_signal_handler(signal.SIGTERM, self._leaving.set)
        await first_of(self._stay_connected(), self._leaving.wait())

    def _on_keys(self) -> None:
        data = b""
        with suppress(OSError):
            data = os.read(0, 65536)
        keys, detach, _ = data.partition(self._detach)
        if keys:
            self._outgoing.put_nowait(keys)
        if detach or not data:
            asyncio.get_running_loop().remove_reader(0)
            # What was typed just before must still get there.
            asyncio.get_running_loop().call_later(0.05, self._leaving.set)

    def _on_resize(self) -> None:
        self._outgoing.put_nowait(json.dumps({"type": "resize", **_size()}))

    async def _stay_connected(self) -> None:
        failures = 0
        while True:
            try:
                async with open_socket(self._client, self._path) as socket:
                    failures = 0
                    self._on_resize()
                    await first_of(self._show(socket), self._send(socket))
                    return
            except ConnectionClosed as closed:
                if closed.rcvd and closed.rcvd.code in (DENIED, GONE):
                    raise Failure("The terminal is gone, or you may no longer see it.", "closed") from None
            except Unavailable:
                if (failures := failures + 1) > RETRY_SECONDS:
                    raise
            await asyncio.sleep(1)

    async def _send(self, socket: ClientConnection) -> None:
        while True:
            await socket.send(await self._outgoing.get())

    async def _show(self, socket: ClientConnection) -> None:
        ended = False
        while True:
            try:
                # Its last output may come just after the news of its end.
                frame = await asyncio.wait_for(socket.recv(), 0.1 if ended else None)
            except TimeoutError:
                return
            if isinstance(frame, bytes):
                _draw(frame)
                await socket.send(json.dumps({"type": "ack", "bytes": len(frame)}))
            elif (message := json.loads(frame))["type"] == "state":
                ended = message["terminal"] != "running"
            elif message["type"] == "error" or message.get("code") == "input_full":
                raise Failure(label(message["detail"]), message["code"])
