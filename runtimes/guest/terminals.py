"""Terminals. The agent owns each PTY, so it is part of the snapshot."""

import os
import signal

from runtimes.channel.flow import OUTPUT, TERMINAL_WINDOW_BYTES
from runtimes.guest import processes, ptys
from runtimes.guest.accounts import account_named
from runtimes.guest.keyboard import Keyboard
from runtimes.guest.loop import loop
from runtimes.guest.pumps import Source
from runtimes.guest.streams import Message, Stream
from runtimes.guest.window_sizes import window_sizes


class Terminal(Stream):
    window = TERMINAL_WINDOW_BYTES

    def __init__(self, stream_id: int, request: Message) -> None:
        super().__init__(stream_id, request)
        self._keys = Keyboard(self)
        self._source: Source | None = None
        self._master = -1
        self._pid = 0
        self._exit_code: int | None = None

    def start(self) -> None:
        account = account_named(self.request["user"])
        cwd = processes.directory_for(account, self.request)
        env = {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
        self._master, replica = ptys.open_pty(account, self.request)
        try:
            self._pid = processes.spawn(
                self.request["argv"],
                account=account,
                cwd=cwd,
                env=env | processes.environment_for(account, self.request),
                stdio=(replica, replica, replica),
                mark=processes.new_mark(),
                on_exit=self._on_exit,
                take_terminal=True,
            )
        finally:
            os.close(replica)
        self._keys.open(os.dup(self._master))
        self._source = Source(self, OUTPUT, os.dup(self._master), self._finish_if_done, merges=True)
        self.tell(started=True)

    def send(self, lane: int, data: bytes) -> None:
        super().send(lane, data)
        window_sizes.check_soon()

    def on_input(self, data: bytes) -> None:
        self._keys.write(data)

    def on_message(self, message: Message) -> None:
        if "cols" in message and self._master >= 0:
            window_sizes.check()
            ptys.set_size(self._master, message)
            window_sizes.check()

    def _on_exit(self, exit_code: int) -> None:
        self._exit_code = exit_code
        if self._source:
            self._source.drain()
        self._finish_if_done()

    def _finish_if_done(self) -> None:
        if self._exit_code is not None and self._source and self._source.ended:
            self.finish(exit_code=self._exit_code)

    def close(self) -> None:
        if self._master < 0:
            return
        os.close(self._master)
        self._master = -1
        self._keys.close()
        if self._source:
            self._source.close()
        if self._pid and self._exit_code is None:
            # gVisor sends no hang-up when the master closes. What ignores it, as under nohup, lives on.
            attached = [process.pid for process in processes.living() if process.session == self._pid]
            processes.send_signal(attached, signal.SIGHUP)
            processes.send_signal(attached, signal.SIGCONT)
            loop.later(processes.TERM_GRACE_SECONDS, self._kill_leader)

    def _kill_leader(self) -> None:
        if self._exit_code is None:
            processes.send_signal([self._pid], signal.SIGKILL)
