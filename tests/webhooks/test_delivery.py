"""The rules of delivery, with the worker's passes made by the test, so that days need not go by."""

import json
import random
import re
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.utils import timezone

from runtimes.gateway import upstream
from sessions.core import audit, vault
from sessions.core.actors import SYSTEM
from sessions.models import Delivery, Event, IdempotentRequest, Member, Tenant, Webhook
from sessions.webhooks import managing, messages, outbox, sending
from tests.people.conftest import Cast
from tests.webhooks.support import URL_SECRET, Receiver

URL = f"https://hooks.example.com/{URL_SECRET}"


@pytest.fixture
def cast(db, monkeypatch):
    def inline(target, args, daemon):
        """Another thread would not see the test's transaction."""
        return SimpleNamespace(start=lambda: target(*args), is_alive=lambda: False)

    monkeypatch.setattr(sending, "threading", SimpleNamespace(Thread=inline))
    return Cast()


@pytest.fixture
def receiver():
    with Receiver(tls=False) as server:
        yield server


@pytest.fixture
def hook(cast, receiver):
    return subscribe(cast, receiver)


def subscribe(cast, receiver, **fields):
    """Made by the operator, and owned by the manager."""
    body = {"url": receiver.address, "kinds": ["job_failed"], "private": True} | fields
    made = cast.api("operator")("POST", "/webhooks?tenant=acme", body).json()
    path = f"/webhooks/{made['id']}"
    assert cast.api("manager")("POST", f"{path}/resume").json()["owner"] == "manager"
    return SimpleNamespace(path=path, secret=made["secret"], log=f"{path}/deliveries")


def fail_job(job="1", slug="acme"):
    audit.record("job_failed", Tenant.objects.get(slug=slug), actor=SYSTEM, job=job, reason="step_failed")


def later():
    """A pass, once every wait is over."""
    Webhook.objects.update(claimed_until=timezone.now())
    Delivery.objects.exclude(next_attempt_at=None).update(next_attempt_at=timezone.now())
    sending.send_due()


def jobs(receiver):
    return [each["data"]["job"] for each in receiver.bodies()]


def test_a_message_is_retried_for_three_days_and_can_then_be_redelivered(cast, receiver, hook):
    api, receiver.status = cast.api("manager"), 302
    fail_job()
    fail_job(slug="rival")
    sending.send_due()
    Webhook.objects.update(claimed_until=timezone.now())
    sending.send_due()
    assert len(receiver.received) == 1

    waits = []
    while (delivery := Delivery.objects.get()).next_attempt_at:
        waits.append(delivery.next_attempt_at - delivery.last_attempt_at)
        later()
    assert waits == sorted(waits)
    assert timedelta(days=3) < sum(waits, timedelta()) < timedelta(days=3.5)
    (failed,) = api.items(f"{hook.log}?state=failed")
    assert (failed["attempts"], failed["status"]) == (11, 302)
    assert failed["error"] == "The receiver answered 302. Redirects are not followed."

    receiver.status = 204
    vault.rotate_key(actor=SYSTEM)
    assert api("POST", f"{hook.log}/{failed['id']}/redeliver").status_code == 202
    later()
    assert [(each["state"], each["error"]) for each in api.items(hook.log)] == [("delivered", None)]
    assert receiver.verified(hook.secret, 12) == [failed["body"]] * 12
    assert receiver.ids() == [failed["id"]] * 12
    assert {path for path, _, _ in receiver.received} == {f"/in/{URL_SECRET}"}


def test_a_full_queue_loses_nothing_and_the_log_is_bounded(cast, receiver, hook, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_PENDING", 3)
    monkeypatch.setattr(outbox, "MAX_FINISHED", 2)
    receiver.status = 500
    for job in "01234567":
        fail_job(job)
    sending.send_due()
    sending.send_due()
    # The receiver has a rest after its failure.
    assert (jobs(receiver), Delivery.objects.count()) == (["0"], 3)
    assert cast.api("manager")("POST", f"{hook.path}/test").json()["code"] == "too_many_deliveries"
    receiver.status = 200
    while len(receiver.received) < 9:
        before = len(receiver.received)
        later()
        assert len(receiver.received) > before
    assert jobs(receiver) == list("001234567")
    assert [each["body"]["data"]["job"] for each in cast.api("manager").items(hook.log)] == ["7", "6"]


def test_an_event_that_is_read_again_after_a_restore_keeps_its_id(receiver, hook):
    cursor = Webhook.objects.get().cursor
    fail_job()
    later()
    Delivery.objects.all().delete()
    Webhook.objects.update(cursor=cursor)
    later()
    first, second = receiver.ids()
    assert first == second


def test_another_workers_claim_is_respected_until_it_lapses(receiver, hook):
    fail_job()
    Webhook.objects.update(claimed_until=timezone.now() + sending.CLAIM)
    sending.send_due()
    assert receiver.received == []
    later()
    assert jobs(receiver) == ["1"]


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("PATCH", "/tenants/acme/members/manager", {"role": "member"}),
        ("DELETE", "/tenants/acme/members/manager", None),
        ("PATCH", "/users/manager", {"active": False}),
    ],
)
def test_it_pauses_when_its_owner_stops_managing(cast, receiver, hook, method, path, body):
    Member.objects.filter(user__username="teammate").update(role="manager")
    assert "Paused until a manager" in cast.browser("operator").get("/admin/users/manager/offboard").text
    assert cast.api("operator")(method, path, body).status_code < 300
    fail_job()
    later()
    assert receiver.received == []
    assert cast.api("teammate")("GET", hook.path).json()["paused"] == "owner_left"
    assert cast.api("teammate")("POST", f"{hook.path}/resume").json()["paused"] is None
    later()
    assert jobs(receiver) == ["1"]


def test_it_pauses_at_410_and_while_its_tenant_is_inactive(cast, receiver, hook):
    operator, receiver.status = cast.api("operator"), 410
    fail_job()
    later()
    later()
    assert (operator("GET", hook.path).json()["paused"], cast.last_event()[0]) == ("gone", "webhook_paused")
    operator("POST", f"{hook.path}/resume")
    for active, count in ((False, 1), (True, 2)):
        operator("PATCH", "/tenants/acme", {"active": active})
        later()
        assert len(receiver.received) == count
    assert operator("DELETE", "/tenants/acme").status_code == 204
    assert not Webhook.objects.exists()


def test_plain_http_goes_to_no_public_address(cast, receiver, hook, monkeypatch):
    monkeypatch.setattr(upstream, "all_public", lambda found: True)
    fail_job()
    later()
    assert receiver.seen == []
    assert "must be https" in cast.api("manager")("GET", hook.path).json()["error"]


def test_only_managers_see_webhooks_and_nobody_sees_a_secret_twice(cast):
    api, body = cast.api("manager"), {"url": URL, "kinds": ["job_failed"]}
    made, repeat = (api("POST", "/webhooks", body, Idempotency_Key="k").json() for _ in range(2))
    assert repeat == made | {"secret": None}
    path = f"/webhooks/{made['id']}"
    log = f"{path}/deliveries"
    statuses = [api("POST", f"{path}/test").status_code for _ in range(managing.TESTS_PER_MINUTE + 1)]
    assert (statuses[0], statuses[-1]) == (202, 429)
    routes = [("GET", "/webhooks?tenant=acme"), ("GET", path), ("GET", log), ("DELETE", path)]
    routes += [("POST", f"{path}/{action}") for action in ("test", "resume")]
    routes += [("POST", f"{log}/{api.items(log)[0]['id']}/redeliver")]
    for who, status in {"member": 403, "reviewer": 403, "outsider": 404}.items():
        assert {cast.api(who)(*route).status_code for route in routes} == {status}
        assert cast.api(who)("POST", "/webhooks?tenant=acme", body).status_code == status
        assert cast.browser(who).get("/tenants/acme/webhooks").status_code == status

    shown = [api("GET", each).text for each in ("/webhooks", path, log)]
    shown += [cast.browser("manager").get(f"/tenants/acme{each}").text for each in ("/webhooks", path)]
    shown += [str(list(model.objects.values())) for model in (Event, Webhook, Delivery, IdempotentRequest)]
    assert [text for text in shown if URL_SECRET in text or made["secret"] in text] == []
    statuses = [api("POST", "/webhooks", body).status_code for _ in range(managing.MAX_WEBHOOKS)]
    assert statuses[-2:] == [201, 429]


def test_bad_input_is_refused_without_quoting_the_url(cast):
    for wrong, code in [
        ({"private": True}, "operator_required"),
        ({"kinds": []}, "invalid"),
        ({"kinds": ["command_started"]}, "invalid"),
        ({"name": "two\nlines"}, "invalid"),
        ({"url": URL.replace("https", "http")}, "invalid"),
        ({"url": URL + "a" * 2000}, "invalid"),
        ({"url": f"https://[{URL_SECRET}]/"}, "invalid"),
        ({"url": f"https://me:{URL_SECRET}@example.com/"}, "invalid"),
        ({"url": f"https://127.0.0.1/{URL_SECRET}"}, "private_address"),
    ]:
        refused = cast.api("manager")("POST", "/webhooks", {"url": URL, "kinds": ["job_failed"]} | wrong)
        assert refused.json()["code"] == code, wrong
        assert URL_SECRET not in refused.text


def test_slack_gets_one_line_with_one_link(cast, receiver, settings):
    subscribe(cast, receiver, format="slack", kinds=["review_requested"])
    session = cast.session("member")
    session.name = "<!channel> `R&D`"
    for approved in (3, 1):
        audit.record("publication_done", session, actor=SYSTEM, artifacts=3, auto_approved=approved)
    later()
    line = "Artifacts await review in `acme`: session `&lt;!channel&gt; 'R&amp;D'`, files `2`."
    link = f"<{settings.PUBLIC_URL}/tenants/acme/reviews|Open in Stockade>"
    assert receiver.bodies() == [{"text": f"{line} {link}", "unfurl_links": False, "unfurl_media": False}]


def test_no_text_can_mention_link_or_leave_its_quotes_in_slack():
    parts = [
        "<",
        ">",
        "&",
        "`",
        "@here",
        "#all",
        "https://",
        "example.com",
        "\n",
        "\u2028",
        "\u202e",
        "|",
        " ",
    ]
    generator = random.Random(1)
    for _ in range(500):
        quoted = messages.slack_literal("".join(generator.choices(parts, k=8)))
        assert re.fullmatch(r"`([\w /|'\u200b]|&(lt|gt|amp);|[@#.:]\u200b)+`", quoted), json.dumps(quoted)
