import os

import pytest

from tests.capacity.support import held, queued, set_quota, usage
from tests.client import eventually, refusal

MB = 1024 * 1024


def test_a_quota_is_the_default_with_the_tenants_own_values(stack):
    operator, manager = stack.operator, stack.member(stack.tenant(quota={"cpus": 2.5}), "manager")
    usual = operator.ok("GET", "/default-quota")
    try:
        operator.ok("PATCH", "/default-quota", cpus=7, max_queued=9)
        assert manager.ok("GET", f"/tenants/{manager.tenant}/quota")["quota"] == usual | {
            "cpus": 2.5,
            "max_queued": 9,
        }
        assert set_quota(stack, manager, cpus=None, weight=2) == usual | {
            "cpus": 7,
            "max_queued": 9,
            "weight": 2,
        }
    finally:
        operator.ok("PATCH", "/default-quota", cpus=None, max_queued=None)
    for wrong in ({"weight": 0}, {"max_running": -1}, {"memory_mb": 1.5}, {"gpus": 0.5}, {"tpus": 1}):
        response = operator.patch(f"/tenants/{manager.tenant}", json={"quota": wrong})
        assert (response.status_code, response.json()["field"]) == (422, f"quota.{next(iter(wrong))}")
    for path in (f"/tenants/{manager.tenant}", "/capacity", "/default-quota"):
        assert refusal(manager.patch(path, json={})) == (403, "operator_required")
    for path in ("/capacity", "/default-quota", "/orphans"):
        assert refusal(manager.get(path)) == (403, "operator_required")
    assert refusal(stack.member(manager.tenant).get(f"/tenants/{manager.tenant}/usage")) == (
        403,
        "manager_required",
    )
    samples = eventually(lambda: operator.ok("GET", "/tenants/default/usage")["items"])
    assert samples[0].keys() >= {"at", "running", "storage_mb"}


@pytest.mark.parametrize("limits", [{"cpus": 3}, {"memory_mb": 2048}])
def test_what_could_never_fit_is_refused_by_name(stack, capacity, limits):
    owner = stack.member(stack.tenant(quota={"cpus": 2}))
    capacity(memory_mb=2048)
    response = owner.post("/sessions", json={"limits": limits})
    assert (refusal(response), response.json()["field"]) == (
        (422, "never_fits"),
        f"limits.{next(iter(limits))}",
    )


def test_lowering_a_quota_deletes_nothing_and_stops_nothing(stack, owner):
    session = held(owner, limits={"cpus": 2})
    session.sh("echo kept > file")
    set_quota(stack, owner, cpus=1, max_sessions=1)
    assert refusal(owner.post("/sessions")) == (429, "session_quota")
    set_quota(stack, owner, max_sessions=None)
    assert queued(owner).ok("DELETE")["state"] == "ended"
    assert session.sh("cat file") == "kept"
    session.suspend()
    assert refusal(session.request("POST", "/resume")) == (403, "never_fits")
    set_quota(stack, owner, cpus=None)
    assert session.sh("cat file") == "kept"


def test_storage_counts_all_that_a_tenant_keeps(stack, owner):
    session = owner.session()
    session.sh("head -c 20M /dev/urandom > big; head -c 1M /dev/urandom > /output/out; head -c 2M /dev/zero")
    session.publish()
    upload = owner.post("/uploads?name=a", content=os.urandom(3 * MB)).json()["id"]
    session.suspend()
    used = eventually(lambda: (now := usage(stack, owner))["snapshot_bytes"] and now)
    assert (used["running"], used["upload_bytes"], used["artifact_bytes"]) == (0, 3 * MB, MB)
    assert 21 * MB < used["volume_bytes"] < 40 * MB
    assert 2 * MB <= used["output_bytes"] < 3 * MB
    snapshot = sum(path.stat().st_size for path in (stack.node_folder(session.id) / "snapshot").iterdir())
    assert used["snapshot_bytes"] == pytest.approx(snapshot, rel=0.05)

    set_quota(stack, owner, storage_mb=used["storage_mb"] - 1)
    for path in ("/sessions", "/uploads?name=b", f"{session.path}/publications"):
        response = owner.post(path, json={})
        assert (refusal(response), "Retry-After" in response.headers) == ((429, "storage_quota"), True)
    # Its own snapshot does not lock it out.
    session.sh("true")
    session.suspend()
    set_quota(stack, owner, storage_mb=10)
    assert refusal(session.request("POST", "/resume")) == (429, "storage_quota")
    session.ok("DELETE")
    owner.ok("DELETE", f"/uploads/{upload}")
    assert usage(stack, owner).items() >= {"storage_mb": 1, "sessions": 0}.items()


def test_a_tenant_keeps_to_its_runtime_classes(stack, owner):
    path, session = f"/tenants/{owner.tenant}", owner.session()
    assert stack.operator.patch(path, json={"runtime_classes": ["none"]}).json()["field"] == "runtime_classes"
    stack.operator.ok("PATCH", path, runtime_classes=[])
    session.until(state="suspended", reason="revoked")
    for refused in (owner.post("/sessions"), session.request("POST", "/resume")):
        assert refusal(refused) == (403, "runtime_class_not_allowed")
    stack.operator.ok("PATCH", path, runtime_classes=["gvisor"])
    session.sh("true")
