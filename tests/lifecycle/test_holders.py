"""Ordinary work that an older gVisor cannot snapshot. Each test asserts what is right for the build it finds."""

import inspect
import json
import time

import pytest

from runtimes.drivers.gvisor.features import Feature
from runtimes.guest import holders
from tests import builds
from tests.client import eventually, refusal

# No build can save this one.
HOLD_LARGE = "truncate -s 300M large; sleep 601 < large & until [ /proc/$!/fd/0 -ef large ]; do sleep 0.05; done; rm large"
# One at a time, so that the queue fills. Sent together, they may all be answered with SYN cookies.
HALF_OPEN = """python3 -c '
import select, socket, time
listener = socket.create_server(("127.0.0.1", 9000), backlog=1)
clients = [socket.socket() for _ in range(8)]
for client in clients:
    client.setblocking(False)
    client.connect_ex(("127.0.0.1", 9000))
    select.select([], [client], [], 0.1)
    time.sleep(0.02)
open("/tmp/ready", "w")
time.sleep(600)' & until [ -e /tmp/ready ]; do sleep 0.05; done"""
LISTENERS = """python3 -c '
import socket, time
listeners = [socket.create_server(("127.0.0.1", port)) for port in (9000, 9001, 9002)]
clients = [socket.create_connection(each.getsockname()) for each in listeners]
accepted = listeners[0].accept()
listeners[2].accept()[0].close()
clients[2].recv(1)
open("/tmp/ready", "w")
time.sleep(600)' & until [ -e /tmp/ready ]; do sleep 0.05; done"""
TEMPORARY_FILE = """python3 -c '
import os, tempfile, time
with tempfile.TemporaryFile(dir="/workspace", buffering=0) as file:
    file.write(b"before ")
    open("/tmp/ready", "w")
    while not os.path.exists("/tmp/go"):
        time.sleep(0.05)
    file.write(b"after")
    file.seek(0)
    print(file.read().decode())' > /tmp/said & until [ -e /tmp/ready ]; do sleep 0.05; done"""


def holders_of(session):
    response = session.request("POST", "/suspend")
    assert refusal(response) == (409, "snapshot_failed")
    return response.json()["holders"]


def sleeps_with_memory(session):
    return session.suspend()["kept"] == "snapshot"


def test_a_refusal_names_the_holder_and_force_ends_only_that(stack, session):
    pid = int(session.sh(f"x=kept; sleep 602 & {HOLD_LARGE}; echo $!", shell="s"))
    session.sh("while :; do :; done &")
    assert holders_of(session) == [{"pid": pid, "command": "sleep 601", "path": "/workspace/large"}]
    now = session.until(state="running", frozen=True)
    assert f"pid {pid} (sleep 601): /workspace/large" in now["snapshot_error"]
    # Longer than the second after which an idle sandbox is let run for a moment.
    used = stack.cpu_seconds(session.id)
    time.sleep(1.5)
    assert stack.cpu_seconds(session.id) - used < 0.1
    assert session.sh("echo $x", shell="s") == "kept"

    assert session.suspend(force=True).items() >= {"kept": "snapshot", "snapshot_error": None}.items()
    after = session.run("echo $x; pgrep -a sleep | cut -d' ' -f2-", shell="s")
    assert after["stdout"] == "kept\nsleep 602\n"
    (notice,) = after["notices"]
    assert (notice["kind"], "sleep 601" in notice["detail"]) == ("processes_ended", True)
    assert eventually(lambda: session.events("holders_ended"))[0]["detail"]["holders"][0]["pid"] == pid


def test_force_keeps_the_files_when_nothing_else_helps(session):
    session.sh("x=kept; for d in . ~ /output /tmp; do echo $d > $d/file; done", shell="s")
    running, terminal = session.start("sleep 600"), session.terminal()
    # A descriptor that is on its way through a socket belongs to no process.
    session.sh(
        """python3 -c '
import os, socket, time
with open("large", "w") as file:
    file.truncate(300 * 2**20)
    ends = socket.socketpair()
    socket.send_fds(ends[0], [b"."], [file.fileno()])
os.remove("large"); open("/tmp/ready", "w"); time.sleep(600)' & until [ -e /tmp/ready ]; do sleep 0.05; done"""
    )
    assert holders_of(session) == []
    assert session.suspend(force=True).items() >= {"kept": "files", "reason": "requested"}.items()
    assert (session.wait(running)["state"], terminal.get()["state"]) == ("lost", "lost")
    left = session.sh("echo ${x:-gone}; cat file ~/file /output/file; ls /tmp", shell="s")
    assert left == "gone\n.\n/home/user\n/output"
    assert session.get()["last_resume"].items() >= {"memory": False, "reason": "snapshot_failed"}.items()


def test_an_idle_session_that_cannot_be_saved_keeps_its_memory_until_it_can(session):
    session.sh(f"x=kept; {HOLD_LARGE}", shell="s")
    session.ok("PATCH", idle_seconds=1)
    eventually(lambda: len(session.events("snapshot_failed")) >= 2)
    assert session.sh("echo $x; kill %1; wait", shell="s") == "kept"
    session.until(state="suspended", reason="idle", kept="snapshot")


def test_the_file_routes_never_block_a_snapshot(session):
    loop = "while :; do echo {} > /tmp/said; sleep 0.1; done".format
    session.sh(
        f"git init -q; mkdir gone; echo '{loop('old')}' | tee loop.sh > /output/loop.sh; echo a > log; echo b > other"
    )
    session.sh("bash loop.sh & bash /output/loop.sh & tail -f log & (cd gone; sleep 600) & sleep 0.5")
    for path in ("loop.sh", "/output/loop.sh"):
        assert session.request("PUT", f"/files?path={path}", content=loop("new")).status_code == 200
    for path in ("gone", "log"):
        session.ok("DELETE", f"/files?path={path}")
    assert sleeps_with_memory(session)
    assert (
        session.sh("rm /tmp/said; until [ -s /tmp/said ] && grep -m1 . /tmp/said; do sleep 0.05; done")
        == "old"
    )
    assert session.sh("cat loop.sh; git status --short") == f"{loop('new')}?? loop.sh\n?? other"
    session.publish()
    assert [
        each["path"] for each in session.client.ok("GET", f"/artifacts?session={session.id}")["items"]
    ] == ["loop.sh"]
    session.suspend(memory=False)
    assert session.sh("ls -A . /output | xargs") == ".: .git loop.sh other /output: loop.sh"


def test_an_idle_shell_in_a_deleted_directory_sleeps_and_is_still_there(session):
    session.sh("set -eu; touch bystander; mkdir -p a/d; cd a/d; rm -rf ../../a", shell="deep")
    session.sh("mkdir d; cd d; rm -rf ../d", shell="s")
    assert sleeps_with_memory(session)
    session.ok("POST", "/resume")
    assert sleeps_with_memory(session)
    assert (
        session.sh("echo $PWD; rm -f *; touch new 2>/dev/null || echo refused", shell="deep")
        == "/workspace/a/d\nrefused"
    )
    assert session.sh("echo $PWD $OLDPWD; cd ..; ls", shell="s") == "/workspace/d /workspace\nbystander"


def test_an_idle_shell_whose_libraries_were_upgraded_sleeps_with_its_state(session):
    session.sh("x=kept; a=(1 '2 3'); export E=e; f() { echo function; }; set -o pipefail; cd /usr", shell="s")
    session.sh(
        "for f in /bin/bash $(realpath /lib/*/libc.so.6); do cp -p $f $f.new; mv $f.new $f; done", user="root"
    )
    assert sleeps_with_memory(session)
    after = session.run('echo $x "${a[1]}" $(printenv E) $(f) $PWD; false | true', shell="s")
    assert (after["stdout"], after["exit_code"], after["notices"]) == ("kept 2 3 e function /usr\n", 1, [])


@pytest.mark.parametrize(
    ("work", "path", "check", "expected"),
    [
        (
            "echo a > log; tail -f log > /dev/null & sleep 0.5; sed -i s/a/b/ log",
            "log",
            "kill -0 %1 && cat log",
            "b",
        ),
        (TEMPORARY_FILE, "", "touch /tmp/go; wait; cat /tmp/said", "before after"),
    ],
    ids=["sed", "temporary-file"],
)
def test_a_deleted_file_is_saved_where_the_build_can(session, work, path, check, expected):
    pid = int(session.sh(f"{work}; echo $!", shell="s"))
    if builds.has(Feature.SAVES_REPLACED_FILES):
        assert sleeps_with_memory(session)
    else:
        (holder,) = holders_of(session)
        assert (holder["pid"], holder["path"].startswith(f"/workspace/{path}")) == (pid, True)
    assert session.sh(check, shell="s") == expected


def test_a_half_open_socket_never_hangs_a_wake(session):
    pid = int(session.sh(f"{HALF_OPEN}; echo $!", shell="s"))
    if builds.has(Feature.HALF_OPEN_RESTORE):
        assert sleeps_with_memory(session)
    else:
        assert [holder["pid"] for holder in holders_of(session)] == [pid]
    assert session.sh("kill -0 %1 && echo alive", shell="s") == "alive"


def test_a_listener_is_named_for_its_half_of_a_handshake_once_the_tries_are_over(session):
    """No workload can bring that half about at will, so the search is run by itself."""
    pid = int(session.sh(f"{LISTENERS}; echo $!", shell="s"))
    assert session.request("PUT", "/files?path=/tmp/find.py", content=inspect.getsource(holders)).is_success

    def found(wait_seconds):
        request = json.dumps({"of": "sockets", "wait_seconds": wait_seconds, "end": False})
        named = json.loads(session.sh(f"echo '{request}' | sudo python3 /tmp/find.py"))
        return [(each["pid"], each["path"]) for each in named]

    assert (found(8), found(0)) == ([], [(pid, "TCP port 9001")])


def test_the_largest_deleted_file_that_is_taken_costs_no_memory(owner):
    session = owner.session(limits={"memory_mb": 128})
    session.sh("dd if=/dev/urandom of=f bs=1M count=60 2>&1; sum=$(cksum < f); exec 7< f; rm f", shell="s")
    if builds.has(Feature.SAVES_DELETED_FILES):
        assert sleeps_with_memory(session)
    else:
        assert len(holders_of(session)) == 1
    assert session.sh('[ "$(cksum <&7)" = "$sum" ] && echo whole', shell="s") == "whole"
