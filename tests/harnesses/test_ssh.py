"""`stockade ssh`, with OpenSSH's own client and the settings that it prints."""

import fcntl
import os
import shlex
import struct
import subprocess
import termios
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.checkpoints.support import fork, roll_back, take
from tests.client import eventually
from tests.stack import free_port

SERVERS = "pgrep -c '^sshd'; ls /run/stockade | grep -c ssh; true"


@pytest.fixture
def editor(environment, shell, tmp_path):
    """The variables of a program that has the printed settings, and none of Stockade's variables."""
    config, token = tmp_path / "config", tmp_path / "the 100% token"
    token.write_text(environment["STOCKADE_TOKEN"] + "\n")
    printed = shell(f"stockade ssh --config --token-file '{token}'").stdout
    assert environment["STOCKADE_TOKEN"] not in printed
    config.write_text(f"{printed}Host *\n  ForwardAgent yes\n  ForwardX11 yes\n  StrictHostKeyChecking yes\n")
    # OpenSSH finds ~/.ssh without $HOME, so it would read the developer's own.
    for name in ("ssh", "scp", "sftp"):
        (wrapper := tmp_path / "bin" / name).write_text(f'#!/bin/sh\nexec /usr/bin/{name} -F {config} "$@"\n')
        wrapper.chmod(0o755)
    return {name: environment[name] for name in ("PATH", "PYTHONPATH", "HOME")} | {"TERM": "xterm"}


@pytest.fixture
def ssh(editor, shell):
    def run(session, command, *options):
        argv = ["ssh", *options, f"{session.id}.stockade", command]
        return subprocess.run(
            argv, env=editor, cwd=shell.folder, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    return run


@contextmanager
def connected(editor, session, *options):
    argv = ["ssh", *options, f"{session.id}.stockade", "echo open; cat"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(argv, env=editor, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "open\n", process.stderr.read()
            yield process
        finally:
            process.kill()


def test_a_command_wakes_the_session_and_has_its_variables(owner, ssh):
    owner.ok(
        "POST", "/credentials", name="key", env="API_KEY", hosts=["api.example.com"], secret="the-secret"
    )
    session = owner.session(credentials=["key"], env={"ODD": "two\n'lines' $x"})
    show = 'id; echo "$ODD" $API_KEY $https_proxy $SSL_CERT_FILE $PATH $LD_PRELOAD; yes | head -1; sudo id -u'
    expected = session.sh(show)
    session.suspend()
    done = ssh(session, f"{show}; echo complaint >&2; exit 7")
    assert (done.returncode, done.stdout, done.stderr) == (7, expected + "\n", "complaint\n")
    (event,) = session.events("ssh_connected")
    assert event["actor"] == owner.username
    assert len(session.ok("GET", "/commands")["items"]) == 1
    eventually(lambda: session.sh(SERVERS) == "0\n0")

    settings = ssh(session, "true", "-G").stdout.splitlines()
    assert {"forwardagent no", "forwardx11 no", "preferredauthentications none"} <= set(settings)


def test_files_and_ports_share_a_connection_as_in_an_editor(owner, editor, shell, tmp_path):
    session = owner.session(name="Demo", limits={"output_mb": 4})
    listening = "cat /proc/net/tcp /proc/net/tcp6 | awk '$4 == \"0A\" {print $2}' | sort"
    before, port = session.sh(listening), free_port()
    (shell.folder / "data").write_bytes(data := os.urandom(5 * 2**20))
    with (tmp_path / "config").open("a") as config:
        config.write(f"  ControlPath {tmp_path}/master\n")
    with connected(editor, session, "-M", f"-L127.0.0.1:{port}:localhost:3000"):
        assert session.sh(listening) == before
        shell(
            """scp data Demo.stockade:~/data; echo 'get data back' | sftp -b - Demo.stockade; cmp data back
            git init -q -b main project; cd project; echo hello > index.html; git add .
            git -c user.name=Dev -c user.email=dev@example.com commit -qm First
            rsync -a ./ Demo.stockade:/workspace/; git clone -q Demo.stockade:/workspace ../clone"""
        )
        assert (shell.folder / "clone/index.html").read_text() == "hello\n"
        assert session.request("GET", "/files?path=~/data").content == data
        session.sh(
            "python3 -m http.server 3000 &>/dev/null & until curl -s localhost:3000; do sleep 0.1; done"
        )
        assert httpx.get(f"http://127.0.0.1:{port}/", trust_env=False).text == "hello\n"


def test_a_terminal_resizes_interrupts_and_hangs_up(environment, editor, session):
    master, replica = os.openpty()
    seen = bytearray()

    def resize(rows, cols):
        fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", rows, cols, 0, 0))

    def shows(text):
        def read():
            with suppress(BlockingIOError):
                seen.extend(os.read(master, 65536))
            return text.encode() in seen

        try:
            eventually(read)
        except AssertionError:
            raise AssertionError(f"{text!r} is not in {seen!r}") from None

    def run(line, shown):
        os.write(master, f"{line}\r".encode())
        shows(shown)

    resize(24, 80)
    os.set_blocking(master, False)
    argv = ["setsid", "--ctty", "stockade", "ssh", session.id]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), replica)
    with subprocess.Popen(argv, env=environment | editor, **streams) as process:
        try:
            shows("user@")
            run("echo $PWD $(stty size) > /dev/tty", "/workspace 24 80")
            wait = "import signal as s; s.pthread_sigmask(0, [28]); print(6 * 7); s.sigwait([28])"
            run(f"python3 -c {shlex.quote(wait)}; stty size", "42\r\n")
            resize(30, 100)
            shows("30 100")
            run("sh -c 'echo $((6 * 8)); exec sleep 601'", "48\r\n")
            os.write(master, b"\x03")
            eventually(lambda: not session.sh("pgrep -x sleep; true"))
            run("nohup sleep 602 &>/dev/null & sleep 603", "[1]")
            eventually(lambda: session.sh("pgrep -cx sleep; true") == "2")
        finally:
            process.kill()
            os.close(master)
            os.close(replica)
    eventually(lambda: session.sh("pgrep -ax sleep | cut -d' ' -f2-") == "sleep 602")
    eventually(lambda: session.sh(SERVERS) == "0\n0")


def test_it_needs_control_and_open_exports_and_closes_when_they_go(
    stack, owner, session, editor, ssh, tmp_path
):
    teammate = stack.member(owner.tenant)
    (token := tmp_path / "the 100% token").write_text(teammate.token)
    session.ok("PUT", f"/shares/{teammate.username}", access="control")
    with connected(editor, session) as process:
        session.ok("PUT", f"/shares/{teammate.username}", access="watch")
        assert process.wait(30) == 255
        assert "no longer control" in process.stderr.read()
    assert "only watch" in ssh(session, "true").stderr

    token.write_text(owner.token)
    with connected(editor, session) as process:
        stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", exports="reviewed")
        assert process.wait(30) == 255
    assert "without review" in ssh(session, "true").stderr
    assert len(session.events("ssh_connected")) == 2


def test_a_missing_or_broken_server_is_named(session, ssh):
    session.sh(r"printf '#!/bin/sh\necho it is broken >&2' > /usr/sbin/sshd", user="root")
    assert "did not start. it is broken" in ssh(session, "true").stderr
    session.sh("rm /usr/sbin/sshd", user="root")
    assert "Install openssh-server" in ssh(session, "true").stderr


def test_a_class_without_root_has_none_over_ssh(stack, owner, ssh):
    name = stack.runtime_class(allow_root=False)
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", runtime_classes=[name])
    session = owner.session(runtime_class=name)
    done = ssh(session, "id -u; sudo id -u")
    assert (done.stdout, done.returncode != 0) == ("1000\n", True)
    assert "Permission denied" in ssh(session, "id -u", "-l", "root").stderr


@pytest.mark.soak
def test_a_silent_connection_keeps_the_session_awake_until_it_closes(owner, session, editor):
    with connected(editor, session) as process:
        session.ok("PATCH", idle_seconds=2)
        owner.session(idle_seconds=6).until(state="suspended")
        print("still here", file=process.stdin, flush=True)
        assert process.stdout.readline() == "still here\n"
    session.until(state="suspended", reason="idle")


@pytest.mark.soak
def test_copies_and_rollbacks_have_no_connection_and_give_no_warning(session, editor, ssh):
    with connected(editor, session) as process:
        checkpoint = take(session)
        (copy,) = fork(session)
        print("still here", file=process.stdin, flush=True)
        assert process.stdout.readline() == "still here\n"
        eventually(lambda: copy.sh(SERVERS) == "0\n0")
        roll_back(session, checkpoint)
        assert process.wait(30) == 255
        assert "connection was lost" in process.stderr.read()
    for each in (session, copy):
        done = ssh(each, "echo $STOCKADE_SESSION_ID")
        assert (done.stdout, done.stderr) == (f"{each.id}\n", "")
