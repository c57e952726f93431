"""The database and the host disagree, and Stockade settles it."""

import os
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

from tests.capacity.support import held, queued, usage
from tests.client import eventually, refusal


def sql(stack, *statements):
    with closing(sqlite3.connect(stack.layout.data / "stockade.sqlite3", timeout=30)) as database, database:
        for statement in statements:
            database.execute(statement)


def test_a_stop_that_is_not_confirmed_stays_charged_until_the_operator_confirms_it(stack):
    owner = stack.member(stack.tenant(quota={"max_running": 1}))
    session = owner.session()
    session.sh("x=5; echo made > /output/file", shell="main")
    # While the host has a file of it open, the volume cannot be unmounted.
    obstacle = os.open(stack.layout.node / "gvisor" / uuid.UUID(session.id).hex / "volume", os.O_RDONLY)
    try:
        shown = session.ok("POST", "/suspend", wait_seconds=100)
        assert (shown["state"], shown["reason"]) == ("quarantined", "stop_unconfirmed")
        assert usage(stack, owner).items() >= {"running": 1, "quarantined": 1}.items()
        waiting = queued(owner)
        for path in ("/publications", "/resume"):
            assert refusal(session.request("POST", path)) == (409, "session_quarantined")
        assert refusal(session.request("POST", "/confirm-stop")) == (403, "operator_required")
    finally:
        os.close(obstacle)
    assert stack.operator.ok("POST", f"{session.path}/confirm-stop")["state"] == "suspended"
    waiting.until(state="running")
    waiting.ok("DELETE")
    assert session.sh("echo $x", shell="main") == "5"


def test_a_sandbox_with_no_row_is_stopped_and_a_row_with_no_sandbox_is_freed(stack, owner):
    lost, dead = owner.session(), owner.session()
    name = uuid.UUID(lost.id).hex
    sql(stack, f"DELETE FROM sandboxes_event WHERE session_id = '{name}'", f"DELETE FROM sandboxes_session WHERE id = '{name}'")  # fmt: skip
    stack.kill_sandbox(dead.id)
    eventually(lambda: not stack.host_traces(lost.id) and usage(stack, owner)["running"] == 0)
    (orphan,) = stack.operator.ok("GET", "/orphans")["items"]
    assert (orphan["id"], orphan["size_bytes"] > 0) == (lost.id, True)
    assert stack.operator.delete(f"/orphans/{dead.id}").status_code == 404
    stack.operator.ok("DELETE", f"/orphans/{lost.id}")
    assert not stack.operator.ok("GET", "/orphans")["items"]


def test_a_database_that_is_behind_the_node_catches_up(stack, owner):
    session = owner.session()
    session.sh("x=3", shell="main")
    for state, charged in (("running", 1), ("suspended", 0)):
        session.suspend()
        session.sh("true")
        older = f"state = '{state}', charged = {charged}, generation = 1, operation = 1"
        sql(stack, f"UPDATE sandboxes_session SET {older} WHERE id = '{uuid.UUID(session.id).hex}'")
        eventually(lambda: (now := session.get())["generation"] > 1 and now["state"] == state)  # noqa: B023
        assert session.sh("echo $x", shell="main") == "3"


def test_a_volume_with_an_io_error_is_stopped_checked_and_started_again(stack, session):
    session.sh("echo kept > file; sync file .")
    mounts = map(str.split, Path("/proc/mounts").read_text().splitlines())
    (device,) = (
        device for device, point, *_ in mounts if point.endswith(f"{uuid.UUID(session.id).hex}/volume")
    )
    Path("/sys/fs/ext4", Path(device).name, "trigger_fs_error").write_text("on purpose")
    session.until(state="suspended", reason="disk_failed", kept="files")
    assert session.sh("cat file; echo more > other; cat other") == "kept\nmore"


def test_jobs_that_have_waited_long_do_not_keep_the_only_slot_from_a_person(stack, capacity):
    builder, visitor = (stack.member(stack.tenant()) for _ in range(2))
    capacity(max_running=1)
    blocker = held(builder, priority="batch")
    build, person = queued(builder, priority="batch"), queued(visitor)
    name = uuid.UUID(build.id).hex
    sql(stack, f"UPDATE sandboxes_session SET changed_at = '2020-01-01 00:00:00' WHERE id = '{name}'")
    with stack.paused("worker"):
        blocker.ok("DELETE")
        assert (person.get()["generation"], build.get()["generation"]) == (1, 0)
    build.ok("DELETE")
