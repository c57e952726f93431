"""The agent's main loop: takes the host's frames and hands each to its stream."""

import gc
import os
import time
from typing import NoReturn

from runtimes.channel import VERSION
from runtimes.channel.frames import MAX_PAYLOAD_BYTES, Decoder, Frame, Kind, pack, unpack
from runtimes.guest import boot, drafts, memory, processes, proxy, replaced, sudo
from runtimes.guest.accounts import UNPRIVILEGED
from runtimes.guest.commands import Command, PtyCommand
from runtimes.guest.connections import Port
from runtimes.guest.entries import ListDirectory, MakeDirectory, Move, Remove, Stat
from runtimes.guest.files import ReadFile, WriteFile
from runtimes.guest.idle_shells import ReleaseShells
from runtimes.guest.loop import loop
from runtimes.guest.memory import guard
from runtimes.guest.scripts import Script
from runtimes.guest.shells import ShellCommand
from runtimes.guest.ssh import Ssh
from runtimes.guest.streams import Message, Refused, Stream, uplink
from runtimes.guest.terminals import Terminal
from runtimes.guest.watches import ReadWatch, StartWatch, StopWatch

STREAM_TYPES: dict[str, type[Stream]] = {
    "command": Command,
    "pty_command": PtyCommand,
    "shell_command": ShellCommand,
    "script": Script,
    "release_shells": ReleaseShells,
    "terminal": Terminal,
    "read_file": ReadFile,
    "write_file": WriteFile,
    "list_directory": ListDirectory,
    "remove": Remove,
    "stat": Stat,
    "make_directory": MakeDirectory,
    "move": Move,
    "start_watch": StartWatch,
    "read_watch": ReadWatch,
    "stop_watch": StopWatch,
    "port": Port,
    "ssh": Ssh,
    "trust": proxy.Trust,
    "set_memory": memory.SetMemory,
}


class Unknown(Stream):
    """A request from a newer node, which this agent, restored from an old snapshot, does not know."""

    def start(self) -> None:
        raise Refused("agent_too_old", "This needs a newer agent. Restart the session from its files.")


class Agent:
    def __init__(self) -> None:
        self._decoder = Decoder()
        self._streams: dict[int, Stream] = {}
        self._proxy = proxy.Proxy(self._streams)
        self._connected = False

    def read_channel(self) -> None:
        try:
            data = os.read(0, MAX_PAYLOAD_BYTES)
        except BlockingIOError:
            return
        if not data:
            # The host is away. Polling an ended descriptor would spin.
            time.sleep(0.05)
        for frame in self._decoder.feed(data):
            if frame.kind == Kind.HELLO:
                self._on_hello(frame.epoch, unpack(frame.payload))
            elif frame.epoch != uplink.epoch:
                # An engine may still be passing on what an earlier node sent.
                continue
            elif frame.kind == Kind.PING:
                self._pong(frame)
            elif frame.kind == Kind.OPEN:
                request = unpack(frame.payload)
                opened = self._streams[frame.stream] = STREAM_TYPES.get(request["type"], Unknown)(
                    frame.stream, request
                )
                opened.attempt(opened.start)
            elif frame.kind == Kind.MESSAGE and frame.stream == 0:
                self._proxy.on_message(unpack(frame.payload))
            elif frame.kind == Kind.CLOSE and frame.stream in self._streams:
                closed = self._streams.pop(frame.stream)
                closed.attempt(closed.close)
            elif stream := self._streams.get(frame.stream):
                stream.attempt(self._deliver, stream, frame)

    def _on_hello(self, epoch: int, hello: Message) -> None:
        self._proxy.on_message({"accept": False})
        for stream in [stream for stream in self._streams.values() if stream.name is None]:
            self._streams.pop(stream.id).close()
        guard.start(hello["memory_bytes"])
        if hello["allow_root"] and not self._connected:
            sudo.serve()
        self._connected = True
        uplink.begin(epoch)
        kept = [{"id": s.id, "name": s.name, "received": s.received} for s in self._streams.values()]
        welcome = {"version": VERSION, "streams": kept, "trust": proxy.Trust.sha256}
        uplink.send(Kind.WELCOME, payload=pack(welcome))
        for stream in self._streams.values():
            stream.replay()

    def _pong(self, ping: Frame) -> None:
        answer: Message = {}
        request = unpack(ping.payload)
        if request.get("usage"):
            answer |= {"cpu_seconds": processes.cpu_seconds(), "memory_bytes": memory.used_bytes()}
        if request.get("busy"):
            living = processes.living()
            answer["busy"] = any(process.state == "R" for process in living)
            answer["only_shells"] = all(process.name in ("bash", "sh") for process in living)
        uplink.send(Kind.PONG, offset=ping.offset, payload=pack(answer))

    def _deliver(self, stream: Stream, frame: Frame) -> None:
        if frame.kind == Kind.ACK:
            outflow = stream.outflow(frame.lane)
            outflow.acknowledge(frame.offset)
            if stream.result is None and frame.lane in stream.on_credit:
                stream.on_credit[frame.lane]()
        elif stream.result is not None:
            return
        elif frame.kind == Kind.DATA:
            stream.received += len(frame.payload)
            stream.on_input(frame.payload)
        elif frame.kind == Kind.END:
            stream.on_input_end()
        elif frame.kind == Kind.MESSAGE:
            stream.on_message(unpack(frame.payload))


def main() -> NoReturn:
    boot.prepare_system()
    if not UNPRIVILEGED:
        replaced.sweep()
    drafts.erase_abandoned()
    processes.watch_children()
    os.set_blocking(0, False)
    os.set_blocking(1, False)
    loop.readers[0] = Agent().read_channel
    gc.freeze()
    while True:
        try:
            loop.run_once()
        except Exception as error:
            # If PID 1 exits, every process of the session goes with it.
            uplink.notify(notice="agent_error", detail=repr(error)[:500])
            time.sleep(0.01)
