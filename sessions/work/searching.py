"""Searching a session's files, with a command that needs no program of the image's."""

import shlex
from importlib import resources

from runtimes.images.agents import GUEST_PATH, PYTHON_ARGV
from runtimes.terminal.safe_text import label
from sessions.core import validation
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.models import Session
from sessions.work import commands, waking
from sessions.work.files import full_path

TIMEOUT_SECONDS = 40
MAX_PATTERN_BYTES = 4096
MORE = 3

_PROGRAM = resources.files(__package__).joinpath("search_program.py").read_text()
# A snapshot from release 0.1.0 has no Python of the agent's, which ran on the image's.
_SCRIPT = f"test -d {GUEST_PATH}/python && exec {shlex.join(PYTHON_ARGV)} -; exec python3 -IS -"


def search(
    session: Session,
    path: str,
    *,
    actor: Actor,
    waiter: waking.Waiter,
    pattern: str,
    glob: str,
    ignore_case: bool,
    context_lines: int,
    limit: int,
) -> commands.View:
    """Its stdout has the matches. It exits with 0, with MORE if it left some out, or with an error."""
    if not (pattern or glob):
        raise Invalid("pattern", "Give a pattern, a glob or both.")
    arguments = (
        full_path(path),
        validation.argument("pattern", pattern, MAX_PATTERN_BYTES),
        validation.argument("glob", glob, MAX_PATTERN_BYTES),
        ignore_case,
        context_lines,
        limit,
    )
    return commands.run_command(
        session,
        actor=actor,
        # The comment is what the list of commands and the audit log show first.
        command=f"# Search {label(shlex.join(filter(None, arguments[:3])))}\n{_SCRIPT}",
        stdin=f"{_PROGRAM}\nsys.exit(main{arguments!a})\n",
        timeout_seconds=TIMEOUT_SECONDS,
        wait_seconds=TIMEOUT_SECONDS + 5,
        waiter=waiter,
    )
