"""Checking what a caller asks to run."""

import re
import shlex
from dataclasses import dataclass
from functools import partial

from runtimes.protocol.commands import Description
from runtimes.protocol.kernels import Cell
from runtimes.protocol.programs import Argv, PtyArgv, ShellScript, Size
from sessions.core import validation
from sessions.core.errors import Invalid, TooLarge
from sessions.work import programs

MAX_STDIN_BYTES = 1024 * 1024

_SHELL_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
_SHELL_PROGRAM = re.compile(r"(.*/)?(ba|da)?sh")
_OPTIONS_WITH_C = re.compile(r"-[a-z]*c[a-z]*")


@dataclass(frozen=True)
class Request:
    """A command as the node takes it."""

    script: str
    program: Argv | PtyArgv | ShellScript | Cell
    stdin: bytes | None
    timeout_seconds: float | None
    about: Description | None = None

    @classmethod
    def checked(
        cls,
        *,
        command: str | None = None,
        argv: list[str] | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str = "user",
        stdin: str | bool | None = None,
        timeout_seconds: float | None = None,
        shell: str | None = None,
        leave_nothing: bool = False,
        pty: Size | None = None,
        about: Description | None = None,
    ) -> "Request":
        """`stdin` is all of its input, or True to keep that open. `leave_nothing` ends its children.

        `pty` is the size of one to run on. With `about`, `processes` lists it.
        """
        script = _script(command, argv, in_shell=shell is not None)
        env, has_input = env or {}, stdin not in (None, False)
        programs.check_context(user=user, cwd=cwd, env=env)
        program: Argv | ShellScript
        if shell is None:
            argv, index = argv or ["/bin/bash", "-c", script], _script_index(argv) if argv else 2
            kind = partial(PtyArgv, pty=pty, stdin=True) if pty else partial(Argv, stdin=has_input)
            program = kind(
                user=user, cwd=cwd, env=env, argv=argv, script_index=index, leave_nothing=leave_nothing
            )
        elif _SHELL_NAME.fullmatch(shell):
            program = ShellScript(
                user=user, cwd=cwd, shell=shell, script=script, stdin=has_input, exports=env
            )
        else:
            raise Invalid("shell", "It must be 1 to 64 letters, digits, or . _ -")
        return cls(
            script,
            program,
            checked_input(stdin.encode()) if isinstance(stdin, str) else None,
            checked_timeout(timeout_seconds),
            about,
        )


def _script(command: str | None, argv: list[str] | None, *, in_shell: bool) -> str:
    if command is not None and argv is None:
        return validation.argument("command", command, validation.MAX_COMMAND_BYTES)
    if argv is None or command is not None:
        raise Invalid("command", "Give either `command` or `argv`.")
    if not argv or not argv[0]:
        raise Invalid("argv", "It must start with a program's name.")
    if in_shell or (index := _script_index(argv)) is None:
        return validation.argument("argv", shlex.join(argv))
    validation.argument("argv", argv[index], validation.MAX_COMMAND_BYTES)
    validation.argument("argv", shlex.join([*argv[:index], *argv[index + 1 :]]))
    return shlex.join(argv)


def _script_index(argv: list[str]) -> int | None:
    """Where the script is in the likes of `bash -l -c script`. No other argument can come from a file."""
    index = next((at for at, word in enumerate(argv) if at and not word.startswith("-")), 0)
    is_script = index > 1 and _SHELL_PROGRAM.fullmatch(argv[0]) and _OPTIONS_WITH_C.fullmatch(argv[index - 1])
    return index if is_script else None


def checked_input(data: bytes) -> bytes:
    if len(data) > MAX_STDIN_BYTES:
        raise TooLarge(
            "stdin_too_large", f"Send at most {MAX_STDIN_BYTES} bytes of input at a time, or use a file."
        )
    return data


def checked_timeout(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds <= validation.MAX_SECONDS:
        raise Invalid("timeout_seconds", f"It must be above 0, and at most {validation.MAX_SECONDS}.")
    return seconds
