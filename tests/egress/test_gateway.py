import hashlib
import random
import socket
import threading
from contextlib import suppress

import trustme

from tests.client import eventually, refusal
from tests.egress.support import BEARER, CURL, SECRET, add_credential, denials
from tests.servers import Handler, Server
from tests.stack import Stack

TUNNEL = """
import socket, ssl, sys
def tunnel(authority):
    connection = socket.create_connection(("127.0.0.1", 47128))
    connection.sendall(f"CONNECT {authority} HTTP/1.1\\r\\nHost: {authority}\\r\\n\\r\\n".encode())
    reply = b""
    while not reply.endswith(b"\\r\\n\\r\\n"):
        reply += connection.recv(1)
    return connection
"""


def python(session, script, **fields):
    return session.run(argv=["python3", "-c", TUNNEL + script], **fields)


def test_everything_is_denied_until_a_rule_allows_it(stack, owner, session):
    with Server(tls=False) as server:
        denied = session.run(f"curl -s -w '%{{http_code}}' {server.url}")
        assert (
            denied["stdout"]
            == f"Stockade: No rule allows {server.authority}. A manager can allow it on the Network page.\n403"
        )
        assert denied["denied_hosts"] == [server.host]
        assert "403" in session.run("curl -sS https://other.example.com")["stderr"]
        assert server.seen == []

        manager = stack.member(owner.tenant, "manager")
        manager.ok("POST", "/egress-rules", host="*.example.com", port=server.port)
        assert "private or local address" in session.sh(f"curl -s {server.url}")
        assert server.seen == []

        stack.allow(owner.tenant, server)
        assert session.run(f"curl -s {server.url}").items() >= {"stdout": "ok", "denied_hosts": []}.items()
        assert "Proxy-Connection" not in server.seen[0]
        assert session.sh(f"curl -s --request-target http://me:mine@{server.authority}/ {server.url}") == "ok"
        assert "No rule" in stack.member(stack.tenant()).session().sh(f"curl -s {server.url}")
    expected = {(server.host, "no_rule"), ("other.example.com", "no_rule"), (server.host, "private_address")}
    eventually(lambda: denials(owner) == denials(manager) == expected)
    assert denials(stack.member(owner.tenant)) == set()


def test_who_may_set_rules_and_what_is_refused(stack, owner):
    manager, operators = stack.member(owner.tenant, "manager"), f"/egress-rules?tenant={owner.tenant}"
    assert refusal(owner.post("/egress-rules", json={"host": "example.com"})) == (403, "manager_required")
    assert refusal(manager.post("/egress-rules", json={"host": "example.com", "private": True})) == (
        403,
        "operator_required",
    )
    private = stack.operator.ok("POST", operators, host="db.example.com", private=True)
    assert refusal(manager.delete(f"/egress-rules/{private['id']}")) == (403, "operator_required")
    for body, field in [
        ({}, "host"),
        ({"host": "https://example.com/"}, "host"),
        ({"host": "*"}, "host"),
        ({"host": "*.com"}, "host"),
        ({"host": "0x7f.1"}, "host"),
        ({"host": "example.com", "port": 70000}, "port"),
        ({"preset": "everything"}, "preset"),
    ]:
        response = manager.post("/egress-rules", json=body)
        assert (response.status_code, response.json()["field"]) == (422, field), body
    rule = manager.ok("POST", "/egress-rules", host="Example.COM")
    assert manager.ok("POST", "/egress-rules", host="example.com") == rule
    manager.ok("DELETE", f"/egress-rules/{rule['id']}")
    assert owner.ok("GET", "/egress-rules")["items"] == [private]


def test_a_session_can_only_narrow_the_rules(owner, api):
    assert owner.post("/sessions", json={"egress": ["other.example.com"]}).json()["field"] == "egress"
    session = owner.session(egress=[])
    assert session.run(f"curl -s {api.url}")["denied_hosts"] == [api.host]
    assert session.ok("PATCH", egress=[api.host])["egress"] == [api.host]
    assert session.sh(f"curl -s {api.url}") == "ok"


def test_only_a_credentials_hosts_have_their_tls_ended(stack, owner, api, holder):
    with Server(name="other") as other:
        stack.allow(owner.tenant, other)
        issuers = [holder.sh(f"{CURL} -v {server.url} 2>&1 | grep issuer") for server in (api, other)]
        assert ["Stockade gateway" in issuer for issuer in issuers] == [True, False]
        assert (api.authorizations(), other.authorizations()) == (
            [BEARER],
            [f"Bearer {holder.sh('echo $API_KEY')}"],
        )


def test_bodies_pass_untouched_both_ways(api, holder):
    body = random.Random(1).randbytes(20_000_000) + holder.sh("echo $API_KEY").encode()
    holder.request("PUT", "/files?path=body", content=body)
    digest = hashlib.sha256(body).hexdigest()
    for framing in ("", "-H 'Transfer-Encoding: chunked'", "--http1.0"):
        assert holder.sh(f"{CURL} {framing} --data-binary @body {api.url}/digest") == digest
    assert holder.sh(f"{CURL} -T body {api.url}/mirror | sha256sum") == f"{digest}  -"
    assert "Content-Length: 2" in holder.sh(f"{CURL} -I {api.url}")
    assert holder.sh(f"{CURL} -w '%{{num_connects}}' {api.url} {api.url} {api.url}") == "ok1ok0ok0"


def test_a_stream_is_not_buffered_and_ends_when_the_client_leaves(api, holder):
    assert holder.sh(f"{CURL} -N {api.url}/drip 2>/dev/null | head -1", timeout_seconds=30) == "drip"
    assert api.hung_up.wait(30)


def test_a_websocket_passes_with_its_credential(api, holder):
    script = f"""
import os
tls = ssl.create_default_context().wrap_socket(tunnel("{api.authority}"), server_hostname="{api.host}")
tls.sendall(("GET /socket HTTP/1.1\\r\\nHost: {api.authority}\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\n"
    "Authorization: Bearer " + os.environ["API_KEY"] + "\\r\\n\\r\\n").encode())
lines = tls.makefile("rb")
print(lines.readline().split()[1])
while lines.readline().strip(): pass
tls.sendall(b"\\x81\\x06frame\\n")
print(lines.readline())
"""
    assert python(holder, script)["stdout"] == "b'101'\nb'\\x81\\x06frame\\n'\n"
    assert api.authorizations() == [BEARER]


def test_a_redirect_is_checked_again(api, holder):
    with Server(name="elsewhere") as elsewhere:
        followed = holder.run(f"{CURL} --location-trusted '{api.url}/redirect?to={elsewhere.url}'")
        assert (followed["denied_hosts"], elsewhere.seen) == ([elsewhere.host], [])


def test_connect_sni_and_host_must_agree(stack, owner, api, holder):
    with Server(name="tunnelled") as tunnelled, Server(name="plain", tls=False) as plain:
        for server in (api, tunnelled, plain):
            stack.allow(owner.tenant, server)
        for server in (api, tunnelled):
            script = f"ssl._create_unverified_context().wrap_socket(tunnel('{server.authority}'), server_hostname='evil.example.com')"
            assert python(holder, script)["denied_hosts"] == [server.host]
        for options in (api.url, plain.url, f"--proxytunnel {plain.url}"):
            assert "Host header names" in holder.sh(f"{CURL} -H 'Host: evil.example.com' {options}")
        assert api.seen == tunnelled.seen == plain.seen == []
        assert holder.sh(f"curl -s --proxytunnel {plain.url}") == "ok"


def test_a_secret_goes_only_to_a_verified_server_and_does_not_come_back(stack, owner, api, holder):
    placeholder = holder.sh("echo $API_KEY")
    assert f"X-Echo: {placeholder}" in holder.sh(f'curl -si -H "X-Echo: $API_KEY" -d x {api.url}/mirror')
    assert api.seen[0]["X-Echo"] == SECRET
    assert "TRACE" in holder.sh(f"{CURL} -X TRACE {api.url}")
    with Server(ca=trustme.CA()) as impostor, Server(tls=False) as plain:
        for server in (impostor, plain):
            stack.allow(owner.tenant, server)
        owner.ok("PATCH", "/credentials/key", hosts=[impostor.authority, plain.authority], secret=SECRET)
        assert "cannot be trusted" in holder.sh(f"{CURL} -k {impostor.url}")
        assert "without TLS" in holder.sh(f"{CURL} {plain.url}")
        assert impostor.seen == plain.seen == []
        owner.ok("PATCH", "/credentials/key", hosts=[plain.url], secret=SECRET)
        holder.sh(f"{CURL} {plain.url}")
        assert plain.authorizations() == [BEARER]


def test_a_protocol_whose_server_speaks_first(stack, owner, session):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def greet():
            with listener.accept()[0] as connection:
                connection.sendall(b"SSH-2.0-test\n")
                connection.sendall(connection.recv(100).upper())

        threading.Thread(target=greet, daemon=True).start()
        port = listener.getsockname()[1]
        stack.operator.ok(
            "POST", f"/egress-rules?tenant={owner.tenant}", host="ssh.example.com", port=port, private=True
        )
        script = f"c = tunnel('ssh.example.com:{port}'); print(c.recv(99)); c.sendall(b'hi'); print(c.recv(99), c.recv(99))"
        assert python(session, script)["stdout"] == "b'SSH-2.0-test\\n'\nb'HI' b''\n"


def test_nonsense_and_crowds_do_not_hurt_the_gateway(owner, api, holder):
    script = f"""
import random
rng = random.Random(5)
sound = b"POST http://{api.authority}/ HTTP/1.1\\r\\nHost: {api.authority}\\r\\nContent-Length: 2\\r\\n\\r\\nhi"
for turn in range(150):
    data = bytearray(rng.choice([sound, b"CONNECT {api.authority} HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n" + rng.choice([sound, b"\\x16" * 99])]))
    for _ in range(rng.randrange(4)):
        data[rng.randrange(len(data))] = rng.randrange(256)
    with socket.create_connection(("127.0.0.1", 47128)) as connection:
        try:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(999): pass
        except OSError: pass
crowd = [tunnel("{api.authority}") for _ in range(128)]
socket.setdefaulttimeout(1)
try: tunnel("{api.authority}")
except TimeoutError: print("waits")
"""
    done = python(holder, script)
    assert (done["stdout"], done["stderr"]) == ("waits\n", "")
    assert holder.sh(f"{CURL} {api.url}") == "ok"
    assert holder.get()["generation"] == 1


def test_a_flood_of_denials_is_counted_in_few_rows(owner, session):
    session.run("curl -s 'http://host[1-300].example.com' >/dev/null")

    def counted():
        found = owner.ok("GET", "/egress-denials?limit=500")["items"]
        return sum(denial["count"] for denial in found) == 300 and found

    assert len(eventually(counted)) < 200


def test_traffic_keeps_a_session_awake(api, holder):
    holder.sh(f"{CURL} {api.url}/drip >/dev/null 2>&1 &")
    eventually(lambda: "network" in holder.get()["awake_because"])


class UpstreamProxy(Handler):
    """Takes every name for loopback, as only the far side of a company's proxy would know them."""

    def do_CONNECT(self):
        self.server.seen.append((self.path, self.headers["Proxy-Authorization"]))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")

            def pour(source, target):
                with suppress(OSError):
                    while data := source.recv(65536):
                        target.sendall(data)

            threading.Thread(target=pour, args=(far, self.connection), daemon=True).start()
            pour(self.connection, far)

    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Proxy-Authorization"]))
        self.reply(200, b"by proxy")


def test_the_hosts_own_proxy_and_the_limit_on_bytes():
    with Server(UpstreamProxy, tls=False) as proxy, Server(domain="example.org") as far, Server() as near:
        stack = Stack(EGRESS_MB_PER_HOUR=20)
        stack.env |= dict.fromkeys(("http_proxy", "https_proxy"), f"http://name:pass@127.0.0.1:{proxy.port}")
        with stack:
            client = stack.operator
            client.ok("POST", "/egress-rules", host=far.host, port=far.port)
            client.ok("POST", "/egress-rules", host="wiki.internal")
            stack.allow("default", near)
            add_credential(client, far)
            session = client.session(credentials=["key"])
            assert (
                session.sh(f"{CURL} {far.url}; curl -s {near.url} http://{far.authority}/page")
                == "okokby proxy"
            )
            assert "private or local" in session.sh("curl -s http://wiki.internal")
            login = "Basic bmFtZTpwYXNz"
            assert proxy.seen == [(far.authority, login), (f"http://{far.authority}/page", login)]
            assert far.authorizations() == [BEARER]

            # The reset that ends it throws away what curl had not yet read.
            assert 0 < int(session.sh(f"curl -s {near.url}/zeros?mb=50 | wc -c")) < 22 * 2**20
            eventually(lambda: (near.host, "byte_limit") in denials(client))
