"""Real events reach a real receiver, through the worker."""

import json

import pytest
import standardwebhooks

import stockade
from sessions.webhooks.managing import MAX_WEBHOOKS
from tests.client import eventually
from tests.servers import oauth_server
from tests.webhooks.support import URL_SECRET, Receiver, subscribe

CHOSEN = "chosen-by-the-sandbox"


def test_a_reviewed_tenant_hears_of_its_events_and_of_nothing_that_a_sandbox_chose(stack):
    manager = stack.member(stack.tenant("reviewed"), "manager")
    kinds = ["review_requested", "artifact_approved", "job_succeeded", "memory_lost", "renewal_failed"]
    with Receiver() as receiver, oauth_server(down=True) as oauth:
        webhook = subscribe(stack, manager.tenant, receiver, *kinds, "egress_denied")
        stack.allow(manager.tenant, oauth)
        login = {"token_url": f"{oauth.url}/token", "client_id": "client", "client_secret": "secret"}
        manager.ok("POST", "/credentials", name="crm", env="CRM", hosts=[oauth.host], kind="oauth2", **login)
        # No rule allows the host, so the gateway refuses it without a look-up.
        step = {"command": f"echo {CHOSEN} | tee /output/{CHOSEN}; curl -s https://{CHOSEN}.example.com; :"}
        job = manager.ok("POST", "/jobs", name="totals", steps=[step], wait_seconds=100)
        reviewer = stack.member(manager.tenant, "reviewer")
        reviewer.review("approve", *job["publication"]["artifacts"]).raise_for_status()
        session = manager.session(name="crashes")
        stack.kill_sandbox(session.id)
        session.until(state="suspended")
        # Neither the wake after a loss, nor a discard on request, is another loss.
        session.sh("true")
        session.suspend(memory=False)
        marked = [each for each in session.events() if "memory_lost" in each["detail"]]
        messages = receiver.verified(webhook["secret"], 6)

    data = {each["type"]: each["data"] for each in messages}
    assert sorted(data) == sorted([*kinds, "egress_denied"])
    assert CHOSEN in manager.get("/events?limit=500").text
    assert CHOSEN not in json.dumps(messages)
    assert [data["memory_lost"]] == [
        {
            "event": event["id"],
            "tenant": manager.tenant,
            "actor": "system",
            "session": session.id,
            "session_name": "crashes",
            "reason": event["detail"]["reason"],
            "url": f"{stack.url}/sessions/{session.id}",
        }
        for event in marked
    ]
    assert (data["review_requested"]["artifacts"], data["job_succeeded"]["job"]) == (1, job["id"])
    assert data["renewal_failed"]["credential"] == "crm"
    path, headers, body = receiver.received[0]
    assert path == f"/in/{URL_SECRET}"
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        standardwebhooks.Webhook(webhook["secret"]).verify(body + b" ", headers)
    assert URL_SECRET not in stack.log
    assert webhook["secret"] not in stack.log
    manager.ok("DELETE", f"/webhooks/{webhook['id']}")


def test_the_client_and_a_name_that_leads_to_a_private_address(stack):
    manager = stack.member(stack.tenant(), "manager")
    with Receiver() as receiver, stockade.Client(stack.url, manager.token) as client:
        webhook = client.create_webhook(receiver.address, ["job_failed"], name="ci")
        assert webhook.secret.startswith("whsec_")
        sent = client.test_webhook(webhook)
        (tried,) = eventually(lambda: [each for each in client.deliveries(webhook) if each.attempts])
        assert (tried.id, tried.state, tried.status) == (sent.id, "pending", None)
        assert "private or local address" in tried.error
        assert receiver.seen == []
        assert client.redeliver(webhook, tried).id == sent.id
        assert client.resume_webhook(webhook).paused is None
        assert [(each.name, each.secret) for each in client.webhooks()] == [("ci", None)]
        client.delete_webhook(webhook)
        assert client.webhooks() == []


def test_receivers_that_never_answer_delay_no_other(stack):
    crowded, other = stack.tenant(), stack.tenant()
    with Receiver(tls=False) as silent, Receiver() as prompt:
        silent.answering.clear()
        webhooks = [subscribe(stack, crowded, silent, "member_added") for _ in range(MAX_WEBHOOKS - 1)]
        stack.member(crowded)
        # One after another, these would take minutes.
        eventually(lambda: len(set(silent.ids())) == len(webhooks))
        for tenant in (crowded, other):
            webhooks.append(subscribe(stack, tenant, prompt, "member_added"))
            stack.member(tenant)
        eventually(lambda: len(prompt.received) >= 2)
        assert {each["data"]["tenant"] for each in prompt.bodies()} == {crowded, other}
        for webhook in webhooks:
            stack.operator.ok("DELETE", f"/webhooks/{webhook['id']}")


@pytest.mark.soak
def test_a_message_outlives_the_worker_that_was_sending_it(stack):
    tenant = stack.tenant()
    with Receiver() as receiver:
        webhook = subscribe(stack, tenant, receiver, "member_added")
        receiver.answering.clear()
        first = stack.member(tenant)
        eventually(lambda: receiver.received)
        stack.kill("worker")
        second = stack.member(tenant)
        receiver.answering.set()
        names = [each["data"]["username"] for each in receiver.verified(webhook["secret"], 3)]
    assert names == [first.username, first.username, second.username]
    assert receiver.ids()[0] == receiver.ids()[1] != receiver.ids()[2]
    stack.operator.ok("DELETE", f"/webhooks/{webhook['id']}")


@pytest.mark.soak
def test_a_damaged_snapshot_and_a_deleted_build_are_heard_of(stack, owner):
    with Receiver() as receiver:
        webhook = subscribe(stack, owner.tenant, receiver, "memory_lost", "job_cancelled")
        session = owner.session()
        session.suspend()
        files = [each for each in (stack.node_folder(session.id) / "snapshot").rglob("*") if each.is_file()]
        max(files, key=lambda each: each.stat().st_size).write_bytes(b"damaged")
        session.sh("true")
        build = owner.ok("POST", "/templates", name="slow", steps=[{"command": "sleep 600"}], wait_seconds=0)
        owner.ok("DELETE", f"/templates/{build['id']}")
        lost, cancelled = receiver.verified(webhook["secret"], 2)
    assert (lost["data"]["reason"], cancelled["type"]) == ("snapshot_damaged", "job_cancelled")
    stack.operator.ok("DELETE", f"/webhooks/{webhook['id']}")
