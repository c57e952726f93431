"""Copies of a session: what they get, and what they must not."""

import sqlite3
from contextlib import closing
from uuid import UUID, uuid4

import pytest

from tests import builds
from tests.checkpoints.support import fork, is_stored, listed, roll_back, set_quota, take, used
from tests.client import Session, Terminal, eventually, refusal
from tests.egress.support import BEARER, add_credential
from tests.servers import Server

MIB = 1024 * 1024


def share(session, client, access):
    session.ok("PUT", f"/shares/{client.username}", access=access)


def test_copies_run_the_sources_programs_under_new_ids_and_outlive_it(stack, owner, session):
    session.sh("x=shared; echo source > file", shell="s")
    reader, terminal = session.start("read line; echo got $line", stdin=True), session.terminal()
    set_quota(stack, owner.tenant, max_running=2, max_queued=1)
    assert refusal(session.request("POST", "/forks", json={"count": 3})) == (429, "queue_full")
    assert len(owner.ok("GET", "/sessions")["items"]) == 1

    body = {"count": 2, "labels": {"try": "a"}, "wait_seconds": 0}
    session.ok("PUT", "/hold", seconds=600)
    made, again = (
        session.request("POST", "/forks", json=body, headers={"Idempotency-Key": "fork"}).json()["items"]
        for _ in range(2)
    )
    assert [each["id"] for each in made] == [each["id"] for each in again]
    assert (made[1]["state"], made[1]["labels"], made[1]["parent"]) == (
        "queued",
        {"try": "a"},
        made[0]["parent"],
    )
    assert listed(session) == []
    assert is_stored(stack, made[0]["parent"])
    session.ok("DELETE")

    ids = {reader["id"], terminal.id}
    for number, copy in enumerate(Session(owner, each["id"]) for each in made):
        assert copy.until(state="running")["last_resume"]["memory"] is True
        (command,), (its_terminal,) = (copy.ok("GET", path)["items"] for path in ("/commands", "/terminals"))
        ids |= {command["id"], its_terminal["id"]}
        copy.ok("POST", f"/commands/{command['id']}/stdin", text=f"{number}\n")
        assert copy.wait(command)["stdout"] == f"got {number}\n"
        assert copy.sh("echo $x; cat file; echo copy > file", shell="s") == "shared\nsource"
        screen = Terminal(copy, its_terminal["id"])
        screen.type("echo $((6 * 7))\r")
        screen.shows("42")
    assert len(ids) == 6
    eventually(lambda: not is_stored(stack, made[0]["parent"]))


def test_a_placeholder_in_copied_memory_works_only_with_a_grant(stack, owner):
    colleague = stack.member(owner.tenant)

    def sends(session):
        server.seen.clear()
        session.run(f'curl -sS -H "Authorization: Bearer $held" {server.url}', shell="s")
        return [each["Authorization"] for each in server.seen]

    with Server() as server:
        stack.allow(owner.tenant, server)
        add_credential(owner, server)
        add_credential(colleague, server, secret="the-colleagues-own-secret")
        source = owner.session(credentials=["key"])
        placeholder = source.sh("held=$API_KEY; echo $held", shell="s")
        saved = take(source)
        share(source, colleague, "control")

        (own,) = fork(source)
        assert own.sh("echo $API_KEY") == placeholder
        assert sends(own) == [BEARER]
        # The slot's name alone must neither give them the owner's, nor hand theirs to the owner's programs.
        for copy in (
            *fork(own, credentials=[]),
            *fork(source, colleague),
            owner.session(checkpoint=saved["id"]),
        ):
            assert copy.get()["credentials"] == []
            assert sends(copy) == [f"Bearer {placeholder}"]
            if copy.client is colleague:
                copy.ok("PATCH", credentials=["key"])
                assert sends(copy) == ["Bearer the-colleagues-own-secret"]
            copy.ok("DELETE")

        source.ok("PATCH", credentials=[])
        assert roll_back(source, saved)["credentials"] == []
        assert BEARER not in sends(source)
        assert sends(own) == [BEARER]


def test_a_copy_is_no_way_round_access_egress_or_review(stack):
    tenant = stack.tenant("reviewed")
    owner, colleague, manager = (stack.member(tenant, role) for role in ("reviewer", "member", "manager"))
    for host in ("a.example.com", "b.example.com"):
        manager.ok("POST", "/egress-rules", host=host)
    source = owner.session()
    source.sh("echo report > /output/report.txt")
    saved = take(source, memory=False)
    source.ok("PATCH", egress=["a.example.com"])
    path, by_id = f"/checkpoints/{saved['id']}", {"checkpoint": saved["id"]}

    def tries(client):
        posts = ("/sessions", f"{source.path}/forks", f"{source.path}/rollback")
        replies = [client.get(path), client.delete(path), *(client.post(each, json=by_id) for each in posts)]
        return [reply.status_code for reply in replies]

    assert tries(stack.member(stack.tenant(), "manager")) == tries(colleague) == [404] * 5
    assert stack.operator.post(f"/sessions?tenant={stack.tenant()}", json=by_id).status_code == 404
    share(source, colleague, "watch")
    assert tries(colleague) == [200, 403, 403, 403, 403]
    share(source, colleague, "control")
    assert refusal(colleague.delete(path)) == (403, "owner_required")

    wider = {"egress": ["b.example.com"]}
    assert refusal(colleague.post("/sessions", json=by_id | wider)) == (403, "egress_narrowed")
    (first,) = fork(source, colleague, **by_id)
    (copy,) = fork(first, memory=False)
    assert copy.get().items() >= {"owner": colleague.username, "egress": ["a.example.com"]}.items()
    assert refusal(copy.request("PATCH", json=wider)) == (403, "egress_narrowed")
    assert copy.ok("PATCH", egress=None)["egress"] == ["a.example.com"]
    assert manager.ok("PATCH", copy.path, egress=None)["egress"] is None

    assert refusal(copy.request("GET", "/files?path=/output/report.txt")) == (403, "review_required")
    (artifact,) = copy.publish()["artifacts"]
    assert refusal(owner.review("approve", artifact)) == (403, "self_review")
    assert manager.review("approve", artifact).is_success


def test_a_checkpoint_gives_only_files_once_its_class_has_lost_root(stack):
    name = stack.runtime_class()
    owner = stack.member(stack.tenant(runtime_classes=[name]))
    source = owner.session()
    source.sh("x=memory; echo file > file", shell="s")
    saved = take(source)
    stack.operator.ok("PATCH", f"/runtime-classes/{name}", allow_root=False, force=True)
    assert owner.ok("GET", f"/checkpoints/{saved['id']}")["memory"] is False
    source.until(state="suspended")
    roll_back(source, saved)
    for session in (source, owner.session(checkpoint=saved["id"])):
        assert session.get()["last_resume"].items() >= {"memory": False, "reason": "class_changed"}.items()
        assert session.sh("echo $x; cat file", shell="s") == "\nfile"
        as_root = session.request("POST", "/commands", json={"command": "true", "user": "root"})
        assert refusal(as_root) == (403, "root_not_allowed")


def test_each_block_is_charged_once_and_a_full_tenant_can_save_no_more(stack, owner, session):
    session.sh("head -c 40M /dev/urandom > data; sync")
    saved = take(session, memory=False)
    (copy,) = fork(session, checkpoint=saved["id"])
    for each in (session, copy):
        each.suspend(memory=False)
    eventually(lambda: 40 <= used(stack, owner.tenant)["storage_mb"] < 75)

    for each in (session, copy):
        each.sh("head -c 40M /dev/urandom | dd of=data conv=notrunc,fsync status=none")
    eventually(lambda: used(stack, owner.tenant)["storage_mb"] >= 120)
    assert owner.ok("GET", f"/checkpoints/{saved['id']}")["size_bytes"] >= 40 * MIB
    set_quota(stack, owner.tenant, storage_mb=115)
    for path, body in (("/checkpoints", {}), ("/forks", {}), ("/rollback", {"checkpoint": saved["id"]})):
        assert refusal(session.request("POST", path, json=body)) == (429, "storage_quota")
    owner.ok("DELETE", f"/checkpoints/{saved['id']}")
    eventually(lambda: used(stack, owner.tenant)["storage_mb"] < 115)


def test_what_a_killed_process_or_a_deleted_tenant_leaves_is_settled(stack, owner, session):
    lost, unrecorded, never_taken = (take(session, memory=False)["id"] for _ in range(3))
    interrupted = (
        "UPDATE sandboxes_checkpoint SET id = ?, state = 'taking', created_at = '2020-01-01' WHERE id = ?"
    )
    with closing(sqlite3.connect(stack.layout.database, timeout=30)) as database, database:
        database.execute("DELETE FROM sandboxes_checkpoint WHERE id = ?", [UUID(lost).hex])
        database.execute(interrupted, [UUID(unrecorded).hex] * 2)
        database.execute(interrupted, [uuid4().hex, UUID(never_taken).hex])
    eventually(lambda: not is_stored(stack, lost) and session.events("checkpoint_failed"))
    assert eventually(lambda: [each["id"] for each in listed(session)]) == [unrecorded]

    fork(session, checkpoint=unrecorded)[0].ok("DELETE")
    session.ok("DELETE")
    stack.operator.ok("DELETE", f"/tenants/{owner.tenant}")
    eventually(lambda: not is_stored(stack, unrecorded))


def test_a_copy_has_its_sources_input_and_env_beside_its_own(owner):
    first, second = (owner.post(f"/uploads?name={name}", content=b"text").json()["id"] for name in ("a", "b"))
    source = owner.session(inputs=[first], env={"A": "source", "B": "source"})
    saved = take(source)["id"]
    owner.ok("DELETE", f"/uploads/{first}")
    assert owner.session(checkpoint=saved, env={"B": "copy"}).sh("ls /input; echo $A $B") == "a\nsource copy"
    copy = owner.session(checkpoint=saved, inputs=[second])
    assert (copy.get()["last_resume"]["memory"], copy.sh("ls /input")) == (True, "a\nb")
    for field, asked in (("limits.disk_mb", {"limits": {"disk_mb": 64}}), ("image", {"image": "other"})):
        assert owner.post("/sessions", json={"checkpoint": saved, **asked}).json()["field"] == field


@pytest.mark.soak
def test_a_checkpoint_keeps_its_build_until_that_is_revoked(new_stack, tmp_path):
    with new_stack() as stack:
        source = stack.operator.session()
        source.sh("x=memory; echo file > file", shell="s")
        saved, old_build = take(source), source.get()["runtime_build"]
        source.suspend(memory=False)
        stack.stop()
        stack.env["STOCKADE_RUNSC"] = str(builds.later(tmp_path))
        stack.start()
        source.sh("true")
        assert source.get()["runtime_build"] != old_build
        (copy,) = fork(source, checkpoint=saved["id"])
        assert copy.sh("echo $x", shell="s") == "memory"
        assert roll_back(source, saved)["runtime_build"] == old_build
        copy.ok("DELETE")

        stack.operator.ok("PATCH", f"/runtime-builds/{old_build}", revoked=True)
        assert "revoked" in listed(source)[-1]["files_only_reason"]
        source.until(state="suspended")
        roll_back(source, saved)
        set_quota(stack, "default", max_running=1)
        (queued,) = fork(source, checkpoint=saved["id"], wait_seconds=0)
        for session in (source, queued):
            now = session.until(state="running")
            assert (now["last_resume"]["reason"], now["runtime_build"] == old_build) == (
                "runtime_revoked",
                False,
            )
            assert session.sh("echo $x; cat file", shell="s") == "\nfile"
            session.suspend()
        assert "Traceback" not in stack.log


@pytest.mark.soak
def test_a_hundred_copies_queue_in_one_call(stack, owner, session):
    set_quota(stack, owner.tenant, max_running=2)
    made = session.ok("POST", "/forks", count=100, wait_seconds=0)["items"]
    assert len({each["id"] for each in made}) == 100
    assert sum(each["state"] == "queued" for each in made) >= 98
