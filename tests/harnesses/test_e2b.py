"""With the real SDKs, always pointed at loopback."""

import gzip
import random
from functools import partial
from pathlib import Path

import e2b
import httpx
import playwright
import pytest
from e2b import Sandbox

from console.e2b import bodies, connect
from console.e2b.urls import urlpatterns
from runtimes.drivers.gvisor.features import Feature
from sessions.core.errors import Invalid, TooLarge
from tests import builds
from tests.capacity.support import held, set_quota
from tests.client import Session, eventually
from tests.egress.support import BEARER, CURL, add_credential
from tests.harnesses import older_sdk
from tests.servers import Server
from tests.stack import ROOT


def run_story(shell, **env):
    keeps = str(builds.has(Feature.USER_ATTRIBUTES))
    return shell(f"python {ROOT}/tests/harnesses/e2b_story.py", KEEPS_FILE_METADATA=keeps, **env)


def test_the_newest_sdk(shell):
    told = run_story(shell)
    assert tuple(map(int, told.stdout.split("."))) >= (2, 68)


def test_the_sdk_that_openai_agents_pins(shell):
    assert run_story(shell, PYTHONPATH=str(older_sdk.folder())).stdout == "2.31.0\n"


def test_the_javascript_sdk(shell):
    # The SDK needs Node.js 22. Debian's is older, and Playwright brings a current one.
    node = Path(playwright.__file__).with_name("driver") / "node"
    assert shell(f"{node} {ROOT}/tests/harnesses/javascript/story.mjs").stdout == "done\n"


def test_it_is_under_the_same_rules_as_every_other_edge(stack, owner, sdk):
    ordinary = owner.session().id
    with Server() as api:
        stack.allow(owner.tenant, api)
        add_credential(owner, api)
        sandbox = Sandbox.create(metadata={"stockade.credentials": "key"})
        sandbox.commands.run(f"{CURL} {api.url}/")
        sandbox.update_network({"allow_internet_access": False})
        with pytest.raises(e2b.CommandExitException):
            sandbox.commands.run(f"{CURL} {api.url}/")
        assert api.authorizations() == [BEARER]
    # A harness that clears away all that it lists must not take people's sessions with it.
    assert [each.sandbox_id for each in Sandbox.list().next_items()] == [sandbox.sandbox_id]
    assert not Sandbox.kill(ordinary)

    stranger = stack.member(stack.tenant(), "manager")
    with httpx.Client(base_url=stack.url, headers={"X-API-Key": stranger.token}, trust_env=False) as http:
        routes = [str(each.pattern) for each in urlpatterns if "<session_id>" in str(each.pattern)]
        for route in routes:
            path = route.replace("<session_id>", sandbox.sandbox_id)
            assert {
                http.request(method, path).status_code for method in ("GET", "POST", "PUT", "DELETE")
            } == {400, 404}
        assert http.get("/v2/sandboxes").json() == []
        theirs = http.post("/sandboxes", json={}).json()
        borrowed = {"X-Access-Token": theirs["envdAccessToken"], "E2b-Sandbox-Id": sandbox.sandbox_id}
        for route in (
            str(each.pattern)
            for each in urlpatterns
            if "." in str(each.pattern) or str(each.pattern) == "files"
        ):
            assert "not the access token" in http.post(route, headers=borrowed).text

    assert sandbox.commands.run(r"printf '\e]0;x\a' | tee file").stdout == "\x1b]0;x\a"
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", exports="reviewed", quota={"max_sessions": 2})
    assert "\x1b" not in sandbox.commands.run("cat file").stdout
    with pytest.raises(e2b.SandboxException, match="without review"):
        sandbox.files.read("file")
    with pytest.raises(e2b.RateLimitException):
        Sandbox.create()

    endless = sandbox.commands.run("sleep 600", background=True)
    trail = owner.ok("GET", f"/sessions/{sandbox.sandbox_id}/events?kind=command_started")["items"]
    assert trail[-1]["detail"]["via_token"] == owner.token_id
    owner.ok("DELETE", f"/tenants/{owner.tenant}/tokens/{owner.token_id}")
    for call in (endless.wait, sandbox.commands.list):
        with pytest.raises(e2b.AuthenticationException):
            call()


def test_a_long_command_runs_and_a_followed_one_wakes_its_sandbox(owner, sdk):
    sandbox = Sandbox.create()
    long = f"read line; shopt -q login_shell && wc -c <<'END'\n{'x' * 4_000_000}\nEND"
    command = sandbox.commands.run(long, background=True, stdin=True)
    assert [each.pid for each in sandbox.commands.list()] == [command.pid]
    session = Session(owner, sandbox.sandbox_id)
    session.ok("POST", "/suspend")
    session.until(state="running", generation=2)
    sandbox.commands.send_stdin(command.pid, "\n")
    assert command.wait().stdout == "4000001\n"


def test_a_kill_is_kept_for_a_sandbox_that_is_queued(stack, owner, sdk):
    set_quota(stack, owner, max_running=1)
    sandbox = Sandbox.create()
    command = sandbox.commands.run("sleep 600", background=True)
    command.disconnect()
    session = Session(owner, sandbox.sandbox_id)
    session.ok("POST", "/suspend")
    other = held(owner)
    assert sandbox.commands.kill(command.pid)
    assert session.get()["state"] == "queued"
    other.ok("DELETE")
    eventually(lambda: not sandbox.commands.list())
    assert sandbox.commands.run("pgrep -x sleep; true").stdout == ""


def in_pieces(chance, data):
    cuts = sorted(chance.sample(range(len(data)), min(len(data), 8)))
    return iter([data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)])


def parts_of(boundary, chunks):
    return [(name, b"".join(content)) for name, content in bodies.Parts(chunks, boundary)]


def test_bodies_read_the_same_however_they_are_split_and_a_cut_one_is_refused():
    chance = random.Random(7)
    for _ in range(200):
        names = ["".join(chance.choices('a/"\\ ;ü\n', k=5)) for _ in range(chance.randint(1, 3))]
        files = [(name, bytes(chance.choices(b"-\r\nx", k=chance.randint(0, 60)))) for name in names]
        request = httpx.Request("POST", "http://example.com", files=[("file", file) for file in files])
        boundary, packed = request.headers["Content-Type"].partition("=")[2], gzip.compress(request.read())
        framed = b"".join(connect.frame({"name": name}) for name in names)
        for data, read, expected in [
            (
                request.content,
                partial(parts_of, boundary),
                files,
            ),
            (packed, lambda chunks: b"".join(bodies.gunzipped(chunks, 10_000)), request.content),
            (framed, lambda chunks: len(list(connect.unframe(chunks))), len(names)),
        ]:
            assert read(in_pieces(chance, data)) == expected
            with pytest.raises(Invalid):
                read(in_pieces(chance, data[: -chance.randint(5, 12)]))
    with pytest.raises(TooLarge):
        list(bodies.gunzipped(iter([gzip.compress(bytes(10**7))]), 10**6))
