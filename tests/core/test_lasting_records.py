"""Events and usage outlive their tenant, and those that earlier releases stored are carried over."""

import importlib
from datetime import timedelta

import pytest
from django.apps import apps
from django.utils import timezone

from sessions.core import audit
from sessions.core.actors import SYSTEM, Actor
from sessions.lifecycle import managing
from sessions.models import Event, Member, Session, Tenant, UsageInterval, UsageSample
from sessions.people import members, tenants, tokens
from tests.pages.test_admin_views import table_of
from tests.people.conftest import Cast


@pytest.fixture
def cast(db):
    return Cast()


def migrate(step):
    getattr(importlib.import_module("sessions.migrations.0016_fill_lasting_records"), step)(apps, None)


def test_a_later_tenant_with_the_same_slug_and_id_gets_none_of_the_records(cast):
    operator, acme, now = cast.api("operator"), Tenant.objects.get(slug="acme"), timezone.now()
    session = cast.session("acme/ci")
    for name in ("first", "second"):
        managing.change_session(session, actor=Actor(session.owner), name=name)
    Session.objects.update(state="ended")
    UsageInterval.objects.create(tenant=acme, began=now - timedelta(seconds=120), ended=now, running=1)
    before = operator.items("/events?tenant=acme")
    assert operator("DELETE", "/tenants/acme").status_code == 204

    *after, last = operator.items("/events?tenant=acme")
    key = last["deleted_tenant"]
    assert (last["kind"], after) == ("tenant_deleted", [each | {"deleted_tenant": key} for each in before])
    assert [
        (each["actor"], each["tenant"], each["session"], each["session_name"]) for each in after[-2:]
    ] == [("ci", "acme", str(session.id), name) for name in ("first", "second")]
    assert cast.api("outsider")("GET", "/events?tenant=acme").status_code == 404

    members.add_person(Tenant.objects.create(pk=acme.pk, slug="acme"), "manager", "manager", actor=SYSTEM)
    heir = cast.api(tokens.issue_token(Member.objects.get(tenant__slug="acme"), actor=SYSTEM)[1])
    for reader in (heir, operator):
        assert [each["kind"] for each in reader.items("/events?tenant=acme")] == [
            "member_added",
            "token_issued",
        ]
        assert reader.items("/tenants/acme/usage") == []
    for path in (f"/events?tenant={key}", f"/tenants/{key}/usage"):
        assert heir("GET", path).status_code == 404
    assert sum(row["running_seconds"] for row in operator.items(f"/tenants/{key}/usage")) == pytest.approx(
        120
    )
    for export in ("usage", "audit"):
        rows = table_of(cast.browser("operator").get(f"/admin/{export}.csv?in={key}"))
        assert {(row["tenant"], row["deleted_tenant"]) for row in rows} == {("acme", key)}


def test_old_samples_count_as_they_did_and_the_last_ends_where_the_exact_count_begins(cast):
    held = {"running": 1, "queued": 3, "sessions": 4, "cpus": 2, "memory_mb": 100, "storage_mb": 5}
    session, now = cast.session("member"), timezone.now()
    for seconds in (400, 100):
        UsageSample.objects.create(tenant=session.tenant, at=now - timedelta(seconds=seconds), **held)
    migrate("total_old_samples")
    whole, last = UsageSample.objects.order_by("at")
    assert (whole.allocated_cpu_seconds, whole.memory_mb_seconds, whole.peak_queued) == (600, 30_000, 3)
    assert last.running_seconds == pytest.approx((Session.objects.get().metered_at - last.at).total_seconds())


def test_blanked_events_go_back_to_their_tenant_where_that_is_certain(cast):
    def delete_as_before(tenant):
        audit.record("tenant_deleted", None, actor=SYSTEM, slug=tenant.slug)
        tenant.delete()

    audit.record("session_held", cast.session("member"), actor=SYSTEM)
    Session.objects.update(name="kept")
    one = tenants.create_tenant("one", actor=SYSTEM)
    audit.record("member_added", one, actor=SYSTEM)
    audit.record("signed_in", None, actor=SYSTEM)
    tokens.issue_operator_token()
    two = tenants.create_tenant("two", actor=SYSTEM)
    audit.record("role_changed", one, actor=SYSTEM)
    delete_as_before(one)
    audit.record("member_removed", two, actor=SYSTEM)
    delete_as_before(two)
    migrate("name_sessions")
    migrate("find_deleted_tenants")
    assert Event.objects.get(kind="session_held").session_name == "kept"
    for slug, kind in ("one", "member_added"), ("two", "member_removed"):
        found = cast.api("operator").items(f"/events?tenant={slug}")
        assert [each["kind"] for each in found] == ["tenant_created", kind, "tenant_deleted"]


def test_what_goes_with_a_removed_member_leaves_an_event_each(cast):
    theirs, others = cast.session("manager"), cast.session("member")
    manager = cast.api("manager")
    for response in (
        manager("PUT", f"/sessions/{others.id}/shares/manager", {"access": "watch"}),
        manager("PUT", f"/sessions/{theirs.id}/shares/teammate", {"access": "watch"}),
        manager("POST", "/tenants/acme/invitations", {"role": "member"}),
    ):
        assert response.status_code < 300, response.text
    last = Event.objects.latest("id").id
    assert cast.api("operator")("DELETE", "/tenants/acme/members/manager").status_code == 204
    kinds = set(Event.objects.filter(id__gt=last).values_list("kind", flat=True))
    assert kinds >= {"invitation_revoked", "share_removed", "token_revoked", "member_removed"}
