"""Changing the limits and variables of a session that exists."""

import sqlite3
import time
from contextlib import closing

import pytest

from runtimes.drivers import cgroup_tree
from tests.capacity.conftest import capacity  # noqa: F401
from tests.capacity.support import held, queued, set_quota, usage
from tests.client import eventually, refusal
from tests.lifecycle.test_holders import HOLD_LARGE

SMALL = {"cpus": 0.5, "memory_mb": 128, "disk_mb": 64}
# Past what the host allows a session of 128 MB, and for longer than the agent takes to notice.
ALLOCATE = "python3 -c 'import time; hoard = b\"x\" * 400 * 2**20; time.sleep(0.3)'"
WRITE = "head -c 150M /dev/zero > big && sync big && rm big"
TOTAL = "free -m | awk '/Mem/ {print $2}'"


def patch(session, **body):
    return session.request("PATCH", json=body)


def prepared(owner, **limits):
    session = owner.session(limits=SMALL | limits)
    session.sh("x=kept; echo written > file; echo scratch > /tmp/file", shell="s")
    return session


def has_its_processes(session):
    done = session.run("echo $x; cat file /tmp/file", shell="s")
    return (done["stdout"], done["notices"]) == ("kept\nwritten\nscratch\n", [])


def cgroup_of(stack, session):
    return cgroup_tree.tree_of(stack.layout.node).group(session.id.replace("-", ""))


def cpus_of(stack, session):
    cgroup = cgroup_of(stack, session)
    quota = next(path for path in map(cgroup._file, ("cpu.max", "cpu.cfs_quota_us")) if path.exists())
    return int(quota.read_text().split()[0]) / 100_000


def test_more_memory_and_cpu_are_usable_at_once_and_after_a_wake(stack, owner):
    session = prepared(owner)
    assert session.run(ALLOCATE)["reason"] == "out_of_memory"
    session.until_quiet()
    now = session.ok("PATCH", limits={"memory_mb": 512, "cpus": 1.5})
    assert (now["state"], now["generation"], now["limits"]["disk_mb"]) == ("running", 1, 64)
    assert cgroup_of(stack, session).memory_limit() > 512 * 2**20
    session.sh(ALLOCATE)
    assert (session.sh(TOTAL), cpus_of(stack, session)) == ("128", 1.5)
    assert usage(stack, owner).items() >= {"cpus": 1.5, "memory_mb": 512}.items()

    session.suspend()
    session.sh(ALLOCATE)
    assert has_its_processes(session)
    assert (session.sh(TOTAL), cpus_of(stack, session)) == ("512", 1.5)
    (event,) = session.events("session_resized")
    assert (event["detail"]["before"]["memory_mb"], event["detail"]["limits"]["memory_mb"]) == (128, 512)


def test_a_full_disk_grows_under_a_running_command_and_terminal(owner):
    session = prepared(owner)
    terminal, waiting = session.terminal(), session.start("until [ -e go ]; do sleep 0.1; done; echo went")
    assert "No space left" in session.run("head -c 150M /dev/zero > full")["stderr"]
    now = session.ok("PATCH", limits={"disk_mb": 256})
    assert (now["state"], now["generation"]) == ("running", 1)
    session.sh(f"{WRITE} && touch go")
    assert "No space left" in session.run("head -c 256M /dev/zero > big; rm big")["stderr"]
    assert session.wait(waiting)["stdout"] == "went\n"
    terminal.type("echo $((6 * 7))\n")
    terminal.shows("42")
    assert has_its_processes(session)

    refused = patch(session, limits={"disk_mb": 255}, allow_restart=True)
    assert (refusal(refused), "cannot shrink" in refused.text) == ((422, "invalid"), True)


def test_a_sleeping_session_is_resized_without_waking(stack, owner):
    session = prepared(owner)
    session.suspend()
    now = session.ok("PATCH", limits={"memory_mb": 512, "disk_mb": 20_000, "cpus": 1}, env={"NEW": "set"})
    assert (now["state"], now["kept"], stack.host_traces(session.id)) == ("suspended", "snapshot", [])
    assert session.sh(f"{ALLOCATE} && {WRITE} && echo $NEW") == "set"
    assert has_its_processes(session)
    assert int(session.sh("df -m --output=size . | tail -1")) > 19_000
    assert session.suspend()["storage_bytes"] < 300 * 2**20


def test_a_disk_that_cannot_grow_leaves_the_limits_and_the_processes(owner):
    session = prepared(owner)
    session.sh(HOLD_LARGE)
    refused = patch(session, limits={"disk_mb": 256, "memory_mb": 256})
    assert refusal(refused) == (409, "snapshot_failed")
    assert refused.json()["holders"][0]["command"] == "sleep 601"
    assert session.get()["limits"].items() >= SMALL.items()
    assert has_its_processes(session)
    session.sh("pkill sleep; while pgrep sleep; do :; done")
    session.ok("PATCH", limits={"disk_mb": 256})
    session.sh(WRITE)


@pytest.mark.parametrize("state", ["running", "suspended"])
def test_a_restart_needs_consent_keeps_the_files_and_is_told(owner, state):
    session = prepared(owner, memory_mb=256)
    if state == "suspended":
        session.suspend()
    change = {"name": "new", "limits": {"memory_mb": 128, "processes": 77, "cpus": 1}}
    refused = patch(session, **change)
    assert refusal(refused) == (409, "restart_needed")
    assert "memory_mb from 256 to 128 and processes from 512 to 77 needs" in refused.text
    assert (session.get()["name"], session.get()["limits"]["cpus"]) == ("", 0.5)

    now = session.ok("PATCH", **change, allow_restart=True)
    assert (now["state"], now["name"], now["kept"]) == (
        state,
        "new",
        "files" if state == "suspended" else None,
    )
    after = session.run(f"echo ${{x-gone}}; cat file; ulimit -u; {TOTAL}", shell="s")
    assert after["stdout"] == "gone\nwritten\n77\n128\n"
    assert (after["notices"][0]["kind"], "memory_mb" in after["notices"][0]["detail"]) == (
        "memory_lost",
        True,
    )

    session.suspend(memory=False)
    assert session.ok("PATCH", limits={"processes": None})["limits"]["processes"] == 512


def test_a_larger_charge_is_admitted_like_a_start(stack, owner, capacity):  # noqa: F811
    set_quota(stack, owner, cpus=2)
    first, second = held(owner, limits=SMALL), held(owner, limits=SMALL | {"cpus": 1})
    assert refusal(patch(first, limits={"cpus": 1.5}, name="lost")) == (429, "no_room")
    assert refusal(patch(first, limits={"cpus": 2.5})) == (422, "never_fits")
    assert refusal(patch(first, limits={"memory_mb": 10**9})) == (422, "invalid")
    capacity(cpus=1.6)
    assert "The host has too little CPUs" in patch(first, limits={"cpus": 1}).text
    assert (first.get()["name"], usage(stack, owner)["cpus"], cpus_of(stack, first)) == ("", 1.5, 0.5)

    second.sh("x=kept", shell="s")
    second.suspend()
    assert first.ok("PATCH", limits={"cpus": 1})["limits"]["cpus"] == 1
    assert second.ok("POST", "/resume", wait_seconds=0)["state"] == "queued"
    assert second.ok("PATCH", limits={"processes": 77}, allow_restart=True)["state"] == "queued"
    first.ok("PATCH", limits={"cpus": 0.5})
    second.until(state="running")
    assert second.sh("echo ${x-gone}; ulimit -u", shell="s") == "gone\n77"
    assert second.get()["last_resume"]["reason"] == "resized"

    third = queued(owner, limits=SMALL)
    third.ok("PATCH", limits={"cpus": 0.1, "memory_mb": 200})
    assert third.until(state="running")["limits"]["memory_mb"] == 200


def test_the_history_has_each_size_for_its_own_time_and_all_the_cpu(stack, owner):
    def total(name):
        return sum(row[name] for row in stack.operator.ok("GET", f"/tenants/{owner.tenant}/usage")["items"])

    def is_added_up():
        with closing(sqlite3.connect(stack.layout.database, timeout=30)) as database:
            return not database.execute("SELECT 1 FROM sandboxes_usageinterval").fetchall()

    session = owner.session(limits=SMALL | {"cpus": 1})
    began = time.monotonic()
    session.sh("python3 -c 'import time\nwhile time.process_time() < 0.5: pass'")
    first, small_seconds = stack.cpu_seconds(session.id), time.monotonic() - began
    session.ok("PATCH", limits={"cpus": 2, "disk_mb": 128})
    began = time.monotonic()
    session.sh("python3 -c pass")
    second, large_seconds = stack.cpu_seconds(session.id), time.monotonic() - began
    session.suspend()
    eventually(is_added_up)
    assert total("used_cpu_seconds") >= first + second
    at_two_cpus = total("allocated_cpu_seconds") - total("running_seconds")
    assert large_seconds <= at_two_cpus <= total("running_seconds") - small_seconds


def test_a_committed_change_reaches_the_node_by_itself_and_outlasts_its_restart(stack, owner):
    session = prepared(owner)
    # What a web process leaves, if it is killed just after its commit.
    with closing(sqlite3.connect(stack.layout.database, timeout=30)) as database, database:
        changes = "limits = json_set(limits, '$.cpus', 1.5), cpus = 1.5, revision = revision + 1"
        database.execute(
            f"UPDATE sandboxes_session SET {changes} WHERE id = ?", [session.id.replace("-", "")]
        )
    eventually(lambda: cpus_of(stack, session) == 1.5)

    session.ok("PATCH", limits={"memory_mb": 512}, env={"NEW": "set"})
    stack.kill("node")
    assert session.sh(f"{ALLOCATE} && echo $NEW") == "set"
    assert has_its_processes(session)


def test_more_stored_output_applies_to_the_next_command(owner):
    def kept_bytes():
        return len(
            session.request("GET", f"/commands/{session.run('yes | head -c 1M')['id']}/output").content
        )

    session = owner.session(limits={"output_mb": 4})
    assert 0 < kept_bytes() < 2**20
    session.ok("PATCH", limits={"output_mb": 64})
    assert kept_bytes() == 2**20


def test_env_is_replaced_for_later_commands_shells_and_terminals(stack, owner):
    owner.ok("POST", "/credentials", name="key", env="KEY", hosts=["api.example.com"], secret="secret-value")
    session = owner.session(env={"OLD": "1", "SAME": "1", "PATH": "/bin"}, credentials=["key"])
    session.sh("SAME=mine", shell="s")
    env = {"NEW": "two 'words'", "SAME": "1"}
    session.ok("PATCH", env=env)
    look = 'echo "${OLD-gone} $NEW $SAME ${PATH%%:*}"'
    assert session.sh(look) == "gone two 'words' 1 /home/user/.local/bin"
    assert session.sh(look, shell="s") == "gone two 'words' mine /home/user/.local/bin"
    terminal = session.terminal()
    terminal.type(f"{look}\n")
    terminal.shows("gone two 'words' 1")

    for bad in ({"KEY": "mine"}, {"1st": ""}, {"NUL": "\0"}):
        assert refusal(patch(session, env=bad)) == (422, "invalid")
    assert session.ok("GET", "/env") == {"env": env}
    session.ok("PATCH", env={"KEY": "mine"}, credentials=[])
    assert session.sh("echo $KEY ${NEW-gone}") == "mine gone"
    session.ok("PATCH", env=None, credentials=["key"])
    assert session.sh("echo $KEY") not in ("", "mine")

    changes = [event["detail"]["variables"] for event in session.events("session_env_changed")]
    assert ["NEW", "OLD", "PATH"] in changes
    assert "words" not in str([event for event in session.events() if "command" not in event["kind"]])

    colleague = stack.member(owner.tenant)
    session.ok("PUT", f"/shares/{colleague.username}", access="watch")
    assert colleague.get(f"{session.path}/env").status_code == 403


def test_a_checkpoint_from_before_a_resize_comes_back_at_the_present_size(owner):
    session = prepared(owner)
    checkpoint = session.ok("POST", "/checkpoints")
    session.ok("PATCH", limits={"memory_mb": 512, "disk_mb": 256}, env={"NEW": "set"})
    session.sh("x=changed; rm file", shell="s")
    assert session.ok("POST", "/rollback", checkpoint=checkpoint["id"])["limits"]["disk_mb"] == 256
    assert session.sh(f"{ALLOCATE} && {WRITE} && echo $x $NEW; cat file", shell="s") == "kept set\nwritten"
