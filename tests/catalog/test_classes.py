from pathlib import Path

import pytest

from runtimes.base.errors import Unsupported
from runtimes.drivers.gvisor import flags
from tests.client import refusal


def command_lines(stack, session):
    return b" ".join(
        Path(f"/proc/{pid}/cmdline").read_bytes() for pid in stack.host_processes(session.id)
    ).decode()


def test_a_session_cannot_ask_its_way_into_another_class(stack, owner):
    other = stack.runtime_class(overhead_mb=64)
    asked = owner.post("/sessions", json={"runtime_class": other})
    assert refusal(asked) == (403, "runtime_class_not_allowed")
    assert [each["name"] for each in owner.ok("GET", "/runtime-classes")["items"]] == ["gvisor"]
    manager = stack.member(owner.tenant, "manager")
    for method, path, body in [
        ("POST", "/runtime-classes", {"name": "mine", "driver": "gvisor"}),
        ("PATCH", "/runtime-classes/gvisor", {"overhead_mb": 0}),
        ("PATCH", f"/tenants/{owner.tenant}", {"runtime_classes": [other]}),
    ]:
        assert manager.request(method, path, json=body).status_code == 403

    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", runtime_classes=[other, "gvisor"])
    session = owner.session()
    assert session.get()["runtime_class"] == other
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", runtime_classes=None)
    session.until(state="suspended", reason="revoked")
    assert refusal(session.request("POST", "/resume", json={})) == (403, "runtime_class_not_allowed")


def test_tightening_a_class_needs_force_and_reaches_its_sessions(stack):
    name = stack.runtime_class()
    path, tenant = f"/runtime-classes/{name}", stack.tenant(runtime_classes=[name])
    session = stack.member(tenant).session()
    session.sh("echo durable > file; sudo sh -c 'sleep 600 >/dev/null 2>&1 &'")
    assert "--directfs=false" not in command_lines(stack, session)

    change = {"allow_root": False, "options": {"directfs": "off"}}
    assert refusal(stack.operator.patch(path, json=change)) == (409, "runtime_class_in_use")
    assert stack.operator.ok("PATCH", path, overhead_mb=100)["allows_root"]
    assert not stack.operator.ok("PATCH", path, **change, force=True)["allows_root"]
    session.until(state="suspended", reason="revoked")

    for route in ("/commands", "/terminals"):
        response = session.request("POST", route, json={"command": "id", "user": "root"})
        assert refusal(response) == (403, "root_not_allowed")
    assert session.sh("cat file; pgrep sleep || true") == "durable"
    assert session.get()["last_resume"]["reason"] == "class_changed"
    assert session.run("sudo id").items() >= {"exit_code": 1, "stdout": ""}.items()
    assert session.run("python3 /.stockade/runtimes/guest/sudo_shim.py id")["stdout"] == ""
    assert "--directfs=false" in command_lines(stack, session)
    session.suspend()
    assert session.ok("POST", "/resume")["last_resume"]["memory"]

    assert refusal(stack.operator.delete(path)) == (409, "runtime_class_in_use")
    session.ok("DELETE")
    assert tenant in stack.operator.delete(path).json()["detail"]
    stack.operator.ok("PATCH", f"/tenants/{tenant}", runtime_classes=["gvisor"])
    stack.operator.ok("DELETE", path)
    assert refusal(stack.operator.delete("/runtime-classes/gvisor")) == (409, "runtime_class_built_in")


def test_a_wrong_class_is_refused_by_field(stack):
    for fields, field in [
        ({"name": "No Good"}, "name"),
        ({"driver": "chroot"}, "driver"),
        ({"options": {"network": "host"}}, "options"),
        ({"options": {"platform": "systrap --network=host"}}, "options.platform"),
        ({"overhead_mb": -1}, "overhead_mb"),
    ]:
        reply = stack.operator.post("/runtime-classes", json={"name": "new", "driver": "gvisor"} | fields)
        assert (reply.status_code, reply.json()["field"]) == (422, field)
    taken = stack.operator.post("/runtime-classes", json={"name": "docker", "driver": "gvisor"})
    assert refusal(taken) == (409, "name_taken")


def test_flags_follow_what_a_build_of_runsc_knows():
    options, least = (
        {"platform": "systrap", "directfs": "off"},
        {"network", "platform", "directfs", "overlay2"},
    )
    assert flags.choose(least, options) == ["--network=none", "--platform=systrap", "--directfs=false"]
    assert "--allow-suid=false" in flags.choose(least | {"allow-suid"}, options)
    for missing in least:
        with pytest.raises(Unsupported, match=missing):
            flags.choose(least - {missing}, options)
