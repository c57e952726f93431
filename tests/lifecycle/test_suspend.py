import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client import eventually


@pytest.mark.soak
def test_25_cycles_lose_and_repeat_nothing(stack, owner):
    session = owner.session()
    session.sh("word=kept; count=0; (while :; do echo $((++n)) >> ticks; sleep 2; done) &", shell="s")
    for cycle in range(1, 26):
        assert session.sh("echo $((++count)) >> lines; echo $word $count", shell="s") == f"kept {cycle}"
        if cycle % 8:
            session.suspend()
        else:
            session.ok("PATCH", idle_seconds=1)
            session.until(state="suspended", reason="idle", kept="snapshot")
            session.ok("PATCH", idle_seconds=None)
        assert stack.host_traces(session.id) == []
    assert session.sh("cat lines").split() == [str(number) for number in range(1, 26)]
    ticks = session.sh("cat ticks").split()
    assert ticks == [str(number) for number in range(1, len(ticks) + 1)]
    assert session.get()["generation"] == 26
    session.suspend()
    # A program that the node has just run, as for a spare, is a zombie for a moment.
    eventually(lambda: "Z" not in subprocess.getoutput(f"ps -o state= --ppid {stack.pid('node')}"))


def test_a_server_the_root_filesystem_and_the_clock_come_back(session):
    session.sh("echo hello > index.html; echo scratch > /tmp/file; python3 -m http.server 8000 &")
    session.sh("until curl -so /dev/null localhost:8000; do sleep 0.1; done")
    assert session.suspend().items() >= {"kept": "snapshot", "reason": "requested"}.items()
    time.sleep(4)
    before = time.time()
    assert before - 1 <= float(session.sh("date +%s.%N")) <= time.time() + 1
    assert session.sh("curl -s localhost:8000; cat /tmp/file") == "hello\nscratch"
    assert session.get().items() >= {"state": "running", "kept": None, "generation": 2}.items()
    assert session.get()["last_resume"]["memory"] is True


def flip_a_byte(folder):
    with open(folder / "snapshot/pages.img", "r+b") as pages:
        byte = pages.read(1)
        pages.seek(0)
        pages.write(bytes([byte[0] ^ 1]))


def lose_the_build(folder):
    manifest = folder / "snapshot.json"
    manifest.write_text(manifest.read_text().replace('"build": "sha256:', '"build": "sha256:00'))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (flip_a_byte, "snapshot_damaged"),
        (lambda folder: shutil.rmtree(folder / "snapshot"), "snapshot_damaged"),
        (lambda folder: (folder / "snapshot.json").write_text("{"), "snapshot_damaged"),
        (lose_the_build, "runtime_gone"),
    ],
)
def test_a_snapshot_that_cannot_be_restored_starts_from_the_files(stack, session, damage, reason):
    session.sh("x=kept; echo durable > file", shell="s")
    session.suspend()
    damage(stack.node_folder(session.id))
    assert session.sh("echo ${x:-gone}; cat file", shell="s") == "gone\ndurable"
    resume = session.get()["last_resume"]
    assert (resume["memory"], resume["reason"]) == (False, reason)
    assert resume["detail"]
    assert [event["detail"]["reason"] for event in session.events("session_resumed")] == [reason]


def test_commands_and_suspensions_may_race(session):
    def work(number):
        if number % 3:
            return session.sh(f"echo {number} >> lines")
        return session.request("POST", "/suspend").raise_for_status()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(24)))
    assert sorted(map(int, session.sh("cat lines").split())) == [n for n in range(24) if n % 3]
    assert all(event["detail"]["memory"] for event in session.events("session_resumed"))


def test_another_programs_mount_namespace_does_not_keep_a_volume_mounted(stack, session):
    argv = ["unshare", "--mount", "sh", "-c", "echo copied; read line"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bystander:
        bystander.stdout.readline()
        session.suspend()
        eventually(lambda: not stack.host_traces(session.id), 10)
