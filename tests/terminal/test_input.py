"""What is typed arrives once and whole, or its sender is told how much did not."""

import hashlib
import os
import subprocess
from contextlib import ExitStack

import pytest

from tests.client import eventually
from tests.marks import soak

MIB = 1024 * 1024
FRAME_BYTES = 16 * 1024
PASTE_START, PASTE_END = b"\x1b[200~", b"\x1b[201~"


def numbered_lines(size):
    return b"".join(b"%01023d\n" % number for number in range(size // 1024))


def paste(viewer, data):
    for start in range(0, len(data), FRAME_BYTES):
        viewer.socket.send(data[start : start + FRAME_BYTES])


def total(viewer, kind, **fields):
    wanted = {"type": kind, **fields}.items()
    return sum(message["bytes"] for message in viewer.messages if wanted <= message.items())


def saving(session, command="cat"):
    terminal = session.terminal(command=f"stty raw -echo; echo ready; {command} > pasted")
    terminal.shows("ready")
    return terminal


def has_saved(session, data):
    eventually(lambda: int(session.sh("stat -c %s pasted")) >= len(data))
    return session.sh("sha256sum < pasted").split()[0] == hashlib.sha256(data).hexdigest()


def wake_vim_and_quit(session, rounds):
    for number in range(rounds):
        terminal = session.terminal(command=f"vim {number}")
        terminal.shows("[New]")
        terminal.type("iunsaved\x1b")
        terminal.shows("unsaved")
        session.suspend()
        with terminal.viewer() as viewer:
            viewer.socket.send(b":wq\r")
            viewer.hears(terminal="exited")
        assert session.sh(f"cat {number}") == "unsaved"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("rounds", [2, *soak(50)])
def test_a_sleeping_vim_saves_and_exits_at_one_try(session, rounds):
    wake_vim_and_quit(session, rounds)


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_a_sleeping_vim_does_so_on_a_busy_host_too(session):
    with ExitStack() as cleanup:
        for _ in os.sched_getaffinity(0):
            loop = cleanup.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            cleanup.callback(loop.kill)
        wake_vim_and_quit(session, 50)


def test_a_paste_into_a_sleeping_session_arrives_whole(session):
    terminal, data = session.terminal(command="echo ready; cat > pasted"), numbered_lines(MIB)
    terminal.shows("ready")
    session.suspend()
    with terminal.viewer() as viewer:
        paste(viewer, data)
        viewer.read_until(lambda: total(viewer, "input_ack") == MIB)
        assert total(viewer, "input_dropped") == 0
    assert has_saved(session, data)


def test_a_paste_past_the_limit_arrives_if_the_program_reads_it(session):
    terminal, data = saving(session), numbered_lines(4 * MIB)
    session.suspend()
    with terminal.viewer() as viewer:
        paste(viewer, data)
        viewer.read_until(lambda: total(viewer, "input_ack") == len(data))
    assert has_saved(session, data)


def test_a_paste_that_is_not_read_is_cut_at_the_limit_and_its_bracket_closed(session):
    terminal = saving(session, "until [ -e go ]; do sleep 0.1; done; cat")
    data = PASTE_START + numbered_lines(4 * MIB) + PASTE_END
    with terminal.viewer() as viewer:
        paste(viewer, data)
        viewer.hears(type="input_dropped", code="input_full")
        viewer.read_until(lambda: total(viewer, "input_ack") >= len(data) - 2 * MIB - len(PASTE_END))
        session.sh("touch go")
        viewer.read_until(lambda: total(viewer, "input_ack") == len(data))
        arrived = len(data) - total(viewer, "input_dropped")
    assert 2 * MIB <= arrived < 4 * MIB
    assert has_saved(session, data[:arrived] + PASTE_END)


def test_keys_for_a_refused_wake_are_reported_and_never_typed(stack, owner, session):
    terminal = saving(session)
    session.suspend()
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", runtime_classes=[stack.runtime_class()])
    with terminal.viewer() as viewer:
        viewer.socket.send(b"refused")
        viewer.hears(type="error")
        viewer.hears(type="input_dropped", bytes=7, code=viewer.messages[-1]["code"])
        stack.operator.ok(
            "PATCH", f"/tenants/{owner.tenant}", runtime_classes=[session.get()["runtime_class"]]
        )
        terminal.type("allowed")
    assert has_saved(session, b"allowed")


def test_input_that_an_ended_terminal_never_took_is_reported(session):
    terminal = saving(session, "sleep 600")
    with terminal.viewer() as viewer:
        paste(viewer, numbered_lines(MIB))
        viewer.read_until(lambda: total(viewer, "input_ack") == MIB)
        session.suspend(memory=False)
        viewer.hears(type="input_dropped", code="terminal_finished")
        # The rest was in the kernel's own buffer.
        unread = total(viewer, "input_dropped")
        assert MIB // 2 < unread <= MIB
        viewer.socket.send(b"late")
        viewer.read_until(lambda: total(viewer, "input_dropped") == unread + 4)
    assert session.get()["state"] == "suspended"


def test_a_watcher_is_told_that_its_keys_go_nowhere(stack, owner, session):
    teammate, terminal = stack.member(owner.tenant), session.terminal()
    session.ok("PUT", f"/shares/{teammate.username}", access="watch")
    with terminal.viewer(teammate) as viewer:
        viewer.socket.send(b"abc")
        viewer.hears(type="input_dropped", bytes=3, code="control_required")
