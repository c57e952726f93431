"""A runtime that misbehaves on purpose, under a real node."""

import asyncio
import functools
import os
import socket
import time
import uuid
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass

from runtimes.base.errors import RuntimeFailure
from runtimes.base.layout import Layout
from runtimes.base.node_settings import NodeSettings
from runtimes.channel.frames import Decoder, Frame, Kind, encode, pack
from runtimes.drivers.contract import Inspection
from runtimes.node import daemon
from runtimes.protocol.client import NodeClient
from runtimes.protocol.leases import Lease
from runtimes.protocol.specs import Limits, Spec

SPEC = asdict(
    Spec("default", "", Limits(cpus=1, memory_mb=256, disk_mb=64, processes=64, output_mb=4), {}, True)
)
WELCOME = {"version": 1, "streams": []}


@dataclass
class Pipe:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def close(self):
        self.writer.close()


class FakeRuntime:
    """Its agent greets and answers pings. To an OPEN it answers with `on_open(frame)`, which gives bytes."""

    name = "gvisor"

    def __init__(self):
        self.calls, self.failing, self.alive, self.agents = [], set(), set(), []
        self.welcome, self.on_open = WELCOME, lambda frame: b""

    def __getattr__(self, name):
        async def call(session=None, *arguments, **options):
            self.calls.append(name)
            if name in self.failing:
                raise RuntimeFailure(f"{name} failed on purpose.")
            if name in ("start", "restore"):
                self.alive.add(session)
            elif name in ("stop", "destroy"):
                self.alive.discard(session)
            return {"image": "sha256:fake"}

        return call

    async def sessions(self):
        return list(self.alive)

    async def copy_output(self, *arguments):
        raise RuntimeFailure("It never freezes.")

    async def inspect(self, session):
        return Inspection(alive=session in self.alive)

    async def connect(self, session):
        ours, theirs = socket.socketpair()
        self.agents.append(
            asyncio.create_task(self._agent(Pipe(*await asyncio.open_connection(sock=theirs))))
        )
        return Pipe(*await asyncio.open_connection(sock=ours))

    async def _agent(self, pipe):
        decoder = Decoder()
        try:
            while data := await pipe.reader.read(65536):
                for frame in decoder.feed(data):
                    if frame.kind == Kind.HELLO:
                        pipe.writer.write(
                            encode(Frame(frame.epoch, Kind.WELCOME, payload=pack(self.welcome)))
                        )
                    elif frame.kind == Kind.PING:
                        pipe.writer.write(encode(frame._replace(kind=Kind.PONG)))
                    elif frame.kind == Kind.OPEN and b'"trust"' not in frame.payload:
                        pipe.writer.write(self.on_open(frame))
        except ConnectionError:
            pass
        finally:
            pipe.close()


class Caller:
    def __init__(self, layout):
        self._client = NodeClient(layout.node_socket)
        self.session = uuid.uuid4().hex

    async def call(self, name, **arguments):
        return await asyncio.to_thread(self._client.call, name, **arguments)

    async def order(self, kind, generation, operation, leased=True, **arguments):
        defaults = {
            "launch": {"spec": SPEC, "hold_until": 0},
            "suspend": {"memory": True, "force": False, "if_quiet_seconds": None},
        }
        order = {
            "generation": generation,
            "operation": operation,
            "arguments": defaults.get(kind, {}) | arguments,
        }
        if kind == "launch" and leased:
            await self.lease(generation, revision=generation)
        return await self.call("order", session=self.session, kind=kind, **order)

    async def lease(self, generation, revision, run=None, **fields):
        lease = asdict(Lease(generation, revision, time.time() + 600)) | fields
        run = run or (await self.call("current_run"))["run"]
        await self.call("take_leases", run=run, leases={self.session: lease})

    async def status(self):
        return (await self.call("statuses", sessions=[self.session], settled=True))[self.session]

    async def run(self, generation=1):
        return await self.call(
            "start_command",
            session=self.session,
            generation=generation,
            command=uuid.uuid4().hex,
            request={"env": {}, "stdin": False},
            stdin=None,
            timeout_seconds=0.2,
            wait_seconds=30,
            preview_bytes=100,
        )


@asynccontextmanager
async def node_on(runtime, folder):
    layout = Layout(folder, folder / "store")
    layout.node.mkdir(exist_ok=True)
    layout.node_socket.unlink(missing_ok=True)
    serving = asyncio.create_task(daemon.run(layout, [runtime], NodeSettings(agent_seconds=1), os.getuid()))
    while not layout.node_socket.exists() and not serving.done():
        await asyncio.sleep(0.01)
    try:
        yield Caller(layout)
    finally:
        serving.cancel()


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run
