"""The backup that docs/scaling.md describes, made with pg_dump and cp."""

import subprocess

import pytest

from tests import host_programs
from tests.client import Client, Session
from tests.egress.support import BEARER, CURL, add_credential
from tests.scale.spread import Spread
from tests.servers import Server

pytestmark = [pytest.mark.soak, pytest.mark.timeout(400)]


def run(program, *arguments):
    subprocess.run([host_programs.find(program), *arguments], env=host_programs.environment(), check=True)


def copy(source, destination):
    subprocess.run(["cp", "--archive", "--sparse=always", f"{source}/.", destination], check=True)


def test_a_dump_and_a_copy_of_the_folders_restore_an_installation(postgres, redis, tmp_path):
    dump, data, keys = tmp_path / "stockade.dump", tmp_path / "data", tmp_path / "keys"
    with Server() as api:
        with Spread(postgres, redis) as first:
            owner = first.member(first.tenant(self_review=True), "manager")
            first.allow(owner.tenant, api)
            add_credential(owner, api)
            session = owner.session(credentials=["key"])
            session.sh("x=kept; echo made > /output/file", shell="main")
            (artifact,) = session.publish()["artifacts"]
            owner.review("approve", artifact).raise_for_status()
            first.stop()
            run("pg_dump", "--format=custom", f"--file={dump}", first.database_url)
            copy(first.layout.data, data)
            copy(first.keys, keys)

        second = Spread(postgres, redis)
        run("pg_restore", "--exit-on-error", f"--dbname={second.database_url}", dump)
        copy(data, second.layout.data)
        copy(keys, second.keys)
        with second:
            owner = Client(second.url, owner.token, owner.username, owner.tenant)
            assert owner.get(f"/artifacts/{artifact['id']}/content").content == b"made\n"
            assert Session(owner, session.id).sh(f"echo $x; {CURL} {api.url}", shell="main") == "kept\nok"
            assert api.authorizations() == [BEARER]
            assert owner.session().sh("echo here") == "here"
            assert "Traceback" not in second.log
