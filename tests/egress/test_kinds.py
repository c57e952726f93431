"""The kinds of credential that sign for their tokens, against servers that verify the signatures."""

import json
import subprocess
import time
from pathlib import Path

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

import stockade
from tests import host_programs
from tests.client import eventually
from tests.egress.support import CURL
from tests.egress.token_servers import (
    APP,
    CLIENT,
    CLIENT_SECRET,
    INSTALLATION,
    GitHub,
    authlib_server,
    pem,
    rsa_key,
)
from tests.servers import Server


@pytest.fixture
def client(owner):
    with stockade.Client(owner.url, owner.token) as made:
        yield made


@pytest.fixture
def github(stack, owner, client, tmp_path):
    """It has the repositories docs and payroll. The credential `app` may write to the first."""
    for name in ("docs", "payroll"):
        subprocess.run(["git", "init", "-q", "--bare", tmp_path / f"acme/{name}.git"], check=True)
    with Server(GitHub, "github", root=tmp_path, tokens={}, lifetimes=[]) as server:
        stack.allow(owner.tenant, server)
        created = client.create_credential(
            "app",
            kind="github_app",
            app_id=APP,
            installation_id=INSTALLATION,
            private_key=pem(rsa_key(), "TraditionalOpenSSL"),
            api_url=f"{server.url}/api/v3/",
            repositories=["acme/docs"],
            permissions={"contents": "write"},
        )
        assert (created.renewal_error, created.hosts) == (None, [server.authority])
        yield server


def test_git_gets_only_what_a_github_app_is_narrowed_to(stack, owner, client, github):
    session = owner.session(credentials=["app"])
    push = "git -C docs commit -q --allow-empty -m note && git -C docs push -q origin HEAD"
    session.sh(f"git clone -q {github.url}/acme/docs.git && {push}")
    assert "not found" in session.run(f"git clone {github.url}/acme/payroll.git")["stderr"]

    github.lifetimes.append(2)
    client.change_credential("app", repositories=[], permissions={"contents": "read"})
    eventually(lambda: len(github.tokens) == 3 and time.time() > list(github.tokens.values())[1]["until"])
    session.sh(f"git clone -q {github.url}/acme/payroll.git")
    assert "403" in session.run(push)["stderr"]

    for change, cause in [
        ({"permissions": {"administration": "write"}}, "lacks one of the repositories or permissions"),
        ({"private_key": pem(rsa_key("wrong"))}, "Check the app's ID, its private key"),
        ({"installation_id": 1}, "Check the installation's ID"),
    ]:
        assert cause in client.change_credential("app", **change).renewal_error
    events = owner.ok("GET", "/events")
    shown = f"{session.sh('env')} {client.credentials()[0].fields} {events} {stack.log}"
    key_lines = [pem(rsa_key(), form).splitlines()[5] for form in ("PKCS8", "TraditionalOpenSSL")]
    assert [secret for secret in (*github.tokens, *key_lines) if secret in shown] == []


@pytest.mark.soak
def test_gh_needs_no_set_up(owner, github):
    session = owner.session(credentials=["app"])
    session.request("PUT", "/files?path=gh", content=Path(host_programs.find("gh")).read_bytes())
    assert session.sh("chmod +x gh; ./gh api installation/repositories --jq '.repositories[].name'") == "docs"


def test_a_service_account_and_each_way_that_a_client_authenticates(stack, owner, client):
    with authlib_server() as server:
        stack.allow(owner.tenant, server)
        common = {"hosts": [server.authority], "token_url": server.token_url, "scope": "read"}
        key_file = json.dumps({"type": "service_account", "private_key": pem(rsa_key())}, indent=2)
        account = {"issuer": CLIENT, "private_key": key_file, "subject": "ann@example.com", "key_id": "k1"}
        assert not client.create_credential(
            "key", kind="jwt", env="API_KEY", **account, **common
        ).renewal_error
        login = {"client_id": CLIENT, "client_secret": CLIENT_SECRET, "client_auth": "basic"}
        target = {"audience": "reports", "resource": "https://reports.example.com/"}
        client.create_credential("oauth", kind="oauth2", env="OTHER", **login, **target, **common)
        session = owner.session(credentials=["key", "oauth"])

        assertion = json.loads(session.sh(f"{CURL} -f {server.url}"))["assertion"]
        claims = jwt.decode(assertion, rsa_key().public_key(), ["RS256"], audience=server.token_url)
        assert (claims["scope"], claims["sub"]) == ("read", "ann@example.com")
        assert jwt.get_unverified_header(assertion)["kid"] == "k1"
        form = json.loads(session.sh(f"API_KEY=$OTHER; {CURL} -f {server.url}"))
        assert form == {"grant_type": "client_credentials", "scope": "read", **target}

        def error_after(name, **change):
            return client.change_credential(name, **change).renewal_error

        assert "invalid_grant" in error_after("key", audience="https://elsewhere.example.com")
        assert error_after("key", audience="") is None
        assert "Check the issuer" in error_after("key", private_key=pem(rsa_key("wrong")))

        assert "invalid_client" in error_after("oauth", client_auth="body")
        server.client.method = "client_secret_post"
        assert client.renew_credential("oauth").renewal_error is None
        server.client.method = "client_assertion_jwt"
        for server.client.key in (rsa_key(), ec.generate_private_key(ec.SECP256R1())):
            assert (
                error_after("oauth", client_auth="private_key_jwt", private_key=pem(server.client.key))
                is None
            )
        assert error_after("key", private_key=pem(server.client.key)) is None
