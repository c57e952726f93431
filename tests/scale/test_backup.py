"""Backups with PostgreSQL and no bucket, and the dump before a migration."""

import shutil
import subprocess
import sys

import psycopg
import pytest

from tests.backup.support import refused, with_client_programs, with_stand_in
from tests.backup.test_round_trip import restore_into, seen_from
from tests.client import Session
from tests.egress.support import BEARER, CURL, add_credential
from tests.scale.services import IN_URL, PASSWORD
from tests.servers import Server
from tests.stack import ROOT, Stack

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


def test_a_running_installation_is_restored_into_another_database(postgres, tmp_path):
    backup, programs = str(tmp_path / "backup.tar"), with_client_programs(tmp_path)
    with Server() as api:
        with Stack(DATABASE_URL=postgres.new_database()) as first:
            owner = first.member(first.tenant(self_review=True), "manager")
            first.allow(owner.tenant, api)
            add_credential(owner, api)
            session = owner.session(credentials=["key"])
            session.sh("x=kept; echo made > /output/file", shell="main")
            (artifact,) = session.publish()["artifacts"]
            owner.review("approve", artifact).raise_for_status()

            own = first.env | programs
            first.env = own | {"STOCKADE_NODE_URL": "tls://node.example.com:7443"}
            assert "names another machine" in refused(first, "backup", backup)
            first.env = own | {"STOCKADE_KEY_FILE": str(tmp_path / "none")}
            assert "key to the credentials is not in" in refused(first, "backup", backup, "--without-store")
            logged = f'echo "$@" >> {tmp_path}/arguments; exec {tmp_path}/programs/pg_dump "$@"'
            first.env = with_stand_in(tmp_path, "pg_dump", logged, own)
            first.cli("backup", backup, "--without-store")

            arguments = (tmp_path / "arguments").read_text()
            assert "--snapshot=" in arguments
            assert PASSWORD not in arguments
            assert IN_URL not in arguments
            assert session.sh("echo $x", shell="main") == "kept"
            shutil.rmtree(first.layout.blobs / "v1")
            assert "is not in" in refused(first, "backup", str(tmp_path / "lacking.tar"), "--without-store")

        second = Stack()
        assert "had STOCKADE_DATABASE_URL" in refused(second, "restore", backup)
        second.env |= programs | {"STOCKADE_DATABASE_URL": postgres.new_database()}
        with restore_into(second, backup):
            owner = seen_from(second, owner)
            assert owner.get(f"/artifacts/{artifact['id']}/content").content == b"made\n"
            assert Session(owner, session.id).sh(f"echo $x; {CURL} {api.url}", shell="main") == "kept\nok"
            assert api.authorizations() == [BEARER]
            assert len(second.operator.ok("GET", "/events?kind=backup_restored")["items"]) == 1
            assert "Traceback" not in second.log


def migrations(url):
    with psycopg.connect(url) as database:
        return set(database.execute("SELECT app, name FROM django_migrations"))


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_the_database_is_dumped_before_it_is_migrated(postgres, request, tmp_path, place):
    def run(*command, env, check=True):
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=check)

    def stockade(*arguments, env, check=True):
        return run(sys.executable, "-m", "console.cli", *arguments, env=env, check=check)

    url, copies = postgres.new_database(), tmp_path / "data/before-migrating"
    settings = {
        "STOCKADE_DATA": str(tmp_path / "data"),
        "STOCKADE_DATABASE_URL": url,
        "PYTHONPATH": str(ROOT),
    }
    env, old = with_client_programs(tmp_path) | settings, [f"stockade-200{year}-1.dump" for year in range(3)]
    copies.mkdir(parents=True)
    for name in old:
        if place == "bucket":
            env["STOCKADE_STORAGE_URL"] = (store := request.getfixturevalue("object_store")).url("dumps")
            store.client.put_object(Bucket="stockade", Key=f"dumps/before-migrating/{name}", Body=b"")
        else:
            (copies / name).touch()
    run(sys.executable, ROOT / "manage.py", "migrate", "sandboxes", "0001", "--skip-checks", env=env)
    before = migrations(url)

    too_old = with_stand_in(tmp_path, "pg_dump", "echo 'pg_dump (PostgreSQL) 9.6.1'", env)
    failed = stockade("token", env=too_old, check=False)
    assert (failed.returncode, migrations(url)) == (1, before)
    assert "older than the server" in failed.stderr
    assert "STOCKADE_SKIP_DUMP=1" in failed.stderr

    told = stockade("token", env=env).stderr
    if place == "bucket":
        *kept, name = stockade("fetch-dump", env=env).stdout.split()
        stored = store.client.get_object(Bucket="stockade", Key=f"dumps/before-migrating/{name}")[
            "Body"
        ].read()
        assert b"PGDMP" not in stored
        assert list(copies.iterdir()) == []
        stockade("fetch-dump", name, env=env)
        dump = tmp_path / name
    else:
        *kept, name = sorted(path.name for path in copies.iterdir())
        dump = copies / name
    assert kept == old[1:]
    assert name in told
    assert dump.stat().st_mode & 0o777 == 0o600
    run("pg_restore", "--no-owner", f"--dbname={(earlier := postgres.new_database())}", dump, env=env)
    assert migrations(earlier) == before < migrations(url)

    skipping = too_old | {"STOCKADE_DATABASE_URL": earlier, "STOCKADE_SKIP_DUMP": "1"}
    assert stockade("token", env=skipping).stderr == ""
    assert migrations(earlier) == migrations(url)
