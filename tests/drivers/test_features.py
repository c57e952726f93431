"""One story through the public API in each runtime class: a feature is written once, above the channel."""

import pytest

from tests.client import Session, refusal
from tests.egress.support import BEARER, CURL, SECRET, add_credential
from tests.servers import Server
from tests.stack import Stack
from tests.work.listening import ports, serve

# A driver, its options, and what a suspension keeps.
CLASSES = [
    pytest.param("docker", {}, "files", id="docker"),
    pytest.param("microvm", {}, "snapshot", id="microvm", marks=pytest.mark.soak),
    pytest.param("docker", {"oci_runtime": "runsc"}, "snapshot", id="docker-runsc", marks=pytest.mark.soak),
    pytest.param("gvisor", {"directfs": "off"}, "snapshot", id="no-directfs", marks=pytest.mark.soak),
    pytest.param("gvisor", {"platform": "ptrace"}, "snapshot", id="ptrace", marks=pytest.mark.soak),
]


@pytest.fixture(scope="module")
def stack(docker_engine):
    settings = {"DOCKER_HOST": docker_engine, "MICROVM_EMULATION": 1, "AGENT_TIMEOUT_SECONDS": 120}
    with Stack(RUNTIMES="gvisor,docker,microvm", FREEZE_SECONDS=1, **settings) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("driver", "options", "keeps"), CLASSES)
def test_terminal_gateway_artifacts_and_quota(stack, driver, options, keeps):
    name = stack.runtime_class(driver, options=options)
    tenant = stack.tenant(runtime_classes=[name], quota={"max_running": 1}, self_review=True)
    owner = stack.member(tenant, "manager")
    (offered,) = owner.ok("GET", "/runtime-classes")["items"]
    assert (offered["keeps"], offered["isolates"]) == (keeps, driver != "microvm")

    with Server() as api:
        stack.allow(tenant, api)
        add_credential(owner, api)
        upload = owner.post("/uploads?name=given.txt", content=b"given").json()["id"]
        session = owner.session(
            credentials=["key"], inputs=[upload], wait_seconds=200, limits={"memory_mb": 256}
        )
        assert SECRET not in session.sh(f"env; {CURL} {api.url}/")
        assert api.authorizations() == [BEARER]

    serve(session, "127.0.0.1:3000")
    assert ports(session) == {3000: "python3 echo.py 127.0.0.1:3000"}

    terminal = session.terminal()
    terminal.type("x=$((6 * 7)); cp /input/given.txt /output; ln -s /etc/passwd /output/link; echo is $x\r")
    terminal.shows("is 42")
    terminal.type('read -p "$x? " line; echo "got [$line]"\r')
    terminal.shows("42?")
    terminal.type("abc\x15d\r")
    terminal.shows("42? d\ngot [d]")
    if driver == "gvisor":
        session.until_quiet()
    else:
        session.until(frozen=True)
    publication = session.publish()
    assert [each["path"] for each in publication["skipped"]] == ["link"]
    (artifact,) = publication["artifacts"]
    owner.review("approve", artifact).raise_for_status()
    assert owner.get(f"/artifacts/{artifact['id']}/content").content == b"given"

    waiting = Session(owner, owner.ok("POST", "/sessions", wait_seconds=0)["id"])
    assert waiting.get()["state"] == "queued"
    waiting.ok("DELETE")
    assert offered["allows_root"] == (driver != "docker")
    if driver == "docker":
        as_root = session.request("POST", "/commands", json={"command": "id", "user": "root"})
        assert refusal(as_root) == (403, "root_not_allowed")

    checkpoint = session.ok("POST", "/checkpoints", memory=False)
    session.sh("echo durable > file")
    changes = owner.get(f"/checkpoints/{checkpoint['id']}/changes")
    if driver == "docker":
        assert refusal(changes) == (409, "comparison_unsupported")
    else:
        assert [each["path"] for each in changes.json()["items"]] == ["/workspace/file"]
    assert session.suspend(wait_seconds=200)["kept"] == keeps
    assert stack.operator.ok("GET", f"/tenants/{tenant}")["usage"]["running"] == 0
    assert session.sh("cat file") == "durable"
    if keeps == "snapshot":
        terminal.type("echo still $x\r")
        terminal.shows("still 42")
    else:
        assert (terminal.get()["state"], session.get()["last_resume"]["reason"]) == ("lost", "files_only")
    assert session.ok("DELETE")["state"] == "ended"
    assert stack.host_traces(session.id) == []
