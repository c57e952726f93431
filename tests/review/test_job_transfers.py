from tests.client import Session, eventually
from tests.egress.support import CURL, add_credential
from tests.servers import Server


def test_a_transferred_job_does_not_get_its_new_owners_credentials(stack, owner):
    heir = stack.member(owner.tenant, "manager")
    with Server() as api:
        stack.allow(owner.tenant, api)
        for client in (owner, heir):
            add_credential(client, api)
        steps = [
            {"command": "until [ -e go ]; do sleep 0.1; done"},
            {"command": f"{CURL} {api.url}", "credentials": ["key"]},
        ]
        job = owner.ok("POST", "/jobs", steps=steps, wait_seconds=0)
        session = Session(heir, job["session"])
        eventually(lambda: session.ok("GET", "/commands")["items"])
        heir.ok("DELETE", f"/tenants/{owner.tenant}/members/{owner.username}?transfer_to={heir.username}")
        session.request("POST", "/commands", json={"command": "touch go", "wait_seconds": 0})
        done = heir.ok("GET", f"/jobs/{job['id']}?wait_seconds=100")
        assert (done["state"], api.authorizations()) == ("failed", [])
        assert "no credential called 'key'" in done["reason_detail"]
