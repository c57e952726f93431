"""Rules and credentials with `methods` and `paths`, from real sandboxes."""

import subprocess

import pytest

import stockade
from tests.client import eventually, refusal
from tests.egress.repositories import Git, basic
from tests.egress.support import BEARER, CURL, SECRET, add_credential
from tests.egress.test_gateway import python
from tests.servers import Server

STATUS = "curl -s --path-as-is -o /dev/null -w '%{http_code}%header{stockade-denied} '"
OK, REFUSED = "200", "403not_permitted"


@pytest.fixture
def server():
    with Server() as server:
        yield server


def allow(stack, client, server, **limits):
    fields = {"host": server.host, "port": server.port, "private": True} | limits
    return stack.operator.ok("POST", f"/egress-rules?tenant={client.tenant}", **fields)


def statuses(session, server, *requests):
    """Each is a path with curl's options. They share a connection for as long as the gateway keeps it."""
    options = STATUS.removeprefix("curl")
    return session.run("curl " + " --next ".join(f"{options} {server.url}{each}" for each in requests))[
        "stdout"
    ].split()


def denial_of(client, **fields):
    def found():
        listed = client.ok("GET", "/egress-denials")["items"]
        return next((each for each in listed if fields.items() <= each.items()), None)

    return eventually(found)


def test_only_permitted_requests_reach_the_server(stack, owner, session, server):
    allow(stack, owner, server, methods=["post"], paths=["/forms/*"])
    reading = allow(stack, owner, server, methods=["GET"], paths=["/repos/acme/**", "/socket"])
    permitted = ["/repos/acme/app?a=..", "/forms/a -d payment_method=card"]
    refused = [
        "/repos/acme/app?token=in-the-query -X PUT",
        "/repos/other",
        "/forms/a",
        "/repos/acme/../other",
        "/repos/acme/a%2fb",
        "/repos/acme//a",
        "/repos/acme/app -X GET -d body",
        "/repos/acme/app?_method=PUT",
        "/repos/acme/app -H 'X-HTTP-Method-Override: PUT'",
        "/socket -H 'Connection: Upgrade' -H 'Upgrade: websocket'",
    ]
    assert statuses(session, server, *permitted, *refused) == [OK] * 2 + [REFUSED] * len(refused)
    assert statuses(session, server, "/repos/acme -H 'Host: other.example.com'") == ["403host_mismatch"]
    other_protocol = f"c = tunnel('{server.authority}'); c.sendall(b'SSH-2.0-x\\r\\n\\r\\n'); c.recv(9)"
    assert "ConnectionResetError" in python(session, other_protocol)["stderr"]
    assert len(server.seen) == len(permitted)
    assert statuses(session, server, "/forms/a -d _method=PUT", "/forms/a -F _method=PUT") == [REFUSED] * 2

    denial = denial_of(owner, method="PUT")
    assert (denial["reason"], denial["path"], denial["rule"]) == (
        "not_permitted",
        "/repos/acme/app",
        reading["id"],
    )
    assert "GET on /repos/acme/**, /socket" in denial["detail"]
    assert session.sh(f"curl -s -X PUT {server.url}/repos/acme/app") == f"Stockade: {denial['detail']}"
    assert "in-the-query" not in str([denial, session.events("egress_denied"), stack.log])


def test_a_narrow_private_rule_and_a_broad_public_one_do_not_add_up(stack, owner, session, server):
    narrow = allow(stack, owner, server, paths=["/open"])
    allow(stack, owner, server, private=False)
    # The second on a kept connection, and the third on a new one.
    assert statuses(session, server, "/open", "/closed", "/closed") == [OK, REFUSED, REFUSED]
    assert len(server.seen) == 1
    denial, manager = denial_of(owner, path="/closed"), stack.member(owner.tenant, "manager")
    assert denial["rule"] == narrow["id"]
    for scope in ("once", "always"):
        refused = manager.post(f"/egress-denials/{denial['id']}/allow", json={"scope": scope})
        assert refusal(refused) == (403, "operator_required")


def test_narrowing_closes_a_tunnel_and_then_a_response(stack, owner, session, server):
    def ends_without(rule):
        server.hung_up.clear()
        download = session.start(f"curl -sN {server.url}/drip")
        eventually(lambda: session.ok("GET", f"/commands/{download['id']}")["stdout"])
        stack.operator.ok("DELETE", f"/egress-rules/{rule['id']}")
        return server.hung_up.wait(20)

    rules = [allow(stack, owner, server, paths=paths) for paths in ([], ["/drip"], ["/other"])]
    assert ends_without(rules[0])
    assert ends_without(rules[1])


def test_a_denial_is_allowed_once_or_for_good(stack, owner, session, server):
    def decide(denial, scope):
        body = {"scope": scope, "private": True}
        return stack.operator.post(f"/egress-denials/{denial['id']}/allow", json=body)

    other = owner.session()
    assert statuses(session, server, "/") == ["000"]
    whole_host = denial_of(owner, reason="no_rule")
    allow(stack, owner, server, methods=["GET"])
    assert refusal(decide(whole_host, "always")) == (409, "already_allowed")

    post, overridden = "/a/* -X POST", "/b?_method=PUT"
    assert statuses(session, server, post, overridden) == [REFUSED] * 2
    assert refusal(decide(denial_of(owner, path="/b"), "once")) == (409, "not_allowable")
    denial = denial_of(owner, method="POST")
    by_member = owner.post(f"/egress-denials/{denial['id']}/allow", json={"scope": "once"})
    assert refusal(by_member) == (403, "manager_required")

    assert decide(denial, "once").json()["expires_at"]
    assert statuses(other, server, post) == [REFUSED]
    assert statuses(session, server, "/a/b -X POST", post, post) == [REFUSED, OK, REFUSED]
    eventually(lambda: session.events("egress_allowance_used"))
    assert session.events("egress_allowed_once")[0]["actor"] == "operator"

    assert decide(denial, "always").json()["rule"]
    assert statuses(other, server, post, post, "/a/b -X POST") == [OK, OK, REFUSED]


@pytest.mark.soak
def test_a_host_is_allowed_once_for_one_session(stack, owner, session, server):
    assert statuses(session, server, "/") == ["000"]
    path = f"/egress-denials/{denial_of(owner)['id']}/allow"
    stack.operator.ok("POST", path, scope="once", private=True)
    assert statuses(session, server, "/") == [OK]
    assert owner.ok("GET", "/egress-rules")["items"] == []


def test_a_credential_goes_only_with_the_requests_that_it_permits(stack, owner, api):
    add_credential(owner, api, methods=["GET"], paths=["/mine/**"])
    session, key = owner.session(credentials=["key"]), CURL.removeprefix("curl -sS")
    requests = [f"/mine/a {key}", f"/other {key}", f"/mine/a -X PUT {key}", f"/mine/../other {key}", "/other"]
    assert statuses(session, api, *requests) == [OK, REFUSED, REFUSED, REFUSED, OK]
    assert api.authorizations() == [BEARER, None]
    denial = denial_of(owner, path="/other")
    assert (denial["credential"], denial["rule"]) == ("key", None)
    refused = stack.operator.post(f"/egress-denials/{denial['id']}/allow", json={"scope": "always"})
    assert refusal(refused) == (409, "not_allowable")


@pytest.mark.soak
def test_git_reads_one_repository_and_pushes_to_another_only(stack, owner, tmp_path):
    for name in ("read", "write", "strangers"):
        subprocess.run(["git", "init", "-q", "--bare", "-b", "main", tmp_path / f"{name}.git"], check=True)
    with Server(Git, "git", accepted=[basic("x-access-token", SECRET)], root=tmp_path) as git:
        allow(
            stack,
            owner,
            git,
            methods=["GET", "POST"],
            paths=["/read.git/info/refs", "/read.git/git-upload-pack"],
        )
        allow(stack, owner, git, paths=["/write.git/**"])
        add_credential(owner, git)
        session = owner.session(credentials=["key"])
        commit = session.sh(
            f"set -e; git init -q own; cd own; git commit -qm First --allow-empty;"
            f"git push -q {git.url}/write.git HEAD:main; git rev-parse HEAD"
        )
        subprocess.run(["git", "-C", tmp_path / "write.git", "push", "-q", "../read.git", "main"], check=True)
        assert session.sh(f"git clone -q {git.url}/read.git && git -C read rev-parse HEAD") == commit
        for name in ("read", "strangers"):
            pushed = session.run(f"git -C own push {git.url}/{name}.git HEAD:leak")
            assert (pushed["exit_code"] != 0, "403" in pushed["stderr"]) == (True, True)
    assert not list(tmp_path.glob("*/refs/heads/leak"))
    denial_of(owner, method="POST", path="/read.git/git-receive-pack")


def test_the_fields_of_a_rule(stack):
    manager = stack.member(stack.tenant(), "manager")
    first = manager.ok(
        "POST", "/egress-rules", host="example.com", methods=["head", "GET"], paths=["/b", "/a"]
    )
    assert (first["methods"], first["paths"]) == (["GET", "HEAD"], ["/a", "/b"])
    again = manager.ok(
        "POST", "/egress-rules", host="example.com", methods=["GET", "HEAD"], paths=["/a", "/b"]
    )
    assert again["id"] == first["id"] != manager.ok("POST", "/egress-rules", host="example.com")["id"]
    for body, field in [
        ({"host": "example.com", "methods": ["GTE"]}, "methods"),
        ({"host": "example.com", "paths": ["/a/../b"]}, "paths"),
        ({"preset": "packages", "methods": ["PUT"]}, "methods"),
    ]:
        response = manager.post("/egress-rules", json=body)
        assert (response.status_code, response.json()["field"]) == (422, field)


def test_the_client_manages_rules_and_denials(stack, owner, session, server):
    with stockade.Client(stack.url, stack.operator.token, tenant=owner.tenant) as client:
        rule = client.add_rule(server.host, port=server.port, methods=["GET"], private=True)
        assert statuses(session, server, "/a -X PUT") == [REFUSED]
        (denial,) = eventually(lambda: client.denials(session=session.id))
        client.allow_denial(denial, "always", private=True)
        client.remove_rule(rule)
        assert [(each.methods, each.paths) for each in client.rules()] == [(["PUT"], ["/a"])]
