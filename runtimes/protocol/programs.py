"""What a command or a terminal runs. The agent gets these as they are, so old agents fix every name."""

from msgspec import Struct


class Size(Struct, frozen=True):
    cols: int
    rows: int


class Program(Struct, kw_only=True):
    user: str = "user"
    cwd: str | None = None
    env: dict[str, str] = {}


class Argv(Program, tag="command", kw_only=True):
    argv: list[str]
    # Whether it has any input.
    stdin: bool = False
    # Which argument is a shell script, and so may be long.
    script_index: int | None = None
    # End its children when it ends.
    leave_nothing: bool = False


class PtyArgv(Argv, tag="pty_command", kw_only=True):
    pty: Size


class ShellScript(Program, tag="shell_command", kw_only=True):
    """Runs in the persistent shell of that name."""

    shell: str
    script: str
    stdin: bool
    exports: dict[str, str]


class TerminalProgram(Program, tag="terminal", kw_only=True):
    argv: list[str]
    cols: int
    rows: int
