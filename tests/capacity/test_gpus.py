"""What needs no cluster. tests/cluster/test_gpus.py gives Pods an extended resource."""

import math

import pytest

from sessions.capacity import fairness, preemption
from sessions.capacity.host_state import Claim, HostState, Line, Resources, TenantPolicy, Wait
from sessions.models import Session
from tests.people.conftest import cast  # noqa: F401

LINE = Line(1, False)


def claim(name, gpus):
    return Claim(name, LINE, Resources(1, 1, 1, 1, gpus), 0)


def state(quota, *running):
    policies = {1: TenantPolicy(Resources(*[math.inf] * 4, quota), 1)}
    found = HostState(1000, Resources(99, 99, math.inf, 99), math.inf, policies, {})
    for each in running:
        found = found.changed(each, +1)
    return found


def test_admission_stops_at_the_quota_and_refuses_what_could_never_fit():
    plan = fairness.decide(state(3), [claim("large", 4), claim("first", 2), claim("second", 2)])
    assert (plan.start, plan.refuse) == ([claim("first", 2)], [claim("large", 4)])
    assert list(plan.waits.values()) == [Wait("tenant_quota", "gpus")]


def test_a_lowered_quota_does_not_hold_up_a_session_without_gpus():
    assert fairness.decide(state(0, claim("old", 2)), [claim("plain", 0)]).start == [claim("plain", 0)]


def test_only_an_idle_session_with_gpus_is_suspended_for_one():
    idle = [claim("plain", 0), claim("holder", 1)]
    times = preemption.Times(1, 20)
    assert (
        preemption.choose_idle(state(1, *idle), [claim("new", 1)], times, leaving=[], idle=idle) == idle[1:]
    )


@pytest.mark.parametrize("options", [{}, {"gpu_resource": "example.com/gpu"}])
def test_a_session_from_before_gpus_has_none_and_its_form_offers_them_if_its_class_does(cast, options):  # noqa: F811
    session = cast.session("member")
    del session.limits["gpus"]
    runtime = {"driver": "kubernetes", "options": options, "allow_root": False}
    Session.objects.update(limits=session.limits, runtime=runtime)
    assert cast.api("member")("GET", f"/sessions/{session.id}").json()["limits"]["gpus"] == 0
    page = cast.browser("member").get(f"/sessions/{session.id}/settings").text
    assert ('name="gpus" value="0"' in page) == bool(options)


def test_a_class_without_gpus_refuses_them(owner, session):
    assert not owner.ok("GET", "/runtime-classes")["items"][0]["gives_gpus"]
    assert session.ok("GET")["limits"]["gpus"] == 0
    for method, path in (("POST", "/sessions"), ("PATCH", f"/sessions/{session.id}")):
        refused = owner.request(method, path, json={"limits": {"gpus": 1}})
        assert refused.status_code == 422
        assert "limits.gpus" in refused.text
        assert "gvisor has no GPUs" in refused.text
