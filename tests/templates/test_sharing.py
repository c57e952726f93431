from uuid import UUID

import pytest

from tests.client import eventually, refusal
from tests.templates.support import built, listed, save


def starts_from(client, name="web"):
    session = client.session(template=name)
    found = session.sh("cat whose")
    session.ok("DELETE")
    return found


def saved_by(client, text, **fields):
    session = client.session()
    session.sh(f"echo {text} > whose")
    template = save(session, **fields)
    session.ok("DELETE")
    return template


def cannot_start(client, name="web"):
    response = client.post("/sessions", json={"template": name})
    return (response.status_code, response.json().get("field")) == (422, "template")


def test_it_is_private_until_a_manager_shares_the_version_that_they_saw(stack, owner, manager, colleague):
    first = saved_by(owner, "first")
    assert (first["state"], first["shared"], listed(colleague)) == ("ready", False, [])
    for name in ("web", first["id"]):
        assert cannot_start(colleague, name)
        assert colleague.get(f"/templates/{name}").status_code == 404
    assert cannot_start(manager)
    assert refusal(owner.patch("/templates/web", json={"shared": True})) == (403, "manager_required")

    assert manager.ok("PATCH", "/templates/web", shared=True)["shared"]
    earlier = colleague.session(template="web")
    assert cannot_start(stack.member(stack.tenant(), "manager"), first["id"])
    assert refusal(colleague.delete("/templates/web")) == (403, "owner_required")
    takeover = colleague.post("/templates", json={"name": "web", "steps": [{"command": "true"}]})
    assert refusal(takeover) == (403, "owner_required")

    second = saved_by(owner, "second")
    assert not second["shared"]
    assert cannot_start(colleague)
    assert earlier.sh("cat whose") == "first"
    assert manager.patch(f"/templates/{first['id']}", json={"shared": True}).status_code == 404
    assert refusal(manager.patch("/templates/web", json={"shared": True})) == (409, "template_id_required")
    manager.ok("PATCH", f"/templates/{second['id']}", shared=True)
    assert starts_from(colleague) == "second"
    manager.ok("PATCH", "/templates/web", shared=False)
    assert cannot_start(colleague)
    kinds = [event["kind"] for event in manager.ok("GET", "/events?limit=500")["items"]]
    assert [kinds.count(f"template_{each}") for each in ("ready", "shared", "replaced", "unshared")] == [
        2,
        2,
        1,
        1,
    ]


def test_members_have_their_own_names_and_a_manager_may_replace_the_shared_one(owner, manager, colleague):
    mine, theirs = saved_by(owner, "owner"), saved_by(colleague, "colleague")
    assert manager.get("/templates/web").json()["field"] == "maker"
    assert manager.ok("GET", f"/templates/web?maker={owner.username}")["id"] == mine["id"]
    manager.ok("PATCH", f"/templates/{mine['id']}", shared=True)
    assert refusal(manager.patch(f"/templates/{theirs['id']}", json={"shared": True})) == (
        409,
        "template_name_taken",
    )
    assert (starts_from(manager), starts_from(colleague)) == ("owner", "colleague")

    saved_by(manager, "manager")
    assert listed(owner) == []
    assert listed(manager) == [(manager.username, "web", "ready"), (colleague.username, "web", "ready")]


def test_making_one_needs_control_of_the_checkpoints_session(session, colleague):
    body = {"name": "web", "checkpoint": session.ok("POST", "/checkpoints", memory=False)["id"]}
    assert colleague.post("/templates", json=body).status_code == 404
    session.ok("PUT", f"/shares/{colleague.username}", access="watch")
    assert refusal(colleague.post("/templates", json=body)) == (403, "control_required")
    session.ok("PUT", f"/shares/{colleague.username}", access="control")
    made = [
        colleague.post("/templates", json=body, headers={"Idempotency-Key": "k"}).json() for _ in range(2)
    ]
    assert made[0]["id"] == made[1]["id"]


def test_it_is_charged_until_deleted_and_outlives_its_source_and_its_maker(stack, owner, manager, colleague):
    def stored():
        return stack.operator.ok("GET", f"/tenants/{owner.tenant}")["usage"]["checkpoint_bytes"]

    session = owner.session()
    session.sh("head -c 20M /dev/urandom > data; echo owner > whose")
    save(session)
    (checkpoint,) = session.ok("GET", "/checkpoints")["items"]
    owner.ok("DELETE", f"/checkpoints/{checkpoint['id']}")
    session.ok("DELETE")
    manager.ok("PATCH", "/templates/web", shared=True)
    stack.operator.ok("DELETE", f"/tenants/{owner.tenant}/members/{owner.username}")
    assert starts_from(colleague) == "owner"
    eventually(lambda: stored() > 20 << 20)
    manager.ok("DELETE", "/templates/web")
    eventually(lambda: stored() == 0)


@pytest.mark.soak
def test_deleting_a_tenant_erases_its_templates(stack, owner):
    built(owner, "true", memory=False)
    session = owner.session(template="web")
    folder = stack.layout.node / "checkpoints" / UUID(session.get()["parent"]).hex
    session.ok("DELETE")
    assert folder.exists()
    eventually(lambda: stack.operator.delete(f"/tenants/{owner.tenant}").is_success)
    assert listed(stack.operator) == []
    eventually(lambda: not folder.exists(), 100)
