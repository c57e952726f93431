import hashlib
import os
import sqlite3
import uuid
from contextlib import closing

import pytest

from runtimes.base.importer import Budget, copy_output
from runtimes.protocol.errors import NodeError
from runtimes.protocol.files import CopyOutput
from runtimes.protocol.lifecycle import Launch
from tests.client import eventually, refusal
from tests.drivers.fakes import FakeRuntime, in_a_loop, node_on


def paths(publication):
    return [artifact["path"] for artifact in publication["artifacts"]]


def skipped(publication):
    return {entry["path"]: entry["reason"] for entry in publication["skipped"]}


def test_traps_are_skipped_by_name_and_honest_files_publish(stack, session):
    session.sh(
        f"""set -e; cd /output; mkdir -p sub many; echo honest > report.txt; echo too > 'sub/a b.txt'
        ln -s {stack.layout.data}/secret.key host-file; ln -s / host-root; ln -s report.txt relative
        echo x > /output/one; ln one two; truncate -s 1T sparse; touch $'bad\\xff'
        mkdir -p $(printf 'd/%.0s' $(seq 70))"""
    )
    # gVisor keeps a FIFO to itself, and takes minutes over so many files. Another runtime's guest could do both.
    output = stack.layout.node / "gvisor" / stack.node_folder(session.id).name / "volume/output"
    os.mkfifo(output / "pipe")
    for number in range(100_000):
        os.mknod(output / f"many/{number}")
    publication = session.publish()
    assert paths(publication) == ["report.txt", "sub/a b.txt"]
    assert skipped(publication) == {
        **dict.fromkeys(("host-file", "host-root", "relative"), "symlink"),
        **dict.fromkeys(("one", "two"), "hard_link"),
        "pipe": "not_a_regular_file",
        "sparse": "sparse",
        "bad\\xff": "name_not_utf8",
        "many": "too_many_files",
        "/".join("d" * 65): "path_too_long",
    }
    through_link = session.publish(paths=["host-root/etc/hostname", "missing", "/output/many/7"])
    assert (paths(through_link), set(skipped(through_link).values())) == (["many/7"], {"not_found"})
    for path in ("../workspace", "/etc/passwd", "."):
        assert session.request("POST", "/publications", json={"paths": [path]}).json()["field"] == "paths"


def test_the_budgets(tmp_path):
    (output := tmp_path / "output").mkdir()
    for name, size in {"big": 200, "report": 50, **{f"junk{number}": 0 for number in range(5)}}.items():
        (output / name).write_bytes(b"x" * size)
    copy_output(output, tmp_path, None, Budget(files=3, bytes=100))
    assert (tmp_path / "pack").read_bytes() == b"x" * 50
    assert (tmp_path / "files.jsonl").read_text().count("\n") == 3
    summary = (tmp_path / "summary.json").read_text()
    assert (summary.count("too_large"), summary.count("too_many_files")) == (1, 3)


def test_a_file_that_is_rewritten_in_a_loop_matches_its_digest(session, reviewer):
    script = """
import itertools, os
file = os.open("/output/busy", os.O_WRONLY | os.O_CREAT)
for turn in itertools.count():
    for block in range(64):
        os.pwrite(file, bytes([turn % 251]) * 65536, block * 65536)
"""
    writer = session.run(argv=["python3", "-c", script], wait_seconds=0)
    session.sh("until [ $(stat -c %s /output/busy 2>/dev/null || echo 0) = 4194304 ]; do sleep 0.1; done")
    for _ in range(3):
        (artifact,) = eventually(lambda: session.publish()["artifacts"])
        reviewer.review("approve", artifact).raise_for_status()
        content = reviewer.get(f"/artifacts/{artifact['id']}/content").content
        assert hashlib.sha256(content).hexdigest() == artifact["sha256"]
        # One moment of one pass: what it had written of this turn, then what was left of the last.
        assert len(set(content[::4096])) <= 2
    assert session.ok("GET", f"/commands/{writer['id']}")["state"] == "running"


def test_a_suspended_session_publishes_without_waking(stack, session):
    session.sh("x=kept; echo one > /output/a; echo one > /output/b", shell="s")
    session.suspend()
    first = session.publish(note="first")
    assert (paths(first), first["note"], first["artifacts"][0]["generation"]) == (["a", "b"], "first", 1)
    assert (session.get()["state"], stack.host_traces(session.id)) == ("suspended", [])

    assert session.sh("echo two > /output/b; echo $x", shell="s") == "kept"
    second = session.publish()
    assert (paths(second), second["artifacts"][0]["generation"]) == (["b"], 2)
    assert second["skipped"] == [
        {"path": "a", "reason": "unchanged", "artifact": first["artifacts"][0]["id"]}
    ]
    session.ok("DELETE")
    states = [each["state"] for each in session.client.ok("GET", f"/publications/{first['id']}")["artifacts"]]
    assert states == ["pending", "superseded"]
    assert refusal(session.request("POST", "/publications")) == (409, "session_ended")
    eventually(lambda: not list(stack.node_folder(session.id).glob("exports/*")))


def test_an_import_survives_a_killed_worker_and_takes_the_files_as_they_were(stack, session):
    session.sh("cd /output; head -c 100M /dev/urandom > big; echo before > note")
    started = session.ok("POST", "/publications", wait_seconds=0)
    session.sh("echo after > /output/note")
    with closing(sqlite3.connect(stack.layout.data / "stockade.sqlite3", timeout=30)) as database:
        attempts = "SELECT attempts FROM sandboxes_publication WHERE id = ?"
        eventually(lambda: database.execute(attempts, [started["id"].replace("-", "")]).fetchone()[0])
    stack.kill("worker")
    done = session.client.ok("GET", f"/publications/{started['id']}?wait_seconds=100")
    assert (done["state"], paths(done)) == ("done", ["big", "note"])
    assert done["artifacts"][1]["sha256"] == hashlib.sha256(b"before\n").hexdigest()
    assert len(session.events("publication_done")) == 1


def test_a_long_list_of_artifacts_is_streamed_whole(owner):
    names = sorted(f"{number}.txt" for number in range(1000))
    script = "cd /output; for n in {0..999}; do echo same > $n.txt; done"
    # Text that looks like the place where the list goes.
    decoy = '"artifacts": []'
    body = {"name": decoy, "steps": [{"command": script}], "wait_seconds": 100}
    reply = owner.request("POST", "/jobs", json=body)
    publication = reply.json()["publication"]
    assert (reply.status_code, reply.headers["Transfer-Encoding"]) == (201, "chunked")
    assert (paths(publication), publication["note"]) == (names, decoy)
    assert owner.ok("GET", f"/publications/{publication['id']}") == publication
    last = publication["artifacts"][-1]
    assert owner.ok("GET", f"/artifacts/{last['id']}") == last


def test_tenants_share_no_stored_content(stack, session):
    other = stack.member(stack.tenant()).session()
    for each in (session, other):
        each.sh(f"echo {session.id} | tee /output/a > /output/b")
        digest = each.publish()["artifacts"][0]["sha256"]
    assert len(list(stack.layout.data.glob(f"blobs/v1/*/*/{digest}"))) == 2


@in_a_loop
async def test_nothing_is_copied_without_a_fence(tmp_path):
    runtime = FakeRuntime()
    async with node_on(runtime, tmp_path) as node:
        await node.order(Launch, 2, 1)
        with pytest.raises(NodeError) as error:
            await node.call(CopyOutput(node.session, uuid.uuid4(), None, Budget(9, 9)))
        assert error.value.code == "fence_unconfirmed"
        assert (await node.status()).outcome.phase == "running"
    assert list(tmp_path.glob("node/sessions/*/exports/*")) == []
