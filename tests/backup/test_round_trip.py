"""Backups of real installations, restored into another folder and used there."""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from runtimes.base.layout import Layout
from runtimes.base.pinning import blobs_pinned
from runtimes.images.image_store import ImageStore, measure_tree
from runtimes.protocol.client import NodeClient
from runtimes.protocol.node import Held, HoldForBackup, HoldSessions
from runtimes.storage.checkpoints import StoredCheckpoint
from tests.capacity.support import held, set_quota
from tests.client import Client, Session, eventually
from tests.egress.support import BEARER, CURL, add_credential
from tests.lifecycle.test_holders import HOLD_LARGE
from tests.servers import Server
from tests.stack import Stack

COUNTER = "(i=0; while :; do echo $((i+=1)) >> /workspace/count; sleep 0.02; done) >/dev/null 2>&1 &"


def restore_into(stack, backup):
    shutil.rmtree(stack.layout.data)
    try:
        stack.cli("restore", str(backup))
    finally:
        stack.layout.data.mkdir(exist_ok=True)
    return stack


def seen_from(stack, client):
    return Client(stack.url, client.token, client.username, client.tenant)


@contextmanager
def work_with_checkpoints(stack):
    """A template, and a fork and a rollback that are still queued. Yields the check of a restored copy."""
    owner = stack.member(stack.tenant(quota={"max_running": 1}))
    source = owner.session()
    source.sh("z=first; echo first > file; sleep 602 >/dev/null 2>&1 &", shell="s")
    first = source.ok("POST", "/checkpoints")["id"]
    assert owner.ok("POST", "/templates", name="project", checkpoint=first)["state"] == "ready"
    source.sh("z=second; echo second > file", shell="s")
    source.suspend()
    blocker = held(owner)
    (fork,) = source.ok("POST", "/forks", wait_seconds=0)["items"]
    assert (
        fork["state"] == source.ok("POST", "/rollback", checkpoint=first, wait_seconds=0)["state"] == "queued"
    )

    def check(copy):
        def seen(session):
            return session.sh("echo $z; cat file; pgrep -cx sleep", shell="s").split()

        there = seen_from(copy, owner)
        set_quota(copy, there, max_running=None)
        again = Session(there, source.id)
        assert seen(again) == ["first", "first", "1"]
        assert seen(Session(there, fork["id"])) == ["second", "second", "1"]
        again.ok("POST", "/rollback", checkpoint=again.ok("GET", "/checkpoints")["items"][0]["id"])
        assert seen(again) == ["second", "second", "1"]
        assert seen(there.session(template="project")) == ["first", "first", "1"]

    yield check
    owner.ok("DELETE", "/templates/project")
    for session in (Session(owner, fork["id"]), source, blocker):
        session.ok("DELETE")


def test_a_backup_of_a_running_installation_works_in_another_folder(stack, tmp_path):
    owner = stack.member(stack.tenant("reviewed"))
    reviewer = stack.member(owner.tenant, "reviewer")
    with Server() as api, work_with_checkpoints(stack) as check_checkpoints:
        stack.allow(owner.tenant, api)
        add_credential(stack.member(owner.tenant, "manager"), api, shared=True)
        upload = owner.post("/uploads", params={"name": "given.txt"}, content=b"given").json()
        asleep = owner.session(credentials=["key"], inputs=[upload["id"]])
        said = asleep.run(
            "x=42; echo kept > /workspace/file; head -c 99999 /dev/urandom > /output/a; echo said", shell="s"
        )
        (artifact,) = asleep.publish()["artifacts"]
        assert reviewer.review("approve", artifact).is_success
        content = owner.get(f"/artifacts/{artifact['id']}/content").content
        terminal = asleep.terminal()
        terminal.type("echo on-$((6*7))\n")
        terminal.shows("on-42")
        asleep.suspend()
        busy = owner.session()
        busy.sh(f"y=7; {COUNTER}", shell="s")
        waiting = busy.start("until [ -e /tmp/go ]; do sleep 0.05; done; echo went")

        stack.cli("backup", str(tmp_path), "--without-store")

        assert (asleep.get()["state"], busy.get()["state"]) == ("suspended", "running")
        assert busy.sh("touch /tmp/go /workspace/later; echo $y", shell="s") == "7"
        assert busy.wait(waiting)["stdout"] == "went\n"
        assert busy.get()["generation"] == 1
        stack.operator.ok("DELETE", f"/tenants/{owner.tenant}/tokens/{reviewer.token_id}")
        assert reviewer.get("/sessions").status_code == 401

        with restore_into(Stack(KEY_FILE=tmp_path / "keys/key"), tmp_path) as copy:
            there = seen_from(copy, owner)
            asleep, busy = Session(there, asleep.id), Session(there, busy.id)
            assert busy.until(state="suspended")["reason"] == "backup"
            assert asleep.wait(said)["stdout"] == "said\n"
            assert "on-42" in asleep.request("GET", f"{terminal.path}/recording").text
            assert asleep.sh("echo $x; cat /workspace/file /input/given.txt", shell="s") == "42\nkept\ngiven"
            asleep.sh(f"{CURL} {api.url}", shell="s")
            assert api.authorizations() == [BEARER]
            assert len(content) == 99999
            assert there.get(f"/artifacts/{artifact['id']}/content").content == content
            assert seen_from(copy, reviewer).get("/sessions").status_code == 200
            (event,) = copy.operator.ok("GET", "/events?kind=backup_restored")["items"]
            assert event["detail"]["taken_at"]

            # Memory and volume are of one moment, so the count has no gap and no repeat.
            assert busy.sh("sleep 0.1; touch /tmp/go; echo $y; ls /workspace", shell="s") == "7\ncount"
            counted = busy.sh("cat /workspace/count").split()
            assert counted == [str(number + 1) for number in range(len(counted))]
            assert busy.wait(waiting)["stdout"] == "went\n"
            volume = (copy.layout.node / f"pool/volumes/{uuid.UUID(busy.id).hex}.ext4").stat()
            assert volume.st_blocks * 512 < volume.st_size / 50
            check_checkpoints(copy)
            assert "Traceback" not in copy.log


def test_a_checkpoint_that_is_deleted_during_a_backup_stays_until_it_ends(stack, session):
    checkpoint = uuid.UUID(session.ok("POST", "/checkpoints", memory=False)["id"])
    stored = StoredCheckpoint(stack.layout.node, checkpoint.hex)
    with blobs_pinned(stack.layout):
        session.client.ok("DELETE", f"/checkpoints/{checkpoint}")
        assert stored.is_whole
    session.ok("DELETE")
    eventually(lambda: not stored.folder.exists())


def test_a_held_session_waits_and_runs_on_when_the_backup_dies(stack, session):
    session.sh("x=1", shell="s")
    client = NodeClient(stack.layout.node_socket)
    with ThreadPoolExecutor(1) as thread:
        with client.open(HoldForBackup(force=False))[1] as call:
            call.send(HoldSessions([uuid.UUID(session.id).hex]))
            assert call.receive() == Held(without_memory={})
            answer = thread.submit(session.sh, "echo $x", shell="s")
            eventually(lambda: len(session.events("command_started")) == 2)
            assert not stack.host_traces(session.id)
            assert not answer.done()
        assert answer.result() == "1"


@pytest.mark.soak
def test_a_session_that_cannot_be_saved_is_named_and_its_files_are_restored(stack, owner, tmp_path):
    holding, other = owner.session(), owner.session()
    holding.sh(f"x=1; echo kept | sudo tee file /usr/file; {COUNTER} {HOLD_LARGE}", shell="s")
    other.sh("x=2", shell="s")
    said = stack.cli("backup", str(tmp_path / "b.tar"), "--without-store")
    assert f"the files of session {holding.id}, and not its memory" in said
    assert other.id not in said
    assert holding.sh("echo $x; kill -0 $!", shell="s") == "1"

    with restore_into(Stack(), tmp_path / "b.tar") as copy:
        there = seen_from(copy, owner)
        assert Session(there, other.id).sh("echo $x", shell="s") == "2"
        after = Session(there, holding.id).run("cat file /usr/file; head -1 count")
        assert after["stdout"] == "kept\nkept\n1\n"
        assert "backup that lacks its memory" in after["notices"][0]["detail"]

    assert holding.id not in stack.cli("backup", str(tmp_path / "c.tar"), "--without-store", "--force")
    assert holding.sh("echo $x; pgrep -f 'sleep 601'; true", shell="s") == "1"


@pytest.mark.timeout(600)
@pytest.mark.soak
def test_a_backup_of_a_stopped_installation_brings_its_own_store(tmp_path):
    backup, store = tmp_path / "b.tar", tmp_path / "store"
    with Stack() as stack:
        session = stack.operator.session()
        session.sh("x=42; echo kept > /workspace/file", shell="s")
        stack.stop()
        stack.start("--keep-running")
        session.sh("true")
        stack.stop()
        assert "left running" in stack.cli("backup", "--without-store", str(tmp_path / "running.tar"))
        stack.start()
        stack.stop()
        stack.cli("backup", str(backup))
    copy = Stack(IMAGES=store)
    copy.layout = Layout(copy.layout.data, store)
    with restore_into(copy, backup):
        there = Session(seen_from(copy, session.client), session.id)
        assert there.sh("echo $x; cat /workspace/file", shell="s") == "42\nkept"
        image = ImageStore(store).current_default()
        assert image.digest == ImageStore(stack.layout.images).current_default().digest
        assert measure_tree(image.rootfs)[0] == image.digest
    shutil.rmtree(store)
    backup.unlink()
