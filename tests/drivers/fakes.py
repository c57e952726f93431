"""A runtime that misbehaves on purpose, under a real node."""

import asyncio
import functools
import os
import socket
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass

from runtimes.base.errors import RuntimeFailure
from runtimes.base.layout import Layout
from runtimes.base.node_settings import NodeSettings
from runtimes.channel.frames import Decoder, Frame, Kind, encode, pack
from runtimes.drivers.contract import Inspection
from runtimes.node import daemon
from runtimes.node.leases import clock
from runtimes.protocol.client import NodeClient
from runtimes.protocol.commands import StartCommand
from runtimes.protocol.leases import GrantLeases, Lease
from runtimes.protocol.lifecycle import GetStatuses, Launch
from runtimes.protocol.node import GetProcessInfo
from runtimes.protocol.programs import Argv
from runtimes.protocol.specs import Limits, Spec

SPEC = Spec("default", "", Limits(cpus=1, memory_mb=256, disk_mb=64, processes=64, output_mb=4), {}, True)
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

    async def set_cpu_weight(self, session, weight):
        """It comes at any time, so it is not among `calls`."""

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
        self.session = uuid.uuid4()

    async def call(self, request):
        return await asyncio.to_thread(self._client.call, request)

    async def order(self, kind, generation, operation, leased=True, **fields):
        if kind is Launch:
            fields.setdefault("spec", SPEC)
            if leased:
                await self.lease(generation, revision=generation)
        return await self.call(kind(self.session, generation, operation, **fields))

    async def lease(self, generation, revision, run=None, **fields):
        lease = Lease(generation, revision, clock() + 600, **fields)
        await self.call(GrantLeases(run or (await self.call(GetProcessInfo())).run, {self.session: lease}))

    async def status(self):
        return (await self.call(GetStatuses([self.session], settled=True)))[self.session]

    async def run(self, generation=1):
        request = StartCommand(
            self.session,
            generation=generation,
            command=uuid.uuid4(),
            program=Argv(argv=["true"]),
            timeout_seconds=0.2,
            wait_seconds=30,
            preview_bytes=100,
        )
        return (await self.call(request)).outcome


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
