"""A placeholder in the query or the path is swapped if the credential says so, and is not seen again."""

import html
import json
import random
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

import pytest

from runtimes.gateway.headers import SecretSwap
from runtimes.gateway.known_secrets import KnownSecrets
from runtimes.protocol.leases import Denied, Secret
from tests.client import eventually
from tests.egress.support import add_credential, denials, files_with
from tests.servers import Handler, Server
from tests.stack import Stack

# No encoding changes this part, so one search finds every form.
MARK = "url0secret0456789"
SECRET = f"12:{MARK}/+ &=?#%é"
KEY = "stockade_" + "0" * 32


def swap_for(value, *places):
    secrets = [Secret("id", "key", KEY, [], value, swap_in=list(places))]
    return SecretSwap(secrets, KnownSecrets(), lambda: secrets)


def sent(target, value=SECRET):
    return swap_for(value, "query", "path").inject_target(target.encode()).decode()


def test_any_secret_arrives_whole_and_its_echo_is_found():
    chance = random.Random(19)
    for _ in range(200):
        value = "".join(chance.choices("ab2F:/+ &=?#%;@'\"<é€", k=chance.randint(4, 20)))
        swap = swap_for(value, "query", "path")
        target = swap.inject_target(f"/bot{KEY}/get?a=%2F&key={KEY}&b".encode())
        url = urlsplit(target.decode("ascii"))
        assert [unquote(each) for each in url.path.split("/")] == ["", f"bot{value}", "get"]
        assert parse_qsl(url.query, keep_blank_values=True) == [("a", "/"), ("key", value), ("b", "")]
        ((_, echo),) = swap.redact([(b"Link", url.query.encode())])
        assert echo == f"a=%2F&key={KEY}&b".encode()


@pytest.mark.parametrize(
    ("target", "value"),
    [
        (f"/?a=%{KEY}", SECRET),
        (f"/%4{KEY}", SECRET),
        (f"/?a=%25{KEY}", SECRET),
        ("/?" + f"a={KEY}&" * 17, SECRET),
        (f"/public/{KEY}/admin", ".."),
        (f"/public/.{KEY}/admin", "."),
        (f"/public/{KEY}", "x/../../admin"),
        (f"/public/{KEY}/admin", "%2e%2e"),
    ],
)
def test_a_swap_that_would_change_the_secret_or_leave_the_path_is_refused(target, value):
    with pytest.raises(Denied) as refusal:
        sent(target, value)
    assert MARK not in str(refusal.value)


def test_a_parameters_name_is_not_swapped():
    assert sent(f"/?{KEY}=DELETE&a={KEY}", "_method") == f"/?{KEY}=DELETE&a=_method"


class Echo(Handler):
    def fall_back(self):
        self.server.targets.append(self.path)
        url, key = self.server.url + self.path, self.query.get("key", "")
        forms = [url, quote(url, safe=""), key, quote_plus(key), json.dumps(key), html.escape(key)]
        self.reply(302, "\n".join(forms).encode(), Location=url, Link=f'<{url}&page=2>; rel="next"')

    def route_broken(self):
        self.close_connection = True
        self.wfile.write(f"not HTTP {self.path}\r\n\r\n".encode())


def test_the_server_sees_the_secret_only_where_the_credential_says_and_no_log_has_it(stack, owner):
    with Server(Echo, targets=[]) as api:
        stack.allow(owner.tenant, api)
        add_credential(owner, api, secret=SECRET, swap_in=["query"])
        add_credential(owner, api, name="bot", env="BOT", secret=SECRET, swap_in=["path"], paths=["/v1/*"])
        add_credential(owner, api, name="plain", env="PLAIN", secret=SECRET)
        session = owner.session(credentials=["key", "bot", "plain"])
        key, bot, plain = session.sh("echo $API_KEY $BOT $PLAIN").split()
        everything = f"{key},{bot},{plain}"

        def curl(target, options=""):
            return session.sh(f"curl -sS -i {options} '{api.url}{target}'")

        echo = curl(f"/v1/{everything}?key={everything}", f"-H 'Authorization: {everything}'")
        url = urlsplit(api.targets.pop())
        assert unquote(url.path) == f"/v1/{key},{SECRET},{plain}"
        assert parse_qsl(url.query) == [("key", f"{SECRET},{bot},{plain}")]
        assert api.authorizations() == [f"{key},{bot},{SECRET}".encode().decode("latin-1")]
        assert MARK not in echo
        assert f"Location: {api.url}/v1/stockade_" in echo

        for refusal, reason in [
            (curl(f"/v1/data?key={key}", "-X TRACE"), "echo_method"),
            (curl(f"/v2/{bot}"), "not_permitted"),
            (session.sh(f"curl -sS -i 'http://{api.authority}/v1/data?key={key}'"), "plain_http"),
            (curl(f"/broken?key={key}"), "unreachable"),
        ]:
            assert f"Stockade-Denied: {reason}" in refusal
            assert MARK not in refusal
        assert api.targets == []

        owner.ok("DELETE", "/credentials/key")
        # The revocation may cut a request short, so curl's status is not looked at.
        unswapped = f"/v1/data?key={key}"
        eventually(lambda: session.run(f"curl '{api.url}{unswapped}'") and unswapped in api.targets)

    eventually(lambda: (api.host, "echo_method") in denials(owner) and session.events("credential_used"))
    assert MARK not in json.dumps(session.events()) + stack.log
    assert files_with(stack.layout.data, MARK) == ""


@pytest.mark.soak
def test_the_hosts_own_proxy_gets_no_secret_in_a_request_line():
    with Server(Echo, tls=False, targets=[]) as proxy:
        stack = Stack()
        stack.env["http_proxy"] = f"http://127.0.0.1:{proxy.port}"
        with stack:
            # The name does not resolve here, so only the proxy is connected to.
            operator, url = stack.operator, "http://wiki.internal"
            operator.ok("POST", "/egress-rules", host="wiki.internal", private=True)
            add_credential(operator, proxy, hosts=[url], secret=SECRET, swap_in=["header", "query"])
            session = operator.session(credentials=["key"])
            assert "the host's proxy can read" in session.sh(f"curl -s {url}/data?key=$API_KEY")
            session.sh(f'curl -s -H "Authorization: $API_KEY" {url}/data')
            assert proxy.targets == [f"{url}:80/data"]
            assert MARK in proxy.authorizations()[0]
