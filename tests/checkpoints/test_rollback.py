"""Taking checkpoints and going back to them, through the API."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints.support import folder_of, is_stored, listed, roll_back, set_quota, take, used
from tests.client import eventually, refusal
from tests.lifecycle.test_holders import HOLD_LARGE


def test_a_rollback_restores_memory_files_and_programs_and_can_be_undone(session):
    session.sh("x=before; echo before > file", shell="s")
    reader, terminal = session.start("read line; echo got $line", stdin=True), session.terminal()
    once = {"json": {"name": "good"}, "headers": {"Idempotency-Key": "take"}}
    good = session.request("POST", "/checkpoints", **once).json()
    assert good.items() >= {"name": "good", "session": session.id, "memory": True, "kind": "manual"}.items()
    assert session.request("POST", "/checkpoints", **once).json()["id"] == good["id"]

    session.sh("x=after; echo after > file", shell="s")
    assert session.ok("POST", f"/commands/{reader['id']}/cancel")["state"] == "cancelled"
    later, later_terminal = session.start("sleep 600"), session.terminal()
    once = {"json": {"checkpoint": good["id"]}, "headers": {"Idempotency-Key": "back"}}
    for _ in range(2):
        back = session.request("POST", "/rollback", **once).json()
        assert (back["id"], back["state"], back["generation"]) == (session.id, "running", 2)
    assert session.sh("echo $x; cat file", shell="s") == "before\nbefore"
    assert session.wait(later).items() >= {"state": "lost", "reason": "rolled_back"}.items()
    assert later_terminal.get().items() >= {"state": "lost", "reason": "rolled_back"}.items()
    session.ok("POST", f"/commands/{reader['id']}/stdin", text="this\n")
    assert session.wait(reader).items() >= {"state": "exited", "stdout": "got this\n"}.items()
    terminal.type("echo $((6 * 7))\r")
    terminal.shows("42")

    undo, _ = listed(session)
    assert undo["kind"] == "before_rollback"
    roll_back(session, undo)
    assert session.sh("echo $x; cat file", shell="s") == "after\nafter"
    assert [len(session.events(kind)) for kind in ("checkpoint_created", "session_rolled_back")] == [3, 2]


def test_memory_that_cannot_be_saved_fails_with_its_cause_and_changes_nothing(session):
    start = take(session)
    session.sh(f"x=kept; echo now > file; {HOLD_LARGE}", shell="s")
    for path, body in (("/checkpoints", {}), ("/forks", {}), ("/rollback", {"checkpoint": start["id"]})):
        response = session.request("POST", path, json=body)
        assert refusal(response) == (409, "snapshot_failed")
        assert [holder["path"] for holder in response.json()["holders"]] == ["/workspace/large"]
    assert [each["id"] for each in listed(session)] == [start["id"]]
    # Its next start must not carry out the rollback that failed.
    session.suspend(force=True)
    assert session.sh(f"echo $x; cat file; {HOLD_LARGE}", shell="s") == "kept\nnow"

    assert roll_back(session, start, memory=False)["last_resume"]["memory"] is True
    assert session.run("ls").items() >= {"stdout": "", "notices": []}.items()
    undo = listed(session)[0]
    assert (undo["memory"], undo["files_only_reason"]) == (False, "It was taken without memory.")
    assert roll_back(session, undo)["last_resume"]["memory"] is False
    assert session.sh("cat file") == "now"


def test_a_rollback_to_a_damaged_checkpoint_leaves_the_session_as_it_was(stack, session):
    damaged = take(session)
    session.sh("x=kept; echo now > file", shell="s")
    for manifest in folder_of(stack, damaged["id"]).glob("*.json"):
        manifest.write_text("damaged")
    response = session.request("POST", "/rollback", json={"checkpoint": damaged["id"]})
    assert refusal(response) == (409, "rollback_failed")
    assert session.sh("echo $x; cat file", shell="s") == "kept\nnow"


def test_no_acknowledged_write_is_lost_to_a_rollback(session):
    start, stop, written = take(session), threading.Event(), []

    def write():
        while not stop.is_set():
            name = str(len(written))
            response = session.request("PUT", f"/files?path=/workspace/{name}", content=b"x")
            written.append(name if response.is_success else None)

    with ThreadPoolExecutor() as threads:
        writer = threads.submit(write)
        try:
            eventually(lambda: any(written))
            roll_back(session, start)
            count = len(written)
            eventually(lambda: any(written[count + 1 :]))
        finally:
            stop.set()
        writer.result()
    after = set(session.sh("ls").split())
    roll_back(session, listed(session)[0])
    before = set(session.sh("ls").split())
    assert before
    assert after
    assert before.isdisjoint(after)
    assert before | after >= set(filter(None, written))


def test_a_sleeping_session_is_saved_asleep_and_its_rollback_queues(stack, owner, session):
    session.sh("x=first", shell="s")
    session.suspend()
    first = take(session)
    assert first["memory"]
    assert session.get().items() >= {"state": "suspended", "generation": 1}.items()
    session.sh("x=second", shell="s")
    session.suspend()
    set_quota(stack, owner.tenant, max_running=1)
    other = owner.session()
    other.ok("PUT", "/hold", seconds=600)
    assert refusal(other.request("POST", "/rollback", json={"checkpoint": first["id"]})) == (422, "invalid")

    set_quota(stack, owner.tenant, max_queued=0)
    assert refusal(session.request("POST", "/rollback", json={"checkpoint": first["id"]})) == (
        429,
        "queue_full",
    )
    assert len(listed(session)) == 1
    set_quota(stack, owner.tenant, max_queued=1)
    assert roll_back(session, first, wait_seconds=0)["state"] == "queued"
    for path in ("/checkpoints", "/publications"):
        assert refusal(session.request("POST", path, json={})) == (409, "session_not_started")
    owner.ok("DELETE", f"/checkpoints/{first['id']}")
    assert refusal(owner.get(f"/checkpoints/{first['id']}")) == (404, "not_found")
    other.ok("DELETE")
    assert session.sh("echo $x", shell="s") == "first"
    eventually(lambda: not is_stored(stack, first["id"]))

    (undo,) = listed(session)
    assert is_stored(stack, undo["id"])
    assert used(stack, owner.tenant)["checkpoint_bytes"]
    session.ok("DELETE")
    eventually(lambda: not is_stored(stack, undo["id"]) and not used(stack, owner.tenant)["storage_mb"])


@pytest.mark.soak
def test_a_rollback_whose_request_is_killed_is_finished(stack, session):
    session.sh("echo before > file")
    start = take(session)
    session.sh("echo after > file")
    with ThreadPoolExecutor() as threads:
        threads.submit(roll_back, session, start)
        eventually(lambda: session.events("rollback_requested"))
        stack.kill("web")
    session.until(state="running", generation=2)
    assert session.sh("cat file") == "before"
    roll_back(session, listed(session)[0])
    assert session.sh("cat file") == "after"


@pytest.mark.soak
def test_automatic_checkpoints_do_not_crowd_out_named_ones(session):
    session.suspend(memory=False)
    named = [take(session, name=str(number)) for number in range(100)]
    assert refusal(session.request("POST", "/checkpoints")) == (429, "too_many_checkpoints")
    for _ in range(11):
        roll_back(session, named[0])
    kinds = [each["kind"] for each in session.ok("GET", "/checkpoints?limit=500")["items"]]
    assert kinds == ["before_rollback"] * 10 + ["manual"] * 100
