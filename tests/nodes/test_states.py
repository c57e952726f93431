"""Sleeping sessions in the bucket, on nodes that keep no cache."""

import shutil
import sqlite3
import uuid
from contextlib import closing, contextmanager

import psycopg
import pytest

from tests.client import Session, eventually, refusal
from tests.conftest import SHARED_SETTINGS
from tests.nodes.fleet import Fleet
from tests.stack import Stack

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def installation(postgres, redis, object_store):
    with Fleet(postgres, redis, object_store, **SHARED_SETTINGS, CACHE_MB=0, STORE_SECONDS=5) as running:
        yield running


def query(fleet, statement, *parameters):
    with psycopg.connect(fleet.database_url) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else None


def states_of(fleet, subject):
    return query(fleet, "SELECT id, state, spent FROM sandboxes_storedstate WHERE subject = %s", subject)


def objects_of(fleet, state):
    return fleet.bucket.keys(f"{fleet.prefix}/states/v1/{state.hex}")


def folder_on(machine, session):
    return machine.layout.node / "sessions" / uuid.UUID(session.id).hex


def has_volume(machine, session):
    return (machine.layout.node / "gvisor" / uuid.UUID(session.id).hex).exists()


def until_evicted(fleet, session):
    session.until(120, in_bucket=True)
    eventually(lambda: not any(has_volume(machine, session) for machine in fleet.nodes.values()), 60)


def with_memory(owner, text="remembered"):
    session = owner.session()
    session.sh(f"echo {text} > /dev/shm/memory; echo written > /workspace/file")
    return session


def assert_whole(session, text="remembered"):
    assert session.sh("cat /dev/shm/memory /workspace/file") == f"{text}\nwritten"


@contextmanager
def cordoned(fleet, name):
    fleet.operator.ok("POST", f"/nodes/{name}/cordon")
    try:
        yield
    finally:
        fleet.operator.ok("POST", f"/nodes/{name}/uncordon")


@contextmanager
def bucket_away(fleet):
    for machine in fleet.nodes.values():
        machine.to_bucket.refusing = True
    try:
        yield
    finally:
        for machine in fleet.nodes.values():
            machine.to_bucket.refusing = False


def test_an_evicted_session_is_read_without_its_volume_and_wakes_on_another_node(stack, owner):
    session = with_memory(owner)
    done, sleeper = session.run("echo printed; echo result > /output/result"), session.start("sleep 1000")
    terminal = session.terminal()
    terminal.type("echo on-$((6 * 7))\n")
    terminal.shows("on-42")
    first, _ = session.get()["node"], session.suspend()
    until_evicted(stack, session)
    size = session.get()["storage_bytes"]
    query(stack, "UPDATE sandboxes_command SET created_at = created_at - interval '1 hour'")
    query(stack, "UPDATE sandboxes_terminal SET created_at = created_at - interval '1 hour'")

    assert terminal.get()["state"] == "running"
    assert session.ok("GET", f"/commands/{done['id']}")["stdout"] == "printed\n"
    assert session.ok("GET", f"/commands/{sleeper['id']}")["state"] == "running"
    assert "on-42" in terminal.text()
    assert b"on-42" in session.request("GET", f"{terminal.path}/recording").content
    assert not has_volume(stack.nodes[first], session)
    assert session.publish()["artifacts"][0]["path"] == "result"
    now = session.get()
    assert (now["state"], now["in_bucket"], now["storage_bytes"]) == ("suspended", True, size)
    assert size > 0

    with cordoned(stack, first):
        assert_whole(session)
    now = session.get()
    assert (now["node"] != first, now["in_bucket"], now["last_resume"]["memory"]) == (True, False, True)
    assert all(spent for _, state, spent in states_of(stack, session.id) if state == "ready")
    eventually(lambda: not has_volume(stack.nodes[first], session))

    states = [state for state, *_ in states_of(stack, session.id)]
    assert any(objects_of(stack, state) for state in states)
    session.ok("DELETE")
    eventually(lambda: not any(objects_of(stack, state) for state in states))


def test_changes_to_a_sleeping_session_reach_the_bucket(stack, owner):
    session = with_memory(owner)
    closed, kept = session.terminal(), session.terminal()
    before = session.suspend() and session.until(120, in_bucket=True)["stored_at"]
    until_evicted(stack, session)

    assert session.ok("PUT", "/hold", seconds=0)["state"] == "suspended"
    session.ok("DELETE", closed.path)
    until_evicted(stack, session)
    assert session.get()["stored_at"] > before
    assert_whole(session)
    assert (closed.get()["state"], kept.get()["state"]) == ("closed", "running")

    session.suspend()
    until_evicted(stack, session)
    assert session.suspend(memory=False)["kept"] == "files"
    until_evicted(stack, session)
    assert session.sh("ls /dev/shm; cat /workspace/file") == "written"


def test_a_bucket_that_is_away_loses_nothing_and_the_session_says_so(stack, owner):
    evicted, awake = with_memory(owner), with_memory(owner)
    evicted.suspend()
    until_evicted(stack, evicted)
    with bucket_away(stack):
        awake.suspend()
        assert refusal(evicted.request("POST", "/resume", json={"wait_seconds": 100})) == (
            503,
            "start_failed",
        )
        now = evicted.get()
        assert (now["state"], now["kept"], now["in_bucket"]) == ("suspended", "snapshot", True)
        assert "object store" in now["reason_detail"]
        assert "object store" in eventually(lambda: awake.get()["store_error"], 60)
        assert not awake.get()["in_bucket"]
        assert has_volume(stack.node_of(awake), awake)
        metrics = stack.operator.get(f"{stack.url}/metrics").text
        assert "stockade_store_backlog 1.0" in metrics
    awake.until(120, in_bucket=True, store_error=None)
    assert_whole(evicted)


def test_a_state_that_is_missing_is_reported_and_not_spent(stack, owner):
    session = with_memory(owner)
    session.suspend()
    until_evicted(stack, session)
    ((state,),) = query(stack, "SELECT stored_id FROM sandboxes_session WHERE id = %s", session.id)
    place = {"Bucket": "stockade", "Key": f"{stack.prefix}/states/v1/{state.hex}/manifest"}
    manifest = stack.bucket.client.get_object(**place)["Body"].read()
    stack.bucket.client.delete_object(**place)
    assert refusal(session.request("POST", "/resume")) == (503, "start_failed")
    assert "not in the bucket" in session.get()["reason_detail"]
    stack.bucket.client.put_object(**place, Body=manifest)
    assert_whole(session)


def test_a_long_fetch_is_not_quarantined(stack, owner):
    session = with_memory(owner)
    session.suspend()
    until_evicted(stack, session)
    for machine in stack.nodes.values():
        machine.to_bucket.passing.clear()
    try:
        now = session.ok("POST", "/resume", wait_seconds=1)
        assert (now["state"], now["in_bucket"]) == ("resuming", True)
        soon = "UPDATE sandboxes_session SET deadline = now() + interval '1 minute' WHERE id = %s"
        query(stack, soon, session.id)
        later = "SELECT deadline > now() + interval '10 minutes' FROM sandboxes_session WHERE id = %s"
        eventually(lambda: session.get() and query(stack, later, session.id)[0][0])
    finally:
        for machine in stack.nodes.values():
            machine.to_bucket.passing.set()
    assert_whole(session)


def test_checkpoints_are_forked_compared_and_rolled_back_to_on_any_node(stack, owner):
    session = with_memory(owner)
    digest = session.sh("head -c 8M /dev/urandom > /workspace/shared; sha256sum /workspace/shared")
    first, checkpoint = session.get()["node"], session.ok("POST", "/checkpoints")
    session.sh("echo later > /dev/shm/memory; echo new > /workspace/new")

    def holders():
        name = uuid.UUID(checkpoint["id"]).hex
        return [
            each.name for each in stack.nodes.values() if (each.layout.node / "checkpoints" / name).exists()
        ]

    session.suspend()
    until_evicted(stack, session)
    eventually(lambda: not holders())
    assert "/workspace/new" in owner.get(f"/checkpoints/{checkpoint['id']}/changes").text
    with cordoned(stack, first):
        copy = owner.session(checkpoint=checkpoint["id"])
        assert copy.get()["node"] != first
        assert_whole(copy)
        assert session.ok("POST", "/rollback", checkpoint=checkpoint["id"], wait_seconds=100)["node"] != first
    assert_whole(session)

    (present,) = (
        each for each in session.ok("GET", "/checkpoints")["items"] if each["id"] != checkpoint["id"]
    )
    (fork,) = session.ok("POST", "/forks", checkpoint=present["id"], wait_seconds=100)["items"]
    assert_whole(Session(owner, fork["id"]), "later")

    # The copy's state shares its source's objects, and must outlast that.
    copy.suspend()
    until_evicted(stack, copy)
    owner.ok("DELETE", f"/checkpoints/{checkpoint['id']}")
    eventually(lambda: not holders())
    for each in (session.id, fork["id"]):
        owner.ok("DELETE", f"/sessions/{each}")

    def of_the_source():
        rows = (*states_of(stack, checkpoint["id"]), *states_of(stack, session.id))
        return {state for _, state, _ in rows} - {"erasing"}

    eventually(lambda: of_the_source() == {"retired"}, 60)
    assert_whole(copy)
    assert copy.sh("sha256sum /workspace/shared") == digest
    copy.ok("DELETE")
    eventually(lambda: not of_the_source(), 60)


def test_a_running_sessions_files_are_stored_while_they_can_change(stack, session):
    session.start("while sleep 0.2; do date > /workspace/now; done")
    first = eventually(lambda: session.get()["stored_at"], 120)
    eventually(lambda: session.get()["stored_at"] > first)
    assert not session.get()["in_bucket"]

    idle = session.client.session()
    if idle.until_quiet()["frozen"]:
        stored_at, seen = eventually(lambda: idle.get()["stored_at"], 60), set()
        eventually(lambda: seen.add(session.get()["stored_at"]) or len(seen) > 3, 60)
        assert idle.get()["stored_at"] == stored_at


def test_a_hold_keeps_garbage_and_an_abandoned_upload_is_erased_again(stack, session):
    session.suspend()
    session.until(120, in_bucket=True)
    ((state,),) = query(stack, "SELECT stored_id FROM sandboxes_session WHERE id = %s", session.id)
    query(stack, "INSERT INTO sandboxes_erasurehold VALUES (%s, now() + interval '1 hour')", uuid.uuid4())
    session.ok("DELETE")
    postponed = "SELECT check_at > now() FROM sandboxes_storedstate WHERE id = %s"
    eventually(lambda: query(stack, postponed, state)[0][0])
    assert objects_of(stack, state)

    query(stack, "UPDATE sandboxes_erasurehold SET until = now()")
    due = "UPDATE sandboxes_storedstate SET state = %s, taken_at = NULL, check_at = now() WHERE id = %s"
    query(stack, due, "uploading", state)
    eventually(lambda: not objects_of(stack, state) and query(stack, postponed, state)[0][0])
    unknown = uuid.uuid4()
    for each in (state, unknown):
        stack.bucket.client.put_object(
            Bucket="stockade", Key=f"{stack.prefix}/states/v1/{each.hex}/0", Body=b"late"
        )
    query(stack, due, "erasing", state)
    eventually(lambda: not objects_of(stack, state))
    assert objects_of(stack, unknown)


def test_sessions_in_the_bucket_are_read_and_deleted_while_their_node_is_down(stack, owner):
    with cordoned(stack, "b"):
        read, deleted, emptied = (with_memory(owner) for _ in range(3))
    done = read.run("echo printed")
    kept = "UPDATE sandboxes_session SET cached_until = now() + interval '1 hour' WHERE id = %s"
    for session in (read, deleted, emptied):
        session.suspend()
        session.until(120, in_bucket=True)
        session.publish()
        query(stack, kept, session.id)
    machine = stack.nodes["a"]
    assert has_volume(machine, deleted)
    machine.kill()
    try:
        assert read.ok("GET", f"/commands/{done['id']}")["stdout"] == "printed\n"
        assert read.get()["node"] == "b"
        assert deleted.ok("DELETE")["state"] == "ended"
        assert emptied.suspend(memory=False)["kept"] == "files"
        assert emptied.sh("cat /workspace/file") == "written"
        assert_whole(read)
    finally:
        machine.start()
    eventually(lambda: not any(has_volume(machine, session) for session in (read, deleted, emptied)), 120)
    stack.until_node("a", "ready")


def test_a_tenant_with_slow_uploads_leaves_a_place_for_another(stack, owner):
    with cordoned(stack, "b"):
        many, other = [owner.session() for _ in range(4)], stack.member(stack.tenant()).session()
    uploading = "SELECT subject::text FROM sandboxes_storedstate WHERE state = 'uploading' AND node = 'a'"
    stack.nodes["a"].to_bucket.passing.clear()
    try:
        eventually(lambda: other.id in (ids := [key for (key,) in query(stack, uploading)]) and len(ids) == 4)
        assert len(query(stack, uploading)) == 4
        for session in many:
            session.suspend()
    finally:
        stack.nodes["a"].to_bucket.passing.set()
    for session in many:
        session.until(120, in_bucket=True)


def test_one_machine_gains_a_bucket_and_fetches_a_copy_that_it_has_lost(object_store):
    prefix = uuid.uuid4().hex
    with Stack(**SHARED_SETTINGS) as stack:
        owner = stack.member(stack.tenant())
        session = with_memory(owner)
        checkpoint = session.ok("POST", "/checkpoints")
        now = session.suspend()
        assert (now["node"], now["in_bucket"], now["stored_at"]) == ("local", False, None)
        stack.stop()
        stack.env["STOCKADE_STORAGE_URL"] = object_store.url(prefix)
        stack.start()

        session.until(120, in_bucket=True)
        assert has_volume(stack, session)
        eventually(lambda: "stockade_store_backlog 0.0" in stack.operator.get(f"{stack.url}/metrics").text)
        shutil.rmtree(folder_on(stack, session))
        assert_whole(session)
        assert_whole(owner.session(checkpoint=checkpoint["id"]))

        for each in owner.ok("GET", "/sessions")["items"]:
            owner.ok("DELETE", f"/sessions/{each['id']}")
        stack.operator.ok("DELETE", f"/tenants/{owner.tenant}")
        states = f"{prefix}/states"
        # The image, which is the installation's, stays.
        with closing(sqlite3.connect(stack.layout.database)) as database:
            keyless = "SELECT 1 FROM sandboxes_storedstate WHERE key_id IS NULL AND taken_at IS NOT NULL"
            eventually(lambda: not database.execute(keyless).fetchall())
            rows = {key for (key,) in database.execute("SELECT id FROM sandboxes_storedstate")}
        assert {key.split("/")[3] for key in object_store.keys(states)} <= rows
        assert "Traceback" not in stack.log, stack.log
