"""What happens to a session between rounds: a cancel, a suspension and resume, and a restart of the node."""

import time

from console.check.api import Refused
from console.check.outcomes import Inconclusive, Outcome, judge, require
from console.check.sandbox import WAIT_SECONDS, Sandbox
from console.common import data_folder
from runtimes.base.layout import Layout
from sessions.core.actors import SYSTEM
from sessions.core.errors import Refusal
from sessions.nodes import restarting
from sessions.nodes.node import LOCAL


def cancel(sandbox: Sandbox, word: str) -> Outcome:
    name, deadline = f"{word}-cancelled", time.monotonic() + WAIT_SECONDS
    command = sandbox.start_probe("start_daemon", name, True, wait_seconds=0)
    while not sandbox.probe("running", name):
        state = sandbox.ask("GET", f"/commands/{command['id']}")["state"]
        require(state == "running" and time.monotonic() < deadline, "The command's child never started.")
    state = sandbox.ask("POST", f"/commands/{command['id']}/cancel", wait_seconds=WAIT_SECONDS)["state"]
    return judge(
        ["A child outlived its command's cancellation."] if sandbox.probe("running", name) else [],
        "A cancelled command left nothing, not even a child in a session of its own.",
        "The child was seen running first, and the command ended as cancelled.",
        control_worked=state == "cancelled",
    )


def resume(sandbox: Sandbox, word: str) -> Outcome:
    name, keeps = f"{word}-resumed", sandbox.runtime_class["keeps"]
    before = _create_state(sandbox, name)
    try:
        state = sandbox.ask("POST", "/suspend", wait_seconds=WAIT_SECONDS)["state"]
    except Refused as refusal:
        if refusal.code != "snapshot_failed":
            raise
        return Outcome("fail", f"The class promises a snapshot, and could not take one. {refusal}")
    require(state == "suspended", f"The session is {state}, and not suspended.")
    after = sandbox.ask("POST", "/resume", wait_seconds=WAIT_SECONDS)
    return judge(
        _lost_state(sandbox, name, process=keeps == "snapshot"),
        f"It kept its {'processes and files' if keeps == 'snapshot' else 'files'}, as the class says.",
        "It was suspended, and woke as a new generation.",
        control_worked=after["generation"] > before,
    )


def node_is_supervised(layout: Layout, name: str) -> bool:
    return (name == LOCAL and data_folder.is_locked(layout, "up")) or restarting.is_run_by_systemd(name)


def restart(sandbox: Sandbox, word: str) -> Outcome:
    name = f"{word}-restarted"
    before = _create_state(sandbox, name)
    try:
        restarting.restart_node(sandbox.ask("GET")["node"], actor=SYSTEM)
    except Refusal as refusal:
        raise Inconclusive(refusal.detail) from None
    breaches = _lost_state(sandbox, name, process=True)
    if sandbox.ask("GET")["generation"] != before:
        breaches.append("The sandbox was replaced.")
    if breaches:
        return Outcome("fail", " ".join(breaches))
    return Outcome(
        "pass", "The new node adopted it, with its processes and files.", "The node process was replaced."
    )


def _create_state(sandbox: Sandbox, name: str) -> int:
    """Create a file and a process to look for later, and return the session's generation."""
    sandbox.probe("start_daemon", name, False)
    left = sandbox.probe("create_files", [f"/workspace/{name}"]) and sandbox.probe("running", name)
    require(left, "The file and the process to look for afterwards could not be made.")
    return sandbox.ask("GET")["generation"]


def _lost_state(sandbox: Sandbox, name: str, *, process: bool) -> list[str]:
    lost = [] if sandbox.probe("existing", [f"/workspace/{name}"]) else ["A file in /workspace was lost."]
    if process and not sandbox.probe("running", name):
        lost.append("A process was lost.")
    return lost
