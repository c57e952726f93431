import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import termios
from contextlib import contextmanager

import httpx
import pytest

from stockade.cli.common import Failure
from stockade.cli.local_paths import inside
from tests.client import eventually


def test_sessions_and_commands(shell, owner, environment):
    made = json.loads(shell("stockade new web -e GREETING=hello -l team=a --memory-mb 256 --json").stdout)
    assert (made["labels"], made["limits"]["memory_mb"]) == ({"team": "a"}, 256)
    done = shell(
        r"""echo piped | stockade run web 'cat; echo $GREETING; printf "\e]52;c;x\a" >&2; exit 7'""", 7
    )
    assert (done.stdout, "\x1b" in done.stderr, "52;c;x" in done.stderr) == ("piped\nhello\n", False, True)
    shell("head -c 2000000 /dev/urandom > in; stockade run --raw web cat - < in > out; cmp in out")
    assert "timed_out" in shell(f"stockade run --timeout 0.1 {made['id'][:8]} -- sleep 60", 124).stderr
    assert json.loads(shell("stockade run --json nobody true", 125).stderr)["error"]["code"] == "not_found"

    with subprocess.Popen(
        ["stockade", "run", "-n", "web", "echo up; sleep 600"], env=environment, stdout=subprocess.PIPE
    ) as running:
        running.stdout.readline()
        running.send_signal(signal.SIGINT)
        assert running.wait() == 130
    assert owner.ok("GET", f"/sessions/{made['id']}/commands")["items"][0]["state"] == "cancelled"

    told = shell("stockade suspend web; stockade ls; stockade resume web").stdout.splitlines()
    assert (told[0], told[2].split()[:3], told[3]) == (
        "web: suspended",
        [made["id"][:8], "web", "suspended"],
        "web: running",
    )
    completing = {"_ARGCOMPLETE": "1", "COMP_LINE": "stockade rm w", "COMP_POINT": "13"}
    assert shell("stockade 8>&1", **completing).stdout.strip() == "web"
    assert "No session" in shell("stockade rm web wbe", 1).stderr
    assert shell(
        'stockade rm web; eval "$(stockade completion bash)"; complete -p stockade'
    ).stdout.startswith("web: ended\ncomplete")


def test_run_takes_a_long_command_tells_of_losses_and_stops_at_the_awake_limit(shell, session):
    (shell.folder / "long").write_text(f"wc -c <<'END'\n{'x' * 300_000}\nEND\ncat")
    session.suspend(memory=False)
    done = shell(f"echo piped | stockade run --file long {session.id}")
    assert (done.stdout, "started again" in done.stderr) == ("300001\npiped\n", True)
    assert "either" in shell(f"stockade run --file long {session.id} true", 125).stderr

    session.suspend()
    session.ok("PATCH", max_awake_seconds=2)
    assert "max_awake_seconds" in shell(f"stockade run {session.id} sleep 600", 125).stderr
    assert (session.get()["state"], session.ok("GET", "/commands")["items"][0]["state"]) == (
        "suspended",
        "running",
    )


def test_a_folder_goes_in_and_comes_out(shell, session):
    shell(
        "mkdir -p project/{empty,src}; echo text > 'project/src/a b:ü.txt'; : > project/nothing;"
        "printf '#!/bin/sh\necho ran' > project/go; chmod +x project/go; ln -s /etc/passwd project/link"
    )
    copied = json.loads(shell(f"stockade cp --json project {session.id}:").stdout)
    assert (copied["files"], [each["path"] for each in copied["skipped"]]) == (3, ["project/link"])
    assert session.sh("project/go; ln -s /etc project/trap") == "ran"
    assert "trap" in shell(f"stockade cp {session.id}:project back").stderr
    shell(f"rm project/link; diff -r project back; back/go; stockade cp {session.id}:project/go one; ./one")
    assert "No such file" in shell(f"stockade cp absent {session.id}:", 1).stderr


def test_links_within_a_folder_go_in_and_come_out(shell, session, tmp_path):
    shell(
        "mkdir -p repo/{docs/v2,only}; cd repo; echo new > docs/v2/page; ln -s v2 docs/latest; ln -s absent ./-f;"
        'ln -s ../docs/latest/page "only/it\'s"; ln -s .. docs/top; ln -s docs/top/.. out; ln -s out chain'
    )
    for _ in range(2):
        sent = json.loads(shell(f"stockade cp --json repo '{session.id}:~/'").stdout)
        assert (sent["links"], [each["path"] for each in sent["skipped"]]) == (4, ["repo/chain", "repo/out"])
        assert json.loads(shell(f"stockade cp --json '{session.id}:~/repo/.' back").stdout)["links"] == 4
    shell("rm repo/{out,chain}; diff -r --no-dereference repo back")
    assert (
        session.sh("cd ~/repo; cat only/*; ln -s docs/top/.. out; ln -s mine/x via; ln -s later/../x climbs")
        == "new"
    )
    (tmp_path / "elsewhere").mkdir()
    shell(f"ln -s {tmp_path}/elsewhere back/mine")
    fetched = json.loads(shell(f"stockade cp --json '{session.id}:~/repo/.' back").stdout)
    assert [each["path"] for each in fetched["skipped"]] == ["/home/user/repo/out", "/home/user/repo/via"]
    assert shell("readlink back/climbs").stdout == "x\n"


def test_a_name_from_a_sandbox_leads_nowhere_else(tmp_path):
    (tmp_path / "link").symlink_to("/tmp")
    assert inside(tmp_path, "a/b") == tmp_path / "a/b"
    for name in ("..", "a/../../b", "/etc/passwd", "", "link", "link/file"):
        with pytest.raises(Failure):
            inside(tmp_path, name)


class Screen:
    def __init__(self, master):
        self.master, self.seen = master, b""

    def resize(self, cols, rows):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, cols, 0, 0))

    def expect(self, text, keys=b""):
        os.write(self.master, keys)
        while text not in self.seen:
            assert select.select([self.master], [], [], 30)[0], self.seen
            self.seen += os.read(self.master, 65536)


@contextmanager
def on_a_terminal(environment, *arguments):
    master, replica = pty.openpty()
    (screen := Screen(master)).resize(100, 30)
    modes = termios.tcgetattr(replica)
    process = subprocess.Popen(
        ["setsid", "--ctty", "stockade", *arguments],
        env=environment,
        stdin=replica,
        stdout=replica,
        stderr=replica,
    )
    try:
        yield screen, process
        assert termios.tcgetattr(replica) == modes
    finally:
        process.kill()
        process.wait()
        os.close(master)
        os.close(replica)


def test_attach_filters_resizes_detaches_and_wakes(environment, session):
    with on_a_terminal(environment, "attach", session.id) as (screen, process):
        screen.expect(b"$ ")
        screen.expect(b"30 100", b"x=kept; printf '\\e]52;c;eA==\\a'; stty size\r")
        screen.resize(90, 20)
        screen.expect(b"20 90", b'until [ "$(tput cols)" = 90 ]; do sleep 0.1; done; stty size\r')
        screen.expect(b"Detached", b"\x1d")
        assert (process.wait(), b"\x1b]52" in screen.seen) == (0, False)
    session.suspend()
    with on_a_terminal(environment, "attach", session.id) as (screen, process):
        screen.expect(b"20 90")
        screen.expect(b"is kept", b"echo is $x; exit 5\r")
        assert process.wait(30) == 5


def test_forward_reaches_a_server_inside(environment, session, stack, shell):
    session.sh(
        "seq 200000 > index.html; python3 -m http.server 3000 >/dev/null 2>&1 & until curl -s localhost:3000 >/dev/null; do sleep 0.1; done"
    )
    argv = ["stockade", "forward", "--json", session.id, "0:3000"]
    with subprocess.Popen(argv, env=environment, stdout=subprocess.PIPE) as process:
        try:
            port = json.loads(process.stdout.readline())["port"]
            assert (
                eventually(lambda: httpx.get(f"http://127.0.0.1:{port}/", trust_env=False)).text.split()[-1]
                == "200000"
            )
            session.suspend(memory=False)
            tab = {"User-Agent": "Mozilla/5.0", "Sec-Fetch-Dest": "empty"}
            for headers, state in ((tab, "suspended"), (tab | {"Sec-Fetch-Dest": "document"}, "running")):
                # Its server has gone with its memory.
                with pytest.raises(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/", headers=headers, trust_env=False, timeout=60)
                assert session.get()["state"] == state
        finally:
            process.terminate()
    stack.operator.ok("PATCH", f"/tenants/{session.client.tenant}", exports="reviewed")
    assert "without review" in shell(f"stockade forward {session.id} 0:3000", 1).stderr
