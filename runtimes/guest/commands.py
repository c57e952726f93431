"""A command: one program, its output, and its whole tree of processes."""

import os
import signal

from runtimes.channel.flow import ERRORS, OUTPUT
from runtimes.guest import processes, ptys, scripts
from runtimes.guest.accounts import Account, account_named
from runtimes.guest.keyboard import Keyboard
from runtimes.guest.loop import loop
from runtimes.guest.memory import guard, kills_by_kernel
from runtimes.guest.pumps import Sink, Source
from runtimes.guest.streams import Message, Stream
from runtimes.guest.window_sizes import window_sizes

# `program > >(tee log)` still writes for a moment after the command itself has exited.
LATE_OUTPUT_SECONDS = 0.05


class Command(Stream):
    def __init__(self, stream_id: int, request: Message) -> None:
        super().__init__(stream_id, request)
        self.mark = processes.new_mark()
        self.stdin = Sink(self)
        self.exit_code: int | None = None
        self.cancelled = False
        self._pid = 0
        self._sources: list[Source] = []
        self._kills_leftovers = request.get("leave_nothing")
        self._tree_gone = False
        self._signalled = 0
        self._kills_before = kills_by_kernel()
        self.long_script = ""

    def claim_script(self) -> None:
        if "script_id" in self.request:
            self.long_script = scripts.claim(self.request["script_id"])

    def start(self) -> None:
        self.claim_script()
        if self.long_script:
            self.request["argv"][self.request["script_index"]] = f". {self.long_script}"
        account = account_named(self.request["user"])
        cwd = processes.directory_for(account, self.request)
        child_fds: list[int] = []
        try:
            self.open_stdio(account, child_fds)
            self._pid = processes.spawn(
                self.request["argv"],
                account=account,
                cwd=cwd,
                env=processes.environment_for(account, self.request),
                stdio=(child_fds[0], child_fds[1], child_fds[2]),
                mark=self.mark,
                on_exit=self.on_exit,
                take_terminal="pty" in self.request,
            )
        finally:
            for fd in child_fds:
                os.close(fd)
        self.tell(started=True, pid=self._pid)

    def open_stdio(self, account: Account, child_fds: list[int]) -> None:
        """Add the program's three descriptors to `child_fds`, which is closed even if this fails."""
        if self.request["stdin"]:
            reading, writing = os.pipe()
            child_fds.append(reading)
            self.stdin.open(writing)
            os.fchown(reading, account.uid, account.uid)
        else:
            child_fds.append(os.open(os.devnull, os.O_RDONLY))
        for lane in (OUTPUT, ERRORS):
            reading, writing = os.pipe()
            child_fds.append(writing)
            self.collect(lane, reading)
            # Otherwise `echo > /dev/stderr` would be refused.
            os.fchown(writing, account.uid, account.uid)

    def collect(self, lane: int, fd: int) -> None:
        self._sources.append(Source(self, lane, fd, self._finish_if_done))

    def on_input(self, data: bytes) -> None:
        self.stdin.write(data)

    def on_input_end(self) -> None:
        self.stdin.when_drained(self.stdin.close)

    def on_message(self, message: Message) -> None:
        if message.get("cancel") and self.exit_code is None and not self.cancelled:
            self.cancelled = True
            self.end_processes()
        elif "signal" in message and self._pid and self.exit_code is None:
            self._signalled = message["signal"]
            processes.send_signal([-self._pid], message["signal"])

    def end_processes(self) -> None:
        processes.end_tree(self.mark, self.on_tree_gone, leader=self._pid)

    def on_tree_gone(self) -> None:
        self._tree_gone = True
        self._finish_if_done()

    def on_exit(self, exit_code: int) -> None:
        self.exit_code = exit_code
        self.stdin.close()
        if self._kills_leftovers and not self.cancelled:
            self.end_processes()
        self._finish_if_done()
        if self.result is None:
            loop.later(LATE_OUTPUT_SECONDS, self._drain)

    def _drain(self) -> None:
        for source in self._sources:
            source.drain()

    def _finish_if_done(self) -> None:
        if self.exit_code is None or not all(source.ended for source in self._sources):
            return
        if self._tree_gone or not (self.cancelled or self._kills_leftovers):
            by_kernel = self.exit_code == 128 + signal.SIGKILL and kills_by_kernel() > self._kills_before
            killed = by_kernel or self.mark in guard.killed_marks
            guard.killed_marks.discard(self.mark)
            signalled = bool(self._signalled) and self.exit_code == 128 + self._signalled
            self.finish(
                exit_code=self.exit_code, cancelled=self.cancelled, out_of_memory=killed, signalled=signalled
            )

    def close(self) -> None:
        if self.result is None:
            self.on_message({"cancel": True})
        self.stdin.close()
        for source in self._sources:
            source.discard()
        if self.long_script:
            scripts.remove(self.long_script)


class PtyCommand(Command):
    """On a PTY, but with its output kept as a command's is, and no screen."""

    _master = -1

    def open_stdio(self, account: Account, child_fds: list[int]) -> None:
        self._master, replica = ptys.open_pty(account, self.request["pty"])
        child_fds += (replica, os.dup(replica), os.dup(replica))
        self.stdin = Keyboard(self)
        self.stdin.open(os.dup(self._master))
        self.collect(OUTPUT, os.dup(self._master))

    def send(self, lane: int, data: bytes) -> None:
        super().send(lane, data)
        window_sizes.check_soon()

    def on_message(self, message: Message) -> None:
        if "cols" in message and self._master >= 0:
            window_sizes.check()
            ptys.set_size(self._master, message)
            window_sizes.check()
        super().on_message(message)

    def close(self) -> None:
        super().close()
        if self._master >= 0:
            os.close(self._master)
            self._master = -1
