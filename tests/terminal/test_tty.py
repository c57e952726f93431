"""A terminal behaves as on Linux, also where the kernel does not and the agent makes up for it."""

from pathlib import Path

from runtimes.drivers.gvisor.features import Feature
from tests import builds, host_programs
from tests.client import eventually

ASKS_FOR_PASSWORD = """
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if given := self.headers["Authorization"]:
            open("given", "wb").write(b64decode(given.split()[1]))
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Basic")
        self.end_headers()

server = HTTPServer(("127.0.0.1", 8000), Handler)
open("listening", "w").close()
server.serve_forever()
"""
# Shows each size at which it gets the signal, up to a line of input.
COUNTS_SIGWINCH = """
import os, signal, sys
signal.signal(signal.SIGWINCH, lambda *_: os.write(2, b"signal at %dx%d\\n" % tuple(os.get_terminal_size(0))))
os.write(2, b"waiting\\n")
input()
os.write(2, b"done\\n")
input()
"""


def reading(session, stty):
    """A terminal that shows the bytes of each read."""
    loop = "import os\nwhile True: print('read', os.read(0, 9999), end='\\r\\n')"
    terminal = session.terminal(command=f'stty {stty}; echo ready; python3 -uc "$LOOP"', env={"LOOP": loop})
    terminal.shows("ready")
    return terminal


def test_ctrl_u_and_ctrl_w_edit_a_line(session):
    terminal = session.terminal(command='while read -rp "say: " line; do echo "got [$line]"; done')
    terminal.shows("say:")
    terminal.type("abc\x15d\r")
    terminal.shows("say: d\ngot [d]\nsay:")
    for keys in ("né", "e", "\x7f", " x", "\x15", "\x15", "one two", "\x17", "three\r"):
        terminal.type(keys)
    terminal.shows("say: one three\ngot [one three]\nsay:")
    terminal.type("kept\r" + "x" * 5000 + "\x15last\r")
    terminal.shows("got [last]")
    assert "got [kept]" in terminal.text()


def test_line_editing_follows_the_terminals_modes(session):
    for stty, keys, line in [
        ("raw", "\x15", r"\x15"),
        ("kill undef", "a\x15b\r", r"a\x15b\n"),
        ("kill @ erase '#'", "a@b\x15c\r", r"b\x15c\n"),
    ]:
        terminal = reading(session, stty)
        terminal.type(keys)
        terminal.shows(f"read b'{line}'")
    silent = reading(session, "-echo")
    silent.type("secret\x15d\r")
    assert silent.shows("read b").strip() == "ready\nread b'd\\n'"


def test_ctrl_c_gets_past_unread_input_and_discards_it(session):
    script = 'trap : INT; sh -c "echo ready; exec sleep 600"; echo stopped; read -r line; echo "got [$line]"'
    terminal = session.terminal(command=script)
    terminal.shows("ready")
    terminal.type("a line\rhalf a passw")
    terminal.type("\x03")
    terminal.shows("stopped")
    terminal.type("next\r")
    terminal.shows("got [next]")


def test_dev_tty_is_the_programs_own_terminal(session):
    first, second = (
        session.terminal(command='(read -r x < /dev/tty; echo "got $x" > /dev/tty) < /dev/null &> log; cat')
        for _ in range(2)
    )
    session.suspend()
    for terminal, word in ((first, "one"), (second, "two")):
        terminal.type(f"{word}\r")
        terminal.shows(f"got {word}")
    for command in ("read -r x < /dev/tty", "echo x > /dev/tty"):
        without = session.run(command)
        assert (without["exit_code"], "/dev/tty: " in without["stderr"]) == (1, True)


def test_git_asks_for_a_password_and_does_not_show_it(session):
    session.request("PUT", "/files?path=server.py", content=ASKS_FOR_PASSWORD)
    session.sh("python3 server.py &> log & until [ -e listening ]; do sleep 0.05; done")
    terminal = session.terminal()
    terminal.type("git ls-remote http://127.0.0.1:8000/repository\r")
    terminal.shows("Username for")
    terminal.type("ada\r")
    terminal.shows("Password for")
    terminal.type("mistyped\x15hunter2\r")
    assert "hunter2" not in terminal.shows("Authentication failed")
    assert session.sh("cat given") == "ada:hunter2"


def test_screen_runs_a_shell(session):
    session.request("PUT", "/files?path=screen", content=Path(host_programs.find("screen")).read_bytes())
    terminal = session.terminal(command="chmod +x screen; SCREENDIR=/tmp/screens ./screen -q bash; cat")
    if builds.has(Feature.PTY_PACKET_MODE):
        terminal.shows("/workspace$")
        terminal.type("echo in $TERM\r")
        terminal.shows("in screen")
    else:
        terminal.shows("[screen is terminating]")


def test_tcflush_discards_typed_input(session):
    flush = "import termios; termios.tcflush(0, termios.TCIFLUSH); print('flushed'); print('got', input())"
    terminal = session.terminal(command=f'until [ -e go ]; do sleep 0.05; done; python3 -c "{flush}"')
    terminal.type("early\r")
    terminal.shows("early")
    session.sh("touch go")
    if builds.has(Feature.TCFLUSH):
        terminal.shows("flushed")
        terminal.type("late\r")
        terminal.shows("got late")
    else:
        terminal.shows("Inappropriate ioctl")


def test_each_resize_is_one_sigwinch(session):
    session.request("PUT", "/files?path=count.py", content=COUNTS_SIGWINCH)
    terminal = session.terminal(command="exec python3 count.py")
    terminal.shows("waiting")
    with terminal.viewer() as viewer:
        for cols in (90, 100):
            viewer.tell(type="resize", cols=cols, rows=30)
            terminal.shows(f"signal at {cols}x30")
    terminal.type("\r")
    assert terminal.shows("done").count("signal") == 2


def test_splitting_a_tmux_pane_signals_its_program(session):
    session.request("PUT", "/files?path=count.py", content=COUNTS_SIGWINCH)
    terminal = session.terminal(command="tmux new 'python3 count.py > /dev/null'")
    terminal.shows("waiting")
    terminal.type("\x02%")
    terminal.shows("signal at 40x23")


def test_splitting_a_pane_that_no_terminal_shows_signals_too(session):
    session.request("PUT", "/files?path=count.py", content=COUNTS_SIGWINCH)
    session.sh("tmux new -d -x 80 -y 24 'python3 count.py 2> log'; until [ -s log ]; do sleep 0.05; done")
    session.sh("tmux split-window -h")
    eventually(lambda: "signal at 40x" in session.sh("cat log"))


def test_an_accent_on_a_space_is_on_the_screen(session):
    terminal = session.terminal(command=r"printf 'a \u0301b\n \u0301\nend'")
    assert terminal.shows("end").splitlines()[:2] == ["a \u0301b", " \u0301"]
