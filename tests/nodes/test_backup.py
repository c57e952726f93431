"""Backups of installations with a bucket, restored where no node's disk has survived."""

import shutil

import psycopg
import pytest
from pyrage import x25519

from tests.backup.support import refused, with_client_programs, with_stand_in
from tests.backup.test_round_trip import restore_into, seen_from
from tests.client import Session, eventually, refusal
from tests.egress.support import BEARER, CURL, add_credential
from tests.servers import Server
from tests.stack import Stack

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]


def in_bucket(session):
    eventually(lambda: session.get()["in_bucket"], 300)


def erase_prefix(store, prefix):
    for key in store.keys(prefix):
        store.client.delete_object(Bucket="stockade", Key=key)


def test_a_fleet_is_restored_after_its_nodes_database_and_bucket_are_destroyed(
    new_fleet, postgres, object_store, tmp_path
):
    backup, identity, programs = (
        tmp_path / "backup",
        x25519.Identity.generate(),
        with_client_programs(tmp_path),
    )
    (tmp_path / "identity").write_text(str(identity))
    restore = ("restore", str(backup), "--identity", str(tmp_path / "identity"))
    with Server() as api, new_fleet() as first:
        owner = first.member(first.tenant(self_review=True), "manager")
        first.allow(owner.tenant, api)
        add_credential(owner, api)
        upload = owner.post("/uploads?name=given.txt", content=b"given").json()["id"]
        asleep = owner.session(credentials=["key"])
        asleep.sh("x=first; head -c 9000000 /dev/urandom > big; echo made > /output/file", shell="s")
        (artifact,) = asleep.publish()["artifacts"]
        owner.review("approve", artifact).raise_for_status()
        checkpoint = asleep.ok("POST", "/checkpoints")["id"]
        digest = asleep.sh("x=second; sha256sum big", shell="s")
        asleep.suspend()
        running = owner.session()
        running.sh("y=lost; echo latest > file", shell="s")

        first.env |= programs | {"STOCKADE_BACKUP_RECIPIENT": str(identity.to_public())}
        said = first.cli("backup", str(backup))

        assert f"files of session {running.id} as of" in said
        assert "and not its memory. It was running." in said
        assert asleep.id not in said
        assert running.sh("echo later > file; echo $y", shell="s") == "lost"

        second = new_fleet(names=())
        shutil.copytree(first.keys, second.keys, dirs_exist_ok=True)
        (second.keys / "console/credentials.key").unlink()
        second.env = own = second.env | programs
        for name, words in (("STORAGE", "has objects"), ("DATABASE", "has tables")):
            second.env = own | {f"STOCKADE_{name}_URL": first.env[f"STOCKADE_{name}_URL"]}
            assert words in refused(second, *restore)
        killed = '[ "$1" = --version ] || kill -KILL $PPID'
        second.env = with_stand_in(tmp_path, "pg_restore", killed, own)
        refused(second, *restore)
        second.env = own
        shutil.rmtree(second.layout.data)
        assert "was interrupted" in refused(second, "token")
        shutil.rmtree(second.layout.data)
        second.cli(*restore)
        # As a Pod's would be.
        shutil.rmtree(second.layout.data)
        second.layout.data.mkdir()

        with second:
            assert second.operator.ok("GET", "/nodes")["items"] == []
            live = first.node_of(running)
            added = second.operator.post("/nodes", json={"name": live.name, "url": live.node_url})
            assert refusal(added) == (409, "foreign_node")
            assert running.sh("echo $y", shell="s") == "lost"

            for name in ("web", "worker"):
                first.end(name)
            for machine in first.nodes.values():
                machine.destroy()
            erase_prefix(object_store, first.prefix)
            with psycopg.connect(postgres.url("postgres"), autocommit=True) as server:
                server.execute(f"DROP DATABASE {first.database_url.rpartition('/')[2]} WITH (FORCE)")

            machine = second.machine(live.name)
            machine.let_reach(api.port)
            machine.start()
            second.add(machine)
            there = seen_from(second, owner)
            asleep, running = Session(there, asleep.id), Session(there, running.id)
            assert (running.get()["state"], running.get()["kept"]) == ("suspended", "files")
            assert running.sh("echo ${y-none}; cat file", shell="s") == "none\nlatest"
            assert (
                asleep.sh(f"echo $x; sha256sum big; {CURL} {api.url}", shell="s") == f"second\n{digest}\nok"
            )
            assert api.authorizations() == [BEARER]
            asleep.ok("POST", "/rollback", checkpoint=checkpoint)
            assert asleep.sh("echo $x", shell="s") == "first"
            assert there.get(f"/artifacts/{artifact['id']}/content").content == b"made\n"
            assert there.session(inputs=[upload]).sh("cat /input/*") == "given"
            assert len(second.operator.ok("GET", "/events?kind=backup_restored")["items"]) == 1
            assert not [key for key in object_store.keys(second.prefix) if "unfinished" in key]

            running.suspend()
            in_bucket(running)
            machine.power_off()
            second.until_node(machine.name, "lost")
            said = second.cli("backup", str(tmp_path / "later"), "--without-objects")
            (line,) = [line for line in said.splitlines() if asleep.id in line]
            assert f"seconds before the backup, and not its memory. Its node {machine.name} is lost." in line
            assert running.id not in said
            assert "Traceback" not in second.log


def test_one_machine_with_sqlite_and_a_bucket_is_restored_with_or_without_objects(object_store, tmp_path):
    whole, small = str(tmp_path / "whole.tar"), str(tmp_path / "small.tar")
    with Stack() as first:
        owner = first.member(first.tenant())
        upload = owner.post("/uploads?name=given.txt", content=b"given").json()["id"]
        session = owner.session()
        session.sh("x=kept", shell="s")
        first.stop()
        first.env["STOCKADE_STORAGE_URL"] = object_store.url("first")
        first.cli("move")
        first.start()
        in_bucket(session)
        first.cli("backup", whole)
        assert "It has no objects" in first.cli("backup", small, "--without-objects")

        (blob,) = [key for key in object_store.keys("first") if key.startswith("first/v1/")]
        object_store.client.put_object(Bucket="stockade", Key=blob, Body=b"other")
        assert "does not match its digest" in refused(first, "backup", str(tmp_path / "damaged"))
        object_store.client.delete_object(Bucket="stockade", Key=blob)
        assert "is not in the bucket" in refused(first, "backup", str(tmp_path / "damaged"))
        assert not (tmp_path / "damaged").exists()

    def check(stack):
        there = seen_from(stack, owner)
        assert Session(there, session.id).sh("echo $x", shell="s") == "kept"
        assert there.session(inputs=[upload]).sh("cat /input/*") == "given"
        assert "Traceback" not in stack.log

    with restore_into(Stack(STORAGE_URL=object_store.url("second")), whole) as second:
        check(second)

    third = Stack(STORAGE_URL=object_store.url("first"))
    assert "--adopt-objects" in refused(third, "restore", small)
    assert "is not in the bucket" in refused(third, "restore", small, "--adopt-objects")
    object_store.client.put_object(Bucket="stockade", Key=blob, Body=b"given")
    third.cli("restore", small, "--adopt-objects")
    with third:
        check(third)
