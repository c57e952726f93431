from datetime import UTC, datetime

import pytest

from tests.client import eventually
from tests.marks import soak

HOG = "python3 -c 'hoard = []\nwhile True: hoard.append(b\"x\" * 10**7)'"


def test_a_memory_hog_is_killed_and_the_session_lives(owner):
    session = owner.session(limits={"memory_mb": 256})
    session.sh("x=kept", shell="s")
    assert session.sh("free -m | awk '{print $2}' | tail -2") == "256\n0"
    assert session.sh("python3 -c 'print(len(b\"x\" * 180 * 2**20))'") == str(180 * 2**20)
    hog = session.run(HOG)
    assert (hog["state"], hog["exit_code"], hog["reason"]) == ("exited", 137, "out_of_memory")
    assert "No space left" in session.run("cat /dev/zero > /dev/shm/fill; rm /dev/shm/fill")["stderr"]
    assert session.sh("echo $x", shell="s") == "kept"
    assert eventually(lambda: session.events("process_killed"))[0]["detail"] == {"process": "python3"}


@pytest.mark.parametrize(
    "program",
    [
        'open("f").read()',
        *soak("import mmap; mmap.mmap(-1, 2**31, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).write(bytes(2**31))"),
    ],
    ids=["read", "populate"],
)
def test_one_call_that_fills_memory_ends_only_its_process(session, program):
    session.sh("x=kept; truncate -s 2G f", shell="s")
    hog = session.run(argv=["python3", "-c", program])
    assert (hog["state"], hog["exit_code"], hog["reason"]) == ("exited", 137, "out_of_memory")
    assert session.sh("echo $x", shell="s") == "kept"


def test_a_file_larger_than_memory_is_copied_and_read_in_pieces(owner):
    session = owner.session(limits={"memory_mb": 128})
    copies = "dd if=/dev/zero of=f bs=1M count=500 status=none; cp f /tmp/f; cp /tmp/f /var/tmp/f"
    assert session.sh(f"{copies}; dd if=/var/tmp/f bs=1M status=none | wc -c") == str(500 * 2**20)


@pytest.mark.parametrize(
    "hog",
    ["python3 -c 'import time; hoard = b\"x\" * 2**29; time.sleep(45)'", *soak(HOG)],
    ids=["resting", "endless"],
)
def test_a_sandbox_that_outruns_the_guard_dies_with_its_files_and_a_reason(owner, hog):
    session = owner.session(limits={"memory_mb": 128})
    session.sh("echo durable > file")
    lost = session.run(f"kill -STOP 1; {hog}", user="root")
    assert (lost["state"], lost["reason"]) == ("lost", "out_of_memory")
    assert "128 MB" in session.until(state="suspended", reason="out_of_memory", kept="files")["reason_detail"]
    assert session.sh("cat file") == "durable"


@pytest.mark.parametrize("user", ["root", *soak("user")])
def test_a_fork_loop_hurts_only_its_command(owner, user):
    session = owner.session(limits={"processes": 64})
    session.sh("x=kept", shell="s")
    loop = session.start("f() { f | f; }; f & exec sleep 600", user=user)
    eventually(lambda: "fork: retry" in session.ok("GET", f"/commands/{loop['id']}")["stderr"], 60)
    assert session.request("PUT", "/files?path=file", content=b"still works").status_code == 200
    assert session.ok("POST", f"/commands/{loop['id']}/cancel")["state"] == "cancelled"
    assert session.sh("echo $x $(cat file)", shell="s") == "kept still works"
    assert session.get()["generation"] == 1


def test_a_command_can_still_run_when_the_table_is_full(owner):
    session = owner.session(limits={"processes": 16})
    session.run(argv=["python3", "-c", "import os, time\nwhile os.fork(): pass\ntime.sleep(600)"])
    assert session.sh("kill -9 -1; echo $UID") == "1000"
    assert session.sh("grep -E '^(Uid|Gid|CapPrm|CapEff)' /proc/self/status | cut -f2- | xargs") == (
        "1000 1000 1000 1000 1000 1000 1000 1000 0000000000000000 0000000000000000"
    )
    assert "PermissionError" in session.run("python3 -c 'import os; os.seteuid(0)'")["stderr"]


def test_cpu_is_capped(stack, owner):
    session = owner.session(limits={"cpus": 0.25})
    session.sh("timeout 4 sh -c 'while :; do :; done & while :; do :; done' || true")
    used, awake = stack.cpu_seconds(session.id), seconds_awake(session)
    assert 0.2 < used <= 0.25 * awake + 0.2


def seconds_awake(session):
    return (datetime.now(UTC) - datetime.fromisoformat(session.get()["created_at"])).total_seconds()


def test_a_sandbox_sees_no_network_no_host_and_no_neighbour(stack, owner):
    session, neighbour = owner.session(), owner.session()
    neighbour.sh("touch /tmp/theirs theirs; sudo touch /usr/theirs; sleep 654 &")
    assert "gVisor" in session.sh("dmesg")
    assert session.sh("tail -n +3 /proc/net/dev | cut -d: -f1 | xargs") == "lo"
    assert session.run(f"curl -s 127.0.0.1:{stack.port}/healthz")["exit_code"] == 7
    assert (
        session.run(f"ls {stack.layout.data} /tmp/theirs theirs /usr/theirs; pgrep sleep", user="root")[
            "stdout"
        ]
        == ""
    )
    # A current gVisor closes the agent's variables even to root.
    variables = session.sh("env; cat /proc/1/environ || true", user="root")
    assert "STOCKADE" not in variables.replace(f"STOCKADE_SESSION_ID={session.id}", "")
    for attempt in ("kill -STOP 1", "echo > /proc/1/fd/1", "cat /proc/1/mem", "sudo touch /.stockade/x"):
        assert session.run(attempt)["exit_code"] == 1, attempt


def test_root_cannot_change_what_sessions_share(owner):
    session, shared = owner.session(), "/.stockade/runtimes/__init__.py /etc/debian_version"
    before = session.sh(f"cat {shared}")
    session.sh(
        f"""for path in {shared}; do
            python3 -c "import os, sys; os.open(sys.argv[1], os.O_RDONLY | os.O_TRUNC)" $path
            : > $path; chmod 0 $path; rm $path
        done; true""",
        user="root",
    )
    assert owner.session().sh(f"cat {shared}") == before
