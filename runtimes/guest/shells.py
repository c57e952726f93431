"""Persistent shells, whose directory and variables carry over from one command to the next.

Each is an interactive bash on pipes: only that kind survives a syntax error, and drops the rest of a command
on an interrupt. A command is a sourced file with FIFOs of its own, so no output can pass for a status.
"""

import os
import shlex
import signal
from collections.abc import Callable
from contextlib import suppress

from runtimes.channel.flow import ERRORS, OUTPUT
from runtimes.guest import image, processes
from runtimes.guest.accounts import WORKSPACE, Account, account_named
from runtimes.guest.boot import RUN_FOLDER
from runtimes.guest.commands import Command
from runtimes.guest.loop import loop
from runtimes.guest.streams import Message, Refused

MAX_SHELLS = 32
INTERRUPT_SECONDS = 3.0
# A trap runs before the command's next step. Without it, killing `a` in `a; b` would let `b` run.
SET_UP = "set +H +m +o history; unset HISTFILE MAILCHECK; PS1= PS2=; trap 'builtin kill -INT $$' USR1\n"
OPTIONS = ("--norc", "--noprofile", "--noediting", "-i")

_shells: dict[str, "Shell"] = {}


class Shell:
    def __init__(self, name: str, account: Account, request: Message) -> None:
        self.name, self.account = name, account
        # Not its pid, which the same shell may have again after a fresh start.
        self.id = os.urandom(8).hex()
        self.command: ShellCommand | None = None
        # The variables that it has been sent. A credential that is added later must reach it too.
        self.env: dict[str, str] = request["env"]
        self._buffer = b""
        self._on_done: Callable[[], None] | None = None
        self._deleted_directory = ""
        child_stdin, self._input = os.pipe()
        self._statuses, child_stdout = os.pipe()
        devnull = os.open(os.devnull, os.O_WRONLY)
        try:
            self.pid = processes.spawn(
                ["/bin/bash", *OPTIONS],
                account=account,
                cwd=WORKSPACE,
                env=processes.environment_for(account, request),
                stdio=(child_stdin, child_stdout, devnull),
                mark=processes.new_mark(),
                on_exit=self._on_exit,
            )
        except BaseException:
            os.close(self._input)
            os.close(self._statuses)
            raise
        finally:
            for fd in (child_stdin, child_stdout, devnull):
                os.close(fd)
        os.set_blocking(self._input, False)
        os.set_blocking(self._statuses, False)
        loop.readers[self._statuses] = self._read_statuses
        self.send_line(SET_UP)

    def send_line(self, line: str) -> None:
        with suppress(BrokenPipeError, BlockingIOError):
            os.write(self._input, os.fsencode(line))

    def when_done(self, callback: Callable[[], None], then: str = "") -> None:
        """Call back once it has run every line sent so far, and is about to run `then`."""
        self._on_done = callback
        self.send_line(f"\\builtin echo done; {then}\n")

    def _call_back(self) -> None:
        callback, self._on_done = self._on_done, None
        if callback:
            callback()

    def leave_deleted_directory(self, deleted_directory: str, folder: str) -> None:
        """Leave a deleted directory until its next command."""
        self._deleted_directory = deleted_directory
        self.send_line(f'__stockade=("${{PWD-}}" "${{OLDPWD-}}"); \\builtin cd {folder} || :\n')

    def return_to_deleted_directory(self) -> None:
        """Recreate the directory for a moment, so that the shell ends up in a deleted one, as on Linux."""
        if not (path := self._deleted_directory):
            return
        self._deleted_directory, missing, folder = "", [], path
        while not os.path.lexists(folder):
            missing.append(folder)
            folder = os.path.dirname(folder)
        steps = [f"\\builtin cd {shlex.quote(path)}"]
        if missing:
            make, remove = f"mkdir -p {shlex.quote(path)}", f"rmdir {shlex.join(missing)}"
            steps = [f"\\builtin command -p {make}", *steps, f"\\builtin command -p {remove}"]
        names = "PWD=${__stockade[0]} OLDPWD=${__stockade[1]}; \\builtin unset __stockade"
        self.send_line(f"{' && '.join(steps)} || :; {names}\n")

    def _read_statuses(self) -> None:
        try:
            data = os.read(self._statuses, 4096)
        except BlockingIOError:
            return
        if not data:
            del loop.readers[self._statuses]
        *lines, self._buffer = (self._buffer[-64:] + data).split(b"\n")
        for line in lines:
            if line == b"done":
                self._call_back()
            mark, _, status = line.decode(errors="replace").partition(" ")
            if self.command and mark == str(self.command.mark):
                if status == "began":
                    self.command.on_began()
                elif status.isdecimal():
                    self.command.on_exit(int(status))

    def _on_exit(self, exit_code: int) -> None:
        del _shells[self.name]
        loop.readers.pop(self._statuses, None)
        os.close(self._statuses)
        os.close(self._input)
        self._call_back()
        if self.command:
            self.command.on_exit(exit_code)


def idle() -> list[Shell]:
    return [shell for shell in _shells.values() if shell.command is None]


def _shell_for(request: Message) -> Shell:
    name, account = request["shell"], account_named(request["user"])
    if name not in _shells:
        if not image.shell().endswith("/bash"):
            raise Refused(
                "no_bash", "A lasting shell needs bash, and this image has none. Leave out `shell`."
            )
        if len(_shells) >= MAX_SHELLS:
            raise Refused("too_many_shells", f"A session may have {MAX_SHELLS} shells. Run `exit` in one.")
        _shells[name] = Shell(name, account, request)
    shell = _shells[name]
    if shell.account != account:
        raise Refused("shell_user", f"The shell {name} belongs to {shell.account.name}.")
    if shell.command:
        raise Refused("shell_busy", f"The shell {name} is running a command. Wait for it or cancel it.")
    return shell


class ShellCommand(Command):
    _shell: Shell | None = None
    _held_stdin: int | None = None

    def start(self) -> None:
        self.claim_script()
        shell = _shell_for(self.request)
        script = self._script(shell)
        shell.env = self.request["env"]
        with open(self._path("script"), "w", encoding="utf-8") as file:
            file.write(script)
        for lane, name in ((OUTPUT, "out"), (ERRORS, "err")):
            self.collect(lane, self._open_fifo(name, shell.account, os.O_RDONLY))
        stdin = os.devnull
        if self.request["stdin"]:
            stdin = self._path("in")
            self._held_stdin = self._open_fifo("in", shell.account, os.O_RDWR)
        self._shell, shell.command = shell, self
        shell.return_to_deleted_directory()
        shell.send_line(
            f"\\builtin ulimit -S -m {self.mark // 1024}; "
            f"{{ \\builtin echo {self.mark} began >&99; \\builtin source {self._path('script')} 99>&-; }}"
            f" 99>&1 <{stdin} >|{self._path('out')} 2>|{self._path('err')}\n"
        )
        self._ask_for_status(shell)
        self.tell(started=True, shell_id=shell.id)

    def _script(self, shell: Shell) -> str:
        before = processes.environment_for(shell.account, {"env": shell.env})
        now = processes.environment_for(shell.account, self.request)
        changed = {name: value for name, value in now.items() if before.get(name) != value}
        # All on the first line, so that bash's errors give the command's own line numbers.
        steps = [f"\\builtin unset -v {shlex.quote(name)}; " for name in before if name not in now]
        steps += [
            f"\\builtin export {shlex.quote(f'{name}={value}')}; "
            for name, value in (changed | self.request["exports"]).items()
        ]
        if self.request.get("cwd"):
            directory = processes.directory_for(account_named(self.request["user"]), self.request)
            steps.append(f"\\builtin cd {shlex.quote(directory)}; ")
        script = f"\\builtin source {self.long_script}" if self.long_script else str(self.request["script"])
        return "".join(steps) + script + "\n"

    def _path(self, name: str) -> str:
        return f"{RUN_FOLDER}/{self.mark - processes.FIRST_MARK >> 10}.{name}"

    def _open_fifo(self, name: str, account: Account, mode: int) -> int:
        os.mkfifo(self._path(name), 0o600)
        os.chown(self._path(name), account.uid, account.uid)
        return os.open(self._path(name), mode | os.O_NONBLOCK)

    def _ask_for_status(self, shell: Shell) -> None:
        shell.send_line(f"\\builtin echo {self.mark} $?\n")

    def on_began(self) -> None:
        # Only now: if the input ended before the shell opened the FIFO, its open would wait for ever.
        if self._held_stdin is not None:
            fd, self._held_stdin = self._held_stdin, None
            self.stdin.open(fd)

    def end_processes(self) -> None:
        if (shell := self._shell) is None:
            return
        processes.send_signal([shell.pid], signal.SIGUSR1)
        # The shell's own `read` waits on through a trap.
        self.stdin.close()
        processes.end_tree(self.mark, lambda: self._await_shell(shell), exclude=shell.pid)
        loop.later(INTERRUPT_SECONDS, lambda: self._kill_shell(shell))

    def _await_shell(self, shell: Shell) -> None:
        if shell.command is self:
            # An interrupt may have thrown away the line that asked.
            self._ask_for_status(shell)
        else:
            self.on_tree_gone()

    def _kill_shell(self, shell: Shell) -> None:
        if shell.command is self:
            processes.send_signal([shell.pid], signal.SIGKILL)

    def on_exit(self, exit_code: int) -> None:
        self._clean_up()
        if self._shell:
            self._shell.command = None
            if self.cancelled:
                # Once more, for what the shell started between the first sweep and the interrupt.
                processes.end_tree(self.mark, self.on_tree_gone, exclude=self._shell.pid)
        super().on_exit(exit_code)

    def close(self) -> None:
        super().close()
        if self._shell is None:
            self._clean_up()

    def _clean_up(self) -> None:
        self.on_began()
        for name in ("script", "in", "out", "err"):
            with suppress(FileNotFoundError):
                os.unlink(self._path(name))
