"""Terminals of real sandboxes, over REST and the websocket."""

import json
import time

import pytest
from websockets.exceptions import ConnectionClosed

from tests.client import eventually, refusal
from tests.stack import resident_mb

ATTACKS = [
    b"\x1b]52;c;c2VjcmV0\x07",
    b"\x1b]2;evil\x07\x1b[21t",
    b"\x1bP$qevil\x1b\\",
    b"\xc2\x9b21t",
    b"x\x1b[2147483647b",
    b"\x1b]0;" + b"a" * 60 + b"\n",
]
# Writes each attack one byte at a time, then shows whatever was typed back.
ATTACKER = f"""
import os, select, time, tty
tty.setcbreak(0)
for attack in {ATTACKS!r}:
    for byte in attack:
        os.write(1, bytes([byte]))
        time.sleep(0.003)
typed = os.read(0, 999) if select.select([0], [], [], 1)[0] else b''
print('\\r\\ntyped back:', typed)
"""


def test_hostile_output_reaches_no_viewer_and_types_nothing(session):
    session.request("PUT", "/files?path=attack.py", content=ATTACKER)
    terminal = session.terminal()
    with terminal.viewer() as viewer:
        terminal.type("python3 attack.py\r")
        viewer.read_until(b"typed back: b''")
        viewer.hears(type="blocked", kind="clipboard")
    recording = session.request("GET", f"{terminal.path}/recording").text.splitlines()
    assert json.loads(recording[0])["version"] == 2
    recorded = "".join(json.loads(line)[2] for line in recording[1:]).encode()
    assert b"typed back" in recorded
    for output in (viewer.output, recorded):
        for forbidden in (b"\x1b]", b"\x1bP", b"\xc2\x9b", b"[21t", b"2147483647", b"c2VjcmV0", b"evil"):
            assert forbidden not in output
    assert eventually(lambda: session.events("output_blocked"))[0]["detail"]["sequence"] == "clipboard"


def test_the_node_answers_a_query_with_no_viewer_there(session):
    terminal = session.terminal(
        command=r"""stty -echo; printf '\e[3;7H\e[6n'; read -d R at; echo "at ${at:2}"; cat"""
    )
    terminal.shows("at 3;7")
    assert session.ok("GET", f"{terminal.path}/screen")["cursor"] == {"row": 3, "col": 0}


def test_an_unsaved_edit_shows_while_suspended_and_goes_on(session):
    terminal = session.terminal()
    terminal.shows("$")
    terminal.type("vim notes\r")
    terminal.shows("[New]")
    terminal.type("i世界 unsaved")
    terminal.shows("世界 unsaved")
    session.suspend()
    assert "世界 unsaved" in terminal.text()
    assert session.get()["state"] == "suspended"
    terminal.type(" and more\x1b:wq\r")
    eventually(lambda: session.run("cat notes")["stdout"] == "世界 unsaved and more\n")


def test_resizing_reaches_programs_inside_tmux_too(session):
    session.sh(
        "echo 'trap \"echo now \\$(stty size)\" WINCH; echo ready; while :; do sleep 0.1; done' > watch"
    )
    terminal = session.terminal(command="tmux new 'bash watch'")
    terminal.shows("ready")
    with terminal.viewer() as viewer:
        time.sleep(0.5)
        viewer.tell(type="resize", cols=100, rows=31)
        viewer.hears(type="state", cols=100, rows=31)
        terminal.shows("now 30 100")
        viewer.tell(type="resize", cols=100_000, rows=1)
        viewer.hears(type="error")


def test_a_stalled_viewer_slows_nothing_and_is_repainted(stack, session):
    terminal = session.terminal()
    with terminal.viewer() as stalled:
        before = resident_mb(stack.pid("web"))
        terminal.type("seq 1000000; yes\r")
        terminal.shows("y\ny\ny")
        terminal.type("\x03")
        terminal.type("echo done $((6 * 7))\r")
        terminal.shows("done 42")
        assert resident_mb(stack.pid("web")) < before + 10
        stalled.read_until(b"done 42")
        assert len(stalled.output) < 1_000_000


def test_ending_and_closing(session):
    exits, closed = session.terminal(command="echo last words; exit 4"), session.terminal()
    eventually(lambda: exits.get()["exit_code"] == 4)
    assert "last words" in exits.text()
    assert refusal(session.request("POST", f"{exits.path}/input", json={"text": "x"})) == (
        409,
        "terminal_finished",
    )
    closed.type("nohup sleep 601 & sleep 602\r")
    eventually(lambda: session.run("pgrep -xc sleep")["stdout"] == "2\n")
    with closed.viewer() as viewer:
        session.ok("DELETE", closed.path)
        viewer.hears(terminal="closed")
        eventually(lambda: session.run("ps -o args= -C sleep")["stdout"] == "sleep 601\n")
        session.ok("DELETE")
        with pytest.raises(ConnectionClosed, match="4404"):
            viewer.read_until(lambda: False)


def test_old_terminals_make_room_for_new_ones(session):
    terminals = [session.terminal(command="cat") for _ in range(16)]
    assert refusal(session.request("POST", "/terminals")) == (429, "too_many_terminals")
    session.ok("DELETE", terminals[0].path)
    session.terminal().shows("$")
    assert refusal(session.request("GET", f"{terminals[0].path}/screen")) == (409, "terminal_gone")


@pytest.mark.soak
@pytest.mark.timeout(700)
def test_a_quiet_terminal_stays_connected_for_ten_minutes(session):
    with session.terminal().viewer() as viewer:
        viewer.read_until(b"$")
        time.sleep(600)
        viewer.socket.send(b"echo back $((6 * 7))\r")
        viewer.read_until(b"back 42")
