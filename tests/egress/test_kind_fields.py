import json
import random

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from runtimes.gateway import fetch
from sessions.core.errors import Invalid
from sessions.egress import leases
from sessions.egress.kinds import kind_of
from sessions.egress.kinds.private_keys import private_key
from sessions.models import Credential
from tests.egress.token_servers import pem, public_pem, rsa_key
from tests.people.conftest import cast  # noqa: F401


@pytest.mark.parametrize("form", ["PKCS8", "TraditionalOpenSSL"])
def test_a_key_is_read_however_it_was_pasted(form):
    key = ec.generate_private_key(ec.SECP256R1())
    text = pem(key, form)
    for pasted in [
        *(
            text.replace("\n", ending)
            for ending in ("\n", "\r\n", "\\n", "\\r\\n", "\\\\n", " ", "", "\n    ")
        ),
        f'"private_key": {json.dumps(text)},',
        json.dumps({"private_key": text}).replace("/", "\\/").replace("=", "\\u003d"),
        f"-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----\n{text}",
    ]:
        assert private_key("key", pasted) == pem(key)


def test_a_key_that_cannot_be_used_is_refused_with_the_cause():
    key = rsa_key()
    for text, cause in [
        (pem(key, passphrase=b"word"), "passphrase"),
        (pem(key, "TraditionalOpenSSL", b"word"), "passphrase"),
        (pem(key, "OpenSSH"), "SSH key"),
        (public_pem(key), "public key"),
        (pem(key)[:900], "cut short"),
        (pem(rsa.generate_private_key(65537, 1024)), "2048 to 8192 bits"),
        (pem(ed25519.Ed25519PrivateKey.generate()), "an RSA key, or an EC key"),
        ("app.pem", "in PEM"),
        (pem(key) * 20, "at most"),
    ]:
        with pytest.raises(Invalid, match=cause):
            private_key("key", text)


def test_a_damaged_key_is_refused_or_is_still_a_key():
    chance, text, refused = random.Random(1), pem(ec.derive_private_key(7**80, ec.SECP256R1())), 0
    for _ in range(300):
        at = chance.randrange(len(text))
        damaged = (
            text[:at] + chance.choice(["", "A", "-", "\\", "é", "\0"]) + text[at + chance.randrange(5) :]
        )
        try:
            read = private_key("key", damaged)
        except Invalid:
            refused += 1
        else:
            assert private_key("key", read) == read
    assert refused > 200


def test_a_github_apps_hosts_follow_its_api_and_its_key_follows_neither(cast, monkeypatch):  # noqa: F811
    asked = []
    monkeypatch.setattr(fetch, "post", lambda url, *_, **__: asked.append(url) or (201, b'{"token": "t"}'))
    api, key = cast.api("member"), {"private_key": pem(rsa_key())}
    app = {"name": "app", "kind": "github_app", "app_id": 1, "installation_id": "2", **key}
    for change, field in [
        ({"installation_id": "../2"}, "installation_id"),
        ({"app_id": None}, "app_id"),
        ({"api_url": "https://git.example.com"}, "api_url"),
        ({"api_url": "http://git.example.com/api/v3"}, "api_url"),
        ({"repositories": ["a b"]}, "repositories"),
        ({"permissions": {"contents": "all"}}, "permissions"),
        ({"private_key": pem(ec.generate_private_key(ec.SECP256R1()))}, "private_key"),
        ({"swap_in": []}, "swap_in"),
        ({"issuer": "me"}, "issuer"),
    ]:
        assert api("POST", "/credentials", app | change).json()["field"] == field

    def variables():
        credential = Credential.objects.get()
        return kind_of(credential).variables(credential, "p")

    created = api("POST", "/credentials", app).json()
    assert created["hosts"] == ["github.com", "api.github.com", "uploads.github.com"]
    assert (created["env"], variables()) == ("GH_TOKEN", {"GH_TOKEN": "p"})
    assert "PRIVATE" not in str(vars(leases.secret_of(Credential.objects.get(), "p")))
    moved = {"api_url": "https://git.example.com/api/v3"}
    for change in (moved, {"hosts": ["git.example.com"]}):
        assert api("PATCH", "/credentials/app", change).json()["field"] == "private_key"
    assert asked == ["https://api.github.com/app/installations/2/access_tokens"]
    assert api("PATCH", "/credentials/app", moved | key).json()["hosts"] == ["git.example.com"]
    assert variables() == {"GH_ENTERPRISE_TOKEN": "p", "GH_HOST": "git.example.com"}
