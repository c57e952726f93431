"""A step of a template's build that leaves a server running.

During the build it is a command, so its output is in the log and its failure is seen. A command would keep
every copy of the template awake, so before the checkpoint it ends and leaves its program behind.
"""

import shlex
import signal
from contextlib import suppress
from typing import Any

from runtimes.protocol.commands import SignalCommand
from sessions.core.errors import Conflict, NotFound
from sessions.models import Command, Job
from sessions.nodes import node

# This signal does nothing until the trap is set, so one that comes early is just sent again.
# With `set -m` the program has a process group of its own, which the signal does not reach.
_SCRIPT = "set -m; {} & set +m; trap 'exit 0' URG; wait $!"


def wrapped(run: dict[str, Any]) -> dict[str, Any]:
    """The step's arguments, with its command or its argv inside the script that can be detached."""
    others = {name: value for name, value in run.items() if name not in ("command", "argv")}
    argv = run.get("argv") or ["/bin/bash", "-c", run["command"]]
    return others | {"command": _SCRIPT.format(shlex.join(argv))}


def detach(command: Command) -> None:
    """Repeat it until the command has ended."""
    with suppress(node.NotRunning, NotFound, Conflict):
        node.node_of(command.session).call(SignalCommand(command.session_id, command.id, signal.SIGURG.value))


def were_lost(job: Job) -> bool:
    """Once detached they have no command whose end would say so."""
    first = Command.objects.filter(step__job=job, step__background=True).order_by("generation").first()
    restarts = job.session.events.filter(kind="session_resumed", detail__memory=False)
    return first is not None and restarts.filter(generation__gt=first.generation).exists()
