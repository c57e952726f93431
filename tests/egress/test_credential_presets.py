"""Presets, and testing a credential. Only credentials whose hosts are this file's own servers are tested."""

import json

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from runtimes.base.request_rules import RequestLine
from sessions.egress.presets import PRESETS
from sessions.egress.probes import TESTS_PER_MINUTE
from tests.client import refusal
from tests.egress.aws_server import KEY, KEY_ID, aws_server
from tests.egress.support import BEARER, SECRET, add_credential, add_oauth_credential
from tests.servers import Handler, Server, oauth_server


class Service(Handler):
    """Echoes the request in every answer."""

    def fall_back(self):
        self.server.requests.append(f"{self.command} {self.path}")
        echo = f"{self.path} {self.headers} {self.body()}"
        if self.path == "/token":
            self.reply(200, {"access_token": "access-0123456789"})
        elif self.path == "/api/auth.test":
            self.reply(200, {"ok": SECRET in echo, "error": echo})
        else:
            self.reply(200 if SECRET in echo else 401, echo.encode())


def service():
    return Server(Service, requests=[])


def rules_of(client):
    found = client.ok("GET", "/egress-rules")["items"]
    return {rule["host"]: (rule["port"], rule["methods"], rule["paths"]) for rule in found}


def probe(client, name="key", **fields):
    return client.ok("POST", f"/credentials/{name}/test", **fields)


def test_each_presets_test_is_within_its_own_limits():
    for preset in PRESETS.values():
        if request := preset.probe:
            line = RequestLine.of(request.method.encode(), request.path.encode())
            assert line.within(preset.defaults.get("methods", []), preset.defaults.get("paths", []))


def test_a_managers_preset_adds_rules_and_a_members_does_not(stack, owner):
    made = owner.ok("POST", "/credentials", preset="anthropic", secret=SECRET)
    assert (made["name"], made["env"], made["preset"]) == ("anthropic", "ANTHROPIC_API_KEY", "anthropic")
    assert (made["unallowed_hosts"], rules_of(owner)) == (["api.anthropic.com"], {})

    manager = stack.member(owner.tenant, "manager")
    manager.ok("POST", "/egress-rules", host="github.com", methods=["GET"])
    manager.ok("POST", "/credentials", preset="gitlab", secret=SECRET, name="lab", add_rules=False)
    assert (
        refusal(manager.post("/credentials", json={"preset": "slack", "secret": SECRET, "name": "lab"}))[0]
        == 409
    )
    assert refusal(manager.post("/credentials", json={"preset": "other", "secret": SECRET}))[0] == 422
    assert list(rules_of(manager)) == ["github.com"]

    for preset in manager.ok("GET", "/credential-presets")["items"]:
        if preset["kind"] == "static":
            made = manager.ok("POST", "/credentials", preset=preset["name"], secret=SECRET)
            assert preset["defaults"].items() <= made.items()
            assert made["unallowed_hosts"] == []
    rules, reading = rules_of(manager), (443, ["GET", "HEAD"], [])
    assert rules["slack.com"] == (443, ["GET", "POST"], ["/api/*"])
    assert (rules["github.com"], rules["api.github.com"]) == ((None, ["GET"], []), reading)
    listed = manager.ok("GET", "/egress-rules")["items"]
    assert len(listed) == len(rules) + 1
    assert sorted((rule["methods"], rule["paths"]) for rule in listed if rule["host"] == "gitlab.com") == [
        (["GET", "HEAD"], []),
        (["POST"], ["/*/*/*/git-upload-pack", "/*/*/git-upload-pack"]),
    ]

    other = stack.member(stack.tenant(), "manager")
    other.ok("POST", "/credentials", preset="gitlab", secret=SECRET, paths=["/acme/app.git/**"])
    keys = {"access_key_id": "AKIAEXAMPLEEXAMPLE00", "secret_access_key": SECRET}
    other.ok("POST", "/credentials", preset="aws", hosts=["*.amazonaws.com", "s3.example.com"], **keys)
    assert rules_of(other) == {
        "gitlab.com": (443, [], ["/acme/app.git/**"]),
        "*.amazonaws.com": reading,
        "s3.example.com": (443, [], []),
    }


def test_a_presets_request_passes_a_sessions_checks_and_shows_only_a_status(stack, owner):
    with service() as api:
        for preset, secret in (("anthropic", SECRET), ("slack", "wrong-secret-value")):
            owner.ok("POST", "/credentials", preset=preset, secret=secret, hosts=[api.authority])
        assert probe(owner, "anthropic")["reason"] == "no_rule"
        manager = stack.member(owner.tenant, "manager")
        manager.ok("POST", "/egress-rules", host=api.host, port=api.port)
        assert probe(owner, "anthropic")["reason"] == "private_address"
        stack.allow(owner.tenant, api)
        assert probe(owner, "anthropic", path="/v1/files")["reason"] == "not_permitted"
        assert refusal(manager.post("/credentials/anthropic/test", json={})) == (403, "owner_required")
        assert api.requests == []

        detail = f"GET {api.authority}/v1/models answered 200."
        assert probe(owner, "anthropic") == {"works": True, "status": 200, "reason": None, "detail": detail}
        assert (api.seen[0]["X-Api-Key"], api.seen[0]["Anthropic-Version"]) == (SECRET, "2023-06-01")
        refused = probe(owner, "slack")
        assert (refused["works"], refused["status"]) == (False, 200)
        owner.ok("PATCH", "/credentials/slack", secret=SECRET)
        assert probe(owner, "slack")["works"]
        assert api.requests == ["GET /v1/models", *["POST /api/auth.test"] * 2]

    events = manager.ok("GET", "/events?limit=100")["items"]
    assert sum(event["detail"]["works"] for event in events if event["kind"] == "credential_tested") == 2
    shown = json.dumps([events, refused]) + stack.log
    assert SECRET not in shown
    assert "wrong-secret-value" not in shown


def test_a_path_of_the_users_is_tested_on_the_credentials_own_hosts_at_a_limited_rate(stack, owner):
    with service() as api, Server(name="other") as other:
        stack.allow(owner.tenant, api)
        stack.allow(owner.tenant, other)
        add_credential(owner, api)
        for bad in (
            {},
            {"path": "me"},
            {"path": "/a b"},
            {"path": "/\r\nX: y"},
            {"path": "/", "host": other.authority},
            {"path": "/", "header": "Host"},
        ):
            assert owner.post("/credentials/key/test", json=bad).status_code == 422
        assert probe(owner, path="/me")["works"]
        assert probe(owner, path="/me", header="X-Token")["works"]
        assert (api.authorizations(), api.seen[1]["X-Token"], other.seen) == ([BEARER, None], SECRET, [])
        assert "not swapped" in probe(owner, path="/me?key=$API_KEY")["detail"]
        owner.ok("PATCH", "/credentials/key", swap_in=["query"])
        assert probe(owner, path="/me?key=$API_KEY")["works"]
        assert api.requests[-1] == f"GET /me?key={SECRET}"
        owner.ok("PATCH", "/credentials/key", secret="wrong-secret-value")
        assert probe(owner, path="/me?key=$API_KEY")["status"] == 401

        while len(api.requests) < TESTS_PER_MINUTE:
            probe(owner, path="/me")
        assert refusal(owner.post("/credentials/key/test", json={"path": "/me"})) == (429, "rate_limited")
        assert len(api.requests) == TESTS_PER_MINUTE


def test_a_test_fetches_a_new_token(stack, owner):
    with oauth_server(lifetime=3600) as server:
        stack.allow(owner.tenant, server)
        add_oauth_credential(owner, server)
        assert probe(owner, path="/me")["status"] == 200
        assert probe(owner)["works"]
        assert len(server.tokens) == 3
        server.down = True
        assert probe(owner)["reason"] == "renewal_failing"


def test_an_aws_keys_test_is_signed(stack, owner):
    with aws_server() as store:
        stack.allow(owner.tenant, store)
        store.objects["/bucket/file"] = b"content"
        keys = {"access_key_id": KEY_ID, "secret_access_key": KEY}
        owner.ok("POST", "/credentials", preset="aws", hosts=[store.authority], **keys)
        assert probe(owner, "aws", path="/bucket/file")["works"]
        owner.ok("PATCH", "/credentials/aws", secret_access_key="wrong-secret-value")
        assert probe(owner, "aws", path="/bucket/file")["status"] == 403


def test_googles_key_file_gives_the_issuer_and_the_token_server(stack, owner):
    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with service() as api:
        stack.allow(owner.tenant, api)
        file = {
            "type": "service_account",
            "client_email": "robot@example.com",
            "token_uri": f"{api.url}/token",
        }
        refused = owner.post("/credentials", json={"preset": "google", "private_key": pem.decode()})
        assert "whole JSON key file" in refused.text
        text = json.dumps(file | {"private_key": pem.decode()}, indent=2)
        made = owner.ok("POST", "/credentials", preset="google", private_key=text, hosts=[api.authority])
        assert (made["kind"], made["issuer"], made["renewal_error"]) == ("jwt", "robot@example.com", None)
        assert probe(owner, "google")["works"]
        assert api.requests == ["POST /token"] * 2
