"""`stockade move`, on an installation that has been used."""

import shutil

import httpx
import pytest

from tests.backup.support import refused
from tests.client import Session, eventually
from tests.egress.support import BEARER, CURL, add_credential
from tests.servers import Server
from tests.stack import Stack

LISTS = ("tenants", "users", "sessions", "uploads", "artifacts", "events")


def everything(stack, tenant):
    paths = {name: f"/{name}?limit=500" for name in LISTS}
    paths |= {name: f"/{name}?tenant={tenant}" for name in ("credentials", "egress-rules")}
    return {name: stack.operator.ok("GET", path)["items"] for name, path in paths.items()}


@pytest.mark.timeout(400)
@pytest.mark.parametrize("blobs", ["folder", "bucket"])
@pytest.mark.soak
def test_an_installation_moves_whole(postgres, redis, request, tmp_path, blobs):
    urls = {"STOCKADE_DATABASE_URL": postgres.new_database(), "STOCKADE_REDIS_URL": redis.url}
    if blobs == "bucket":
        urls["STOCKADE_STORAGE_URL"] = request.getfixturevalue("object_store").url("moved")
    with Server() as api, Stack() as stack, httpx.Client(trust_env=False) as browser:
        browser.get(stack.cli("login-link", "operator"))
        owner = stack.member(stack.tenant(self_review=True), "manager")
        stack.operator.ok("DELETE", f"/tenants/{stack.tenant()}")
        stack.allow(owner.tenant, api)
        add_credential(owner, api)
        upload = owner.post("/uploads?name=caf%C3%A9.txt", content=b"given").json()["id"]
        session = owner.session(credentials=["key"], labels={"b": "1", "a": "\U0001f600"})
        session.sh("x=kept; echo made > /output/file", shell="main")
        (artifact,) = session.publish()["artifacts"]
        owner.review("approve", artifact).raise_for_status()
        session.suspend()
        before, embedded = everything(stack, owner.tenant), stack.env

        stack.env = embedded | urls
        assert "Stop it first" in refused(stack, "move")
        stack.stop()
        assert "run `stockade move`" in refused(stack, "token")
        shutil.copy(stack.layout.database, tmp_path)
        assert "and read them back" in stack.cli("move")
        stack.env = embedded
        assert "Set STOCKADE_" in refused(stack, "token")
        stack.env = embedded | urls

        stack.start()
        after = everything(stack, owner.tenant)
        moved = after["events"][len(before["events"])]
        assert moved["kind"] == "installation_moved"
        del after["events"][len(before["events"]) :]
        for each in (*before["sessions"], *after["sessions"]):
            del each["in_bucket"], each["stored_at"]
        assert after == before
        if blobs == "bucket":
            eventually(lambda: session.get()["in_bucket"], 120)
        assert browser.get(f"{stack.url}/account").status_code == 200
        assert owner.get(f"/artifacts/{artifact['id']}/content").content == b"made\n"
        assert Session(owner, session.id).sh(f"echo $x; {CURL} {api.url}", shell="main") == "kept\nok"
        assert api.authorizations() == [BEARER]
        assert owner.session(inputs=[upload]).sh("cat /input/*") == "given"
        stack.tenant()
        assert "Traceback" not in stack.log

        # A second data folder must not overwrite what is there now.
        stack.env = stack.env | {"STOCKADE_DATA": str(tmp_path)}
        assert "holds another installation" in refused(stack, "move")
        assert (tmp_path / stack.layout.database.name).exists()
