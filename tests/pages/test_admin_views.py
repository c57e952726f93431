"""The operator's pages without a browser. No node runs here, as when it is down."""

import csv
import re
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from console.admin.urls import site
from console.common.streaming import StreamAborted
from console.pages import csv_export
from sessions.capacity import quotas
from sessions.core import audit
from sessions.core.actors import SYSTEM
from sessions.models import Event, Installation, Job, Session, Tenant, UsageSample, User
from sessions.people import tenants
from tests.people.conftest import Cast

SIZE = {"cpus": 1, "memory_mb": 1024, "disk_mb": 1024, "processes": 64}
PAGES = ["/", "/tenants", "/tenants/acme", "/tenants/acme/quota", "/default-quota", "/queue", "/usage", "/users", "/sessions", "/checkpoints", "/health", "/orphans", "/images", "/tokens", "/audit", "/users/member/offboard"]  # fmt: skip


@pytest.fixture
def cast(db):
    return Cast()


def session_of(cast, owner, state, slug="acme", **fields):
    session = cast.session(owner, slug, state)
    vars(session).update({"limits": SIZE, "cpus": 1, "memory_mb": 1024} | fields)
    session.save()
    return session


def sample(slug, at, running):
    amounts = dict.fromkeys(("queued", "sessions", "cpus", "memory_mb", "storage_mb"), 0)
    UsageSample.objects.create(
        tenant=Tenant.objects.get(slug=slug), at=at, running=running, peak_running=running, **amounts
    )


def table_of(response):
    async def read():
        return b"".join([chunk async for chunk in response.streaming_content])

    return list(csv.DictReader(async_to_sync(read)().decode().splitlines()))


def test_every_route_is_for_the_operator_alone(cast):
    manager, operator, trail = cast.browser("manager"), cast.browser("operator"), Event.objects.count()
    careless = Client(enforce_csrf_checks=True)
    careless.cookies = operator.cookies
    for route in site.get_urls():
        path = "/admin/" + re.sub(r"<\w+>", "acme", str(route.pattern))
        assert {manager.get(path).status_code, manager.post(path).status_code} - {405} == {403}, path
        assert Client().post(path).get("Location", "/login").startswith("/login")
        assert careless.post(path).status_code == 403
    for path in ("login/", "password_change/", "sandboxes/user/add/", "sandboxes/tenant/1/change/"):
        assert operator.get(f"/admin/{path}").status_code == 404
    assert Event.objects.count() == trail
    assert operator.get("/admin").url == "/admin/"


def test_pages_show_with_the_node_down_and_their_queries_do_not_grow(cast):
    browser = cast.browser("operator")

    def add_tenants(numbers):
        for number in numbers:
            slug = tenants.create_tenant(f"t{number}", actor=SYSTEM).slug
            User.objects.create(username=slug).memberships.create(tenant=Tenant.objects.get(slug=slug))
            sample(slug, timezone.now(), 1)
            for state in ("queued", "running", "suspended"):
                audit.record("made", session_of(cast, "member", state, slug), actor=SYSTEM)

    def queries():
        counts = {}
        for path in PAGES:
            with CaptureQueriesContext(connection) as made:
                assert browser.get(f"/admin{path}").status_code == 200, path
            counts[path] = len(made)
        return counts

    add_tenants([0])
    queries()
    few = queries()
    add_tenants(range(1, 8))
    assert queries() == few
    for path in ("/", "/health", "/orphans", "/images"):
        assert "The node is not answering" in browser.get(f"/admin{path}").text


def test_quotas_and_capacity_keep_only_what_differs_and_refuse_bad_values(cast):
    browser, acme = cast.browser("operator"), Tenant.objects.get(slug="acme")
    tenants.change_tenant(acme, actor=SYSTEM, quota={"storage_mb": 1001, "cpus": 2})
    shown = re.search(r'name="storage_mb" value="([\d.]+)"', browser.get("/admin/tenants/acme/quota").text)[1]
    browser.post("/admin/tenants/acme/quota", {"storage_mb": shown, "memory_mb": "1.5", "cpus": ""})
    assert cast.last_event()[:2] == ("tenant_changed", "operator")
    browser.post("/admin/default-quota", {"cpus": "7"})
    acme.refresh_from_db()
    assert (acme.quota, quotas.quota_of(acme).cpus) == ({"storage_mb": 1001, "memory_mb": 1536}, 7)
    browser.post("/admin/queue", {"max_running": "3"})
    for path in ("/admin/tenants/acme/quota", "/admin/default-quota", "/admin/queue"):
        for name, wrong in [("max_running", "1.5"), ("cpus", "nan"), ("memory_mb", "1e308")]:
            refused = browser.post(path, {name: wrong})
            assert (refused.status_code, f'id="id_{name}_error"' in refused.text) == (422, True)
            assert f'value="{wrong}"' in refused.text
    assert Installation.current().capacity == {"max_running": 3}

    for choice, stored in [("listed", []), ("default", None)]:
        browser.post("/admin/tenants/acme", {"exports": "open", "active": "on", "classes": choice})
        assert Tenant.objects.get(slug="acme").runtime_classes == stored


def test_sessions_are_filtered_only_by_what_the_page_offers(cast):
    session_of(cast, "member", "quarantined", name="stuck")
    session_of(cast, "teammate", "ended", name="gone")
    session_of(cast, "outsider", "suspended", "rival", name="theirs", priority="batch")
    browser = cast.browser("operator")
    for query, names in {
        "": "theirs stuck",
        "state=ended": "gone",
        "in=rival&state=&priority=": "theirs",
        "priority=batch": "theirs",
        "q=STU": "stuck",
        "owner=member": "stuck",
        "state=nonsense": "",
        "owner__password__startswith=x&o=9": "theirs stuck",
    }.items():
        shown = browser.get(f"/admin/sessions?{query}").text
        assert re.findall(r'class="strong" href="/sessions/[^>]+>(\w+)', shown) == names.split(), query
    assert "Confirm that stuck has stopped" in browser.get("/admin/sessions").text
    refused = browser.post(
        f"/admin/sessions/{Session.objects.get(name='theirs').id}/confirm-stop", follow=True
    )
    assert "not quarantined" in refused.text


def test_a_manager_sees_the_usage_and_the_queue_of_their_tenant_alone(cast):
    at = timezone.now() - timedelta(hours=2)
    sample("acme", at, 3)
    sample("rival", at, 40)
    sample("acme", at - timedelta(days=3), 9)
    session_of(cast, "outsider", "queued", "rival", name="theirs")
    job = Job.objects.create(session=session_of(cast, "member", "queued", name="ours"), deadline=at)
    manager = cast.browser("manager")
    shown = manager.get("/tenants/acme/usage").text
    assert ("The peak is 3." in shown, "ours</a>" in shown, "theirs" in shown) == (True, True, False)
    assert "The peak is 9." in manager.get("/tenants/acme/usage?days=7").text
    assert "The peak is 43." in cast.browser("operator").get("/admin/usage").text
    assert [row["running"] for row in table_of(manager.get("/tenants/acme/usage.csv?days=all"))] == ["3", "9"]
    assert manager.get("/tenants/acme/usage?days=2").status_code == 422
    assert cast.browser("member").get("/tenants/acme/usage.csv").status_code == 403
    for path in ("/tenants/acme/jobs", f"/jobs/{job.id}"):
        assert "Number 2 in the queue." in manager.get(path).text


def test_no_cell_of_an_export_is_a_formula(cast):
    names = ["=1+1", " +1", "-1", "@SUM(A1)", "\t=1", 'a";=1', "plain"]
    for name in names:
        audit.record("named", session_of(cast, "member", "suspended", name=name), actor=SYSTEM)
    browser, today = cast.browser("operator"), timezone.now().date()
    cells = [row["session_name"] for row in table_of(browser.get("/admin/audit.csv?kind=named"))]
    assert cells[:4] + cells[5:] == ["'=1+1", "' +1", "'-1", "'@SUM(A1)", 'a";=1', "plain"]
    assert not cells[4].startswith(("\t", "="))
    assert table_of(browser.get(f"/admin/audit.csv?since={today + timedelta(days=1)}")) == []
    assert browser.get("/admin/audit.csv?until=soon").status_code == 422


def test_a_long_export_comes_in_chunks_and_stops_with_its_reader_s_rights(cast, monkeypatch):
    monkeypatch.setattr(csv_export, "ROWS_PER_CHUNK", 2)
    # Another thread would not see this test's transaction.
    monkeypatch.setattr(csv_export.threads, "in_thread", lambda work: sync_to_async(work)())
    browser = cast.browser("manager")
    ids = [int(row["id"]) for row in table_of(browser.get("/tenants/acme/audit.csv"))]
    assert ids == sorted(Event.objects.filter(tenant__slug="acme").values_list("id", flat=True))
    begun = browser.get("/tenants/acme/audit.csv")
    cast.api("operator")("DELETE", "/tenants/acme/members/manager")
    with pytest.raises(StreamAborted):
        table_of(begun)
