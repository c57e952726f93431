"""One tenant fills a small disk, or its quota, beside another."""

import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from runtimes.base.disk_space import DATABASE_RESERVE_BYTES
from runtimes.base.sizes import MIB
from runtimes.storage.limiters import OVERSHOOT_BYTES
from runtimes.storage.pool import Pool
from tests.capacity.support import operator_pages
from tests.chaos.disk import Disk
from tests.client import eventually, refusal
from tests.stack import Stack

LIMITS = {"memory_mb": 128, "disk_mb": 2048}
FILL = "dd if=/dev/zero of=fill bs=1M oflag=append conv=notrunc,fsync 2>&1; sync fill"


@pytest.fixture(scope="module")
def disk():
    with Disk(1792) as disk:
        yield disk


@pytest.fixture(scope="module")
def small(disk):
    with Stack(data=disk.path / "data", MIN_FREE_DISK_MB=64) as stack:
        yield stack


@contextmanager
def session_of_new_tenant(stack, **tenant):
    session = stack.member(stack.tenant(**tenant)).session(limits=LIMITS)
    try:
        yield session
    finally:
        assert session.ok("DELETE")["state"] == "ended"


def health(stack):
    return httpx.get(f"{stack.url}/healthz")


def size_mb(session, name="fill"):
    return int(session.sh(f"stat -c %s {name}")) // MIB


def test_only_the_tenant_that_fills_the_disk_is_refused(small, disk):
    with session_of_new_tenant(small) as greedy, session_of_new_tenant(small) as bystander:
        bystander.sh("x=kept; echo kept > file", shell="s")
        eventually(lambda: "No space left" in greedy.sh(FILL) and health(small).json()["status"] != "ok", 60)
        assert size_mb(greedy) > 400
        assert shutil.disk_usage(disk.path).free > DATABASE_RESERVE_BYTES
        upload = "/uploads?name=a"
        assert refusal(greedy.client.post(upload, content=bytes(100 * MIB))) == (507, "storage_full")
        assert bystander.client.post(upload, content=bytes(MIB)).is_success

        bystander.sh("head -c 40M /dev/zero > more && sync more")
        bystander.suspend()
        assert bystander.sh("echo $x; cat file", shell="s") == "kept\nkept"
        greedy.sh("rm fill")
        eventually(lambda: greedy.run("head -c 100M /dev/zero > again")["exit_code"] == 0)
    eventually(lambda: health(small).json() == {"status": "ok"})


def test_a_sandbox_cannot_overrun_the_pool_while_the_node_is_away(small):
    """Files that are written and deleted in a loop take new blocks before the old ones are discarded."""
    pool = Pool(small.layout.node)
    with session_of_new_tenant(small) as greedy, session_of_new_tenant(small) as bystander:
        work = {
            greedy: "for n in 1 2 3; do rm -f fill; cat /dev/zero > fill; done; sync fill; touch /output/done",
            bystander: "until [ -e stop ]; do head -c 1M /dev/zero > file; sync file || touch failed; sleep .1; done",
        }
        folder = small.layout.node / "gvisor" / small.node_folder(greedy.id).name / "volume"
        for session, command in work.items():
            gate = "until [ -e go ]; do sleep .05; done; " * (session is greedy)
            session.sh(f"({gate}{command}) > /dev/null 2>&1 &")
        bystander.sh("true")
        with small.paused("node"):
            (folder / "workspace/go").touch()
            least = []
            eventually(lambda: least.append(pool.free_bytes()) or (folder / "output/done").exists(), 25)
            os.kill(small.pid("node"), signal.SIGKILL)
        assert min(least) > 32 * MIB
        assert (folder / "workspace/fill").stat().st_size > 50 * MIB
        eventually(lambda: bystander.request("PUT", "/files?path=stop", content=b"").is_success, 60)
        assert bystander.sh("ls") == "file\nstop"
        assert (greedy.get()["generation"], bystander.get()["generation"]) == (1, 1)


def test_running_sessions_share_their_tenants_quota(small):
    with session_of_new_tenant(small, quota={"storage_mb": 100}) as first:
        second = first.client.session(limits=LIMITS)
        for session in (first, second, first):
            assert "No space left" in session.sh(FILL)
        assert 50 < size_mb(first) + size_mb(second) <= 100 + 2 * 16
        second.ok("DELETE")
        small.operator.ok("PATCH", f"/tenants/{first.client.tenant}", quota={"storage_mb": 300})
        eventually(lambda: first.run("head -c 150M /dev/zero > more")["exit_code"] == 0)


def test_deleting_works_while_another_program_takes_all_that_is_freed(small, disk):
    sessions = [small.member(small.tenant()).session(limits=LIMITS) for _ in range(2)]
    sessions[0].suspend()
    with operator_pages(small) as page_at, disk.kept_full():
        # The pool gives back its free space, and the disk is not full until the other program has taken that.
        assert refusal(eventually(lambda: (reply := health(small)).is_error and reply)) == (
            503,
            "host_disk_full",
        )
        eventually(lambda: "The disk is full." in page_at("/admin/health"))
        for session in sessions:
            assert session.ok("DELETE")["state"] == "ended"
    eventually(lambda: health(small).status_code == 200)


def process_states(stack, session):
    return {
        Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
        for pid in stack.host_processes(session.id)
    }


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_a_microvm_is_held_at_its_quota_and_while_the_node_is_dead():
    with Stack(RUNTIMES="microvm", MICROVM_EMULATION=1, AGENT_TIMEOUT_SECONDS=120) as stack:
        owner = stack.member(stack.tenant(quota={"storage_mb": 60}))
        session = owner.session(limits=LIMITS)
        session.until(180, state="running")
        session.sh("x=kept", shell="s")
        session.start("sleep 600")
        os.kill(stack.pid("node"), signal.SIGKILL)
        eventually(lambda: process_states(stack, session) == {"T"})
        eventually(lambda: session.request("POST", "/commands", json={"command": "true"}).is_success, 120)

        writer = session.start("head -c 400M /dev/zero > fill; sync fill")
        eventually(lambda: session.request("GET", "/files?path=none").status_code == 507, 120)
        (volume,) = Pool(stack.layout.node).volumes.glob(f"{stack.node_folder(session.id).name}.*")
        assert 50 * MIB < volume.stat().st_blocks * 512 < 60 * MIB + OVERSHOOT_BYTES
        stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", quota={"storage_mb": 4000})
        eventually(lambda: session.wait(writer).get("exit_code") == 0, 180)
        session.suspend()
        assert (size_mb(session), session.sh("echo $x", shell="s")) == (400, "kept")


@pytest.mark.soak
@pytest.mark.timeout(300)
def test_a_container_that_grows_past_the_quota_is_suspended(docker_engine):
    with Stack(RUNTIMES="docker", DOCKER_HOST=docker_engine) as stack:
        session = stack.member(stack.tenant(quota={"storage_mb": 20})).session()
        session.start("while head -c 1M /dev/urandom >> fill; do sleep .5; done")
        session.until(200, state="suspended", reason="storage_quota")
