"""The emulator's process: what it may do, and what its failure or its lies can cost."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from runtimes.terminal import process
from runtimes.terminal.confinement import NOBODY
from runtimes.terminal.fork_server import MAX_MEMORY_BYTES
from runtimes.terminal.terminal import LOST_NOTICE
from tests.client import eventually
from tests.stack import is_alive
from tests.terminal.support import BlockingTerminal, emulators_of, filtered, fork_server_of, noise, run

# Stands in for an emulator that has been taken over. Its parent is a process of the same user.
CONFINED = """
import ctypes, errno, os, socket, sys
from runtimes.terminal.confinement import drop_privileges, restrict_system_calls
libc = ctypes.CDLL(None, use_errno=True)
if sys.argv[1] != "root":
    os.setuid(int(sys.argv[1]))
drop_privileges(2**28)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
parent = os.getppid()
attempts = {
    "signal": lambda: os.kill(parent, 0),
    "read": lambda: open(f"/proc/{parent}/status"),
    "socket": lambda: socket.socket(socket.AF_UNIX),
    "fork": lambda: os.fork() or os._exit(0),
    "close": lambda: os.close(spare.pop()),
}
spare = [os.dup(0), os.dup(0)]
for attempt in attempts.values():
    attempt()
restrict_system_calls()
for name, attempt in attempts.items():
    try:
        attempt()
    except PermissionError:
        print(name, flush=True)
try:
    bytearray(2**28)
except MemoryError:
    print("memory", flush=True)
os._exit(0)
"""


def emulator_started_by(action, node):
    before = emulators_of(node)
    action()
    (started,) = emulators_of(node) - before
    return started


@pytest.fixture
def with_emulator(new_terminal, tmp_path):
    """A terminal that shows `kept`, and the id of its emulator's process."""
    new_terminal().screen()
    terminal = new_terminal(folder=tmp_path)
    terminal.feed(b"\x1b[?1049h\x1b[31mkept")
    return terminal, emulator_started_by(terminal.screen, os.getpid())


@pytest.mark.parametrize("user", ["root", "54321"])
def test_a_confined_process_reaches_nothing_even_of_its_own_user(user):
    refused = subprocess.check_output(
        [sys.executable, "-c", CONFINED, user], stdin=subprocess.DEVNULL, text=True
    )
    assert refused.split() == ["signal", "read", "socket", "fork", "close", "memory"]


def test_an_emulator_has_no_privilege_and_nothing_of_the_nodes(with_emulator):
    folder = Path(f"/proc/{with_emulator[1]}")
    status = {
        name: value.split()
        for name, _, value in (line.partition(":") for line in (folder / "status").read_text().splitlines())
    }
    assert (status["Uid"], status["Gid"], status["Groups"]) == ([str(NOBODY)] * 4, [str(NOBODY)] * 4, [])
    assert [int(status[name][0], 16) for name in ("CapPrm", "CapEff", "CapInh", "CapAmb")] == [0] * 4
    assert (status["NoNewPrivs"], status["Seccomp"]) == (["1"], ["2"])
    assert sorted(os.readlink(link).partition(":")[0] for link in (folder / "fd").iterdir()) == [
        "pipe",
        "socket",
    ]
    assert re.fullmatch(rb"PYTHONPATH=[^\0]*\0", (folder / "environ").read_bytes())
    assert re.search(
        rf"address space +{MAX_MEMORY_BYTES} +{MAX_MEMORY_BYTES}", (folder / "limits").read_text()
    )
    assert (folder / "mem").stat().st_uid == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
def test_a_screen_outlives_its_emulator_and_the_fork_server(with_emulator, number):
    terminal, pid = with_emulator
    before, server = terminal.repaint(), fork_server_of(os.getpid())
    os.kill(pid, number)
    eventually(lambda: not is_alive(pid))
    os.kill(server, number)
    eventually(lambda: not is_alive(server))
    assert terminal.feed(b"\x1b[6n").replies == b"\x1b[1;5R"
    assert terminal.repaint() == before


def test_closing_a_terminal_kills_even_a_stopped_emulator(with_emulator):
    terminal, pid = with_emulator
    os.kill(pid, signal.SIGSTOP)
    terminal.close()
    eventually(lambda: not is_alive(pid))


def test_output_and_resizes_during_a_repaint_are_in_it(with_emulator, oracle):
    terminal, pid = with_emulator

    async def repaint_during(change):
        os.kill(pid, signal.SIGSTOP)
        repainting = asyncio.create_task(terminal.inner.repaint())
        await asyncio.sleep(0)
        change()
        os.kill(pid, signal.SIGCONT)
        return await repainting

    assert oracle.play(run(repaint_during(lambda: terminal.inner.feed(b" too"))))["lines"][0] == "kept too"
    assert run(repaint_during(lambda: terminal.resize(3, 5))) == terminal.repaint()


def test_output_that_kills_every_emulator_costs_only_the_screen(with_emulator, tmp_path, monkeypatch):
    terminal, told = with_emulator[0], []
    terminal.inner.on_lost = told.append
    ask = process.EmulatorProcess.ask

    async def crash_on_poison(self, steps, question):
        if any(b"poison" in step for step in steps if isinstance(step, bytes)):
            self.kill()
        return await ask(self, steps, question)

    monkeypatch.setattr(process.EmulatorProcess, "ask", crash_on_poison)
    terminal.feed(b"poison\x1b[6n")
    assert [LOST_NOTICE.encode() in output for output in told] == [True]
    terminal.feed(b"later")
    assert terminal.screen().lines[:3] == [LOST_NOTICE, "later", ""]
    with closing(BlockingTerminal.open(tmp_path)) as reopened:
        assert reopened.screen() == terminal.screen()


def test_nothing_that_an_emulator_says_gets_past_the_filter(new_terminal, tmp_path, monkeypatch):
    terminal = new_terminal(folder=tmp_path, limit=100)

    async def lie(self, steps, question):
        return said, 0

    monkeypatch.setattr(process.EmulatorProcess, "ask", lie)
    for said in (b"", b"\x1b]52;c;SECRET\x07\x1b[21t\x1b[6n\a", *map(noise, range(100))):
        assert re.fullmatch(rb"\x1b\[\d+;\d+R", terminal.feed(b"x" * 999 + b"\x1b[6n").replies)
        assert terminal.repaint() == filtered(said).replace(b"\a", b"")
        assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.iterdir())
        screen = terminal.screen()
        assert not re.search("[\0-\x1f\x7f-\x9f\u202e]", "".join(screen.lines))
        assert (len(screen.lines), screen.row < 24, screen.col < 80) == (24, True, True)


def test_an_answer_that_is_too_long_is_not_read(new_terminal, monkeypatch, caplog):
    terminal = new_terminal()
    terminal.feed(b"x" * 1000)
    monkeypatch.setattr(process, "MAX_ANSWER_BYTES", 900)
    assert terminal.screen().lines[0] == LOST_NOTICE
    assert "announced an answer" in caplog.text


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_sandboxs_terminal_recovers_from_its_emulator(stack, session, number):
    node, other = stack.pid("node"), session.terminal()
    other.shows("$")
    terminal = session.terminal()
    pid = emulator_started_by(lambda: terminal.shows("$"), node)
    with terminal.viewer() as viewer:
        viewer.read_until(b"$")
        os.kill(pid, number)
        terminal.type("seq 5000; echo one $((6 * 7))\r")
        viewer.read_until(b"one 42")
        other.type("echo other $((6 * 7))\r")
        other.shows("other 42")
        terminal.type("seq 100000; echo two $((6 * 7))\r")
        viewer.read_until(b"two 42")
    assert "100000\ntwo 42" in terminal.text()
    assert not is_alive(pid)
    assert stack.pid("node") == node
    assert "ghostty" not in Path(f"/proc/{node}/maps").read_text()


def test_a_sleeping_session_has_no_emulator(stack, session):
    terminal = session.terminal()
    terminal.shows("$")
    with terminal.viewer() as viewer:
        viewer.read_until(b"$")
        session.suspend()
        assert "$" in terminal.text()
        eventually(lambda: not emulators_of(stack.pid("node")))
