"""Keeps one Jupyter kernel, and runs the cells that `client` sends. It runs in the image's own Python.

It lasts as long as its kernel, so that no execution has to import jupyter_client. Each request and reply is a
line of JSON. A snapshot holds an old copy of this program, so their format must not change.
"""

from __future__ import annotations

import asyncio
import importlib.util
import json
import os
import socket
import sys
from typing import Any

import zmq
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec

MAX_REQUEST_BYTES = 16 * 1024 * 1024
START_SECONDS = 300
LAST_OUTPUT_SECONDS = 0.05
INTERRUPT_SECONDS = 3
# The history's database would be shared by every kernel, and locked by each.
OPTIONS = ("--HistoryManager.enabled=False", "--InteractiveShell.display_page=True")
SET_VARIABLES = (
    "(lambda env: (env.update({!r}), [env.pop(name, 0) for name in {!r}]))(__import__('os').environ)"
)


class Manager(AsyncKernelManager):
    kernel_spec = KernelSpec(
        argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", *OPTIONS],
        language="python",
    )


class Caller:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer

    async def tell(self, kind: str, **fields: Any) -> None:
        """One that has been cancelled may be gone, while its cell runs on."""
        if not self._writer.is_closing():
            self._writer.write(json.dumps({"type": kind, **fields}).encode() + b"\n")
            await asyncio.gather(self._writer.drain(), return_exceptions=True)


class Kernel:
    def __init__(self) -> None:
        # Abstract sockets, which no `rm -rf /tmp/*` removes and which are not among the session's ports.
        self._manager = Manager(transport="ipc", ip=f"@stockade-jupyter-{os.getpid()}")
        self._turn = asyncio.Lock()
        self._env = dict(os.environ)
        self._is_new = True
        self._deleted = self._is_dead = False
        self._running: Caller | None = None
        self._messages: asyncio.Queue[dict[str, Any]] = asyncio.Queue(maxsize=1)

    async def run(self, listener: socket.socket, cwd: str) -> None:
        with open(os.devnull, "wb") as nowhere:
            await self._manager.start_kernel(cwd=cwd, stdout=nowhere, stderr=nowhere)
            self._client = self._manager.client()
            # With a limit, a flood of output would drop messages, among them the one that ends a cell.
            self._client.context.setsockopt(zmq.RCVHWM, 0)
            self._client.start_channels(stdin=False, hb=False, control=False)
            await self._client.wait_for_ready(START_SECONDS)
            os.dup2(nowhere.fileno(), 2)
        self._manager.cleanup_connection_file()
        await asyncio.start_unix_server(self._serve, sock=listener, limit=MAX_REQUEST_BYTES)
        self._readers = [asyncio.create_task(read()) for read in (self._read_output, self._discard_replies)]
        status = await asyncio.get_running_loop().run_in_executor(
            None, self._manager.provisioner.process.wait
        )
        self._is_dead = True
        if caller := self._running:
            await asyncio.sleep(LAST_OUTPUT_SECONDS)
            await caller.tell("died", status=status, deleted=self._deleted)
        # At once, which closes every connection. Those that were queued then start another kernel.
        os._exit(0)

    async def _read_output(self) -> None:
        while True:
            message = await self._client.get_iopub_msg()
            if self._running:
                await self._messages.put(message)
            # A read that finds a message does not yield, so a flood would hold up an interrupt.
            await asyncio.sleep(0)

    async def _discard_replies(self) -> None:
        """An interrupted cell may get none, so its end is taken from the kernel's status."""
        while True:
            await self._client.get_shell_msg()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            if json.loads(await reader.readline())["delete"]:
                self._deleted = True
                await self._manager.signal_kernel(9)
                await asyncio.Event().wait()
            async with self._turn:
                # The code is sent only now, so none runs for a client that was cancelled while it waited.
                await (caller := Caller(writer)).tell("turn")
                if (line := await reader.readline()).endswith(b"\n") and not self._is_dead:
                    await self._execute(json.loads(line), reader, caller)
        finally:
            writer.close()

    async def _execute(self, request: dict[str, Any], reader: asyncio.StreamReader, caller: Caller) -> None:
        self._running, interrupting, count = caller, None, None
        await caller.tell("began", new=self._is_new)
        self._is_new = False
        self._set_variables(request["env"])
        cell = self._client.execute(request["code"], allow_stdin=False, stop_on_error=False)
        while True:
            message = await self._messages.get()
            kind, content = message["msg_type"], message["content"]
            # Whatever its parent, since a thread's output keeps that of the cell that started the thread.
            if kind == "stream":
                await caller.tell("stream", name=content["name"], text=content["text"])
            elif message["parent_header"].get("msg_id") != cell:
                continue
            elif kind == "execute_input":
                count = content["execution_count"]
                # Not sooner: a kernel ignores an interrupt between two cells.
                interrupting = asyncio.create_task(self._interrupt_at_end_of(reader))
            elif kind in ("execute_result", "display_data"):
                await caller.tell("result", main=kind == "execute_result", data=content["data"])
            elif kind == "error":
                await caller.tell("error", content=content)
            elif kind == "status" and content["execution_state"] == "idle":
                break
        self._running = None
        if interrupting:
            interrupting.cancel()
        await caller.tell("ended", count=count)

    def _set_variables(self, env: dict[str, str]) -> None:
        """Only what has changed since the last cell, so that the code's own changes stay."""
        changed = {name: value for name, value in env.items() if self._env.get(name) != value}
        removed = [name for name in self._env if name not in env]
        if changed or removed:
            self._client.execute(SET_VARIABLES.format(changed, removed), silent=True, stop_on_error=False)
        self._env = env

    async def _interrupt_at_end_of(self, reader: asyncio.StreamReader) -> None:
        """A client cancels by closing its side of the connection."""
        await asyncio.gather(reader.read(), return_exceptions=True)
        while True:
            await self._manager.interrupt_kernel()
            # IPython swallows one that comes in its own hooks, and so does a bare `except`.
            await asyncio.sleep(INTERRUPT_SECONDS)


async def main(listener: str, cwd: str) -> None:
    if not importlib.util.find_spec("ipykernel"):
        raise ModuleNotFoundError("No module named 'ipykernel'")
    await Kernel().run(socket.socket(fileno=int(listener)), cwd)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
