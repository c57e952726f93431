"""A credential's host shows its secret in a response, and the sandbox sees the placeholder."""

import base64
import gzip
import hashlib
import html
import json
import queue
import random
import threading
import zlib
from urllib.parse import quote

import pytest
from websockets.frames import Frame, Opcode
from wsproto.frame_protocol import FrameProtocol

from tests.client import eventually
from tests.egress.support import CURL, add_credential, add_oauth_credential, denials, files_with
from tests.egress.test_gateway import python
from tests.servers import Handler, OAuth, Server, oauth_server
from tests.stack import resident_mb

UNESCAPED_PART = "k3Vq8Zr1Lw5Tb7"
SECRET = f"sk/{UNESCAPED_PART}+x&y="
FILLER = random.Random(1).randbytes(1_500_000).hex().encode()


class Scripted(Handler):
    """Answers with the status, headers and pieces that the test's `script` makes of the request."""

    def fall_back(self):
        status, headers, pieces = self.server.script(self.headers)
        self.send_response(status)
        chunked = status != 101 and "Content-Length" not in headers
        for name, value in (headers | ({"Transfer-Encoding": "chunked"} if chunked else {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = True
        if self.command == "HEAD":
            return
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece) if chunked else piece)
        if chunked:
            self.wfile.write(f"0\r\nX-Trailer: {self.headers['Authorization']}\r\n\r\n".encode())


@pytest.fixture
def api(stack, owner):
    with Server(Scripted) as server:
        stack.allow(owner.tenant, server)
        yield server


@pytest.fixture
def holder(owner, api):
    add_credential(owner, api, secret=SECRET)
    session = owner.session(credentials=["key"])
    session.placeholder = session.sh("echo $API_KEY")
    return session


def serve(api, body, *, status=200, sized=True, split=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"Content-Length": len(body)} if sized else {}
    api.script = lambda _: (status, headers, [body[:split], body[split:]] if split else [body])


def bare_deflate(data):
    return zlib.compress(data, wbits=-15)


def test_an_echo_shows_the_placeholder_and_the_secret_is_nowhere_on_disk(stack, api, holder):
    forms = [
        SECRET,
        json.dumps(SECRET)[1:-1].replace("/", "\\/"),
        quote(SECRET, safe=""),
        html.escape(SECRET),
    ]
    page, expected = " ".join(forms).encode(), " ".join([holder.placeholder] * 4)
    for coding, encode in [
        ("identity", bytes),
        ("gzip", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]) + bytes(3)),
        ("deflate", zlib.compress),
        ("deflate", bare_deflate),
    ]:
        for status, sized in [(400, True), (200, True), (200, False)]:
            serve(api, encode(page), status=status, sized=sized, split=12, Content_Encoding=coding)
            assert holder.sh(f"{CURL} --compressed {api.url} | tee -a seen") == expected, (coding, status)
    serve(api, page)
    assert holder.sh(f"{CURL} --http1.0 {api.url}") == expected

    api.script = lambda request: (400, {}, [bytes([byte]) for byte in request["Authorization"].encode()])
    shown = holder.sh(f"{CURL} -i {api.url}")
    assert f"Bearer {holder.placeholder}X-Trailer: Bearer {holder.placeholder}" in shown
    login = base64.b64encode(f"me:{holder.placeholder}".encode()).decode()
    assert holder.sh(f'curl -sSu "me:$API_KEY" {api.url} | tee -a seen') == f"Basic {login}"
    # A debug page that lists earlier requests, fetched with no credential.
    sent = api.authorizations()[-1]
    serve(api, f"{sent} {SECRET}".encode())
    terminal = holder.terminal()
    terminal.type(f"kept=$(curl -s {api.url}); echo $kept | tr ' ' '\\n'\r")
    terminal.shows(holder.placeholder)
    assert holder.sh(f"curl -s {api.url}") == f"Basic {login} {holder.placeholder}"
    holder.suspend()

    assert "snapshot/pages.img" in files_with(stack.node_folder(holder.id), login)
    assert files_with(stack.layout.data, UNESCAPED_PART, sent.removeprefix("Basic ")) == ""
    assert UNESCAPED_PART not in holder.sh("cat seen")


def test_a_download_with_no_secret_is_unchanged(api, holder):
    def check(body, options="", **headers):
        serve(api, body, **headers)
        shown = holder.sh(f"{CURL} {options} -D head {api.url} | sha256sum; cat head")
        assert hashlib.sha256(body).hexdigest() in shown, headers
        assert (f"Content-Length: {len(body)}" in shown) == headers.get("sized", True), headers

    near_miss = SECRET[:-1].encode()
    for text in (near_miss, near_miss.join([FILLER, FILLER, b""]), b"s" * 3_000_000):
        archive = gzip.compress(text, 1)
        check(text)
        check(text, sized=False)
        check(archive, "-H 'Accept-Encoding: gzip'", Content_Encoding="gzip")
        check(archive, sized=False, Content_Encoding="gzip")
    archive, gzipped = gzip.compress(FILLER, 1), {"Content_Encoding": "gzip"}
    check(archive, "-H 'Accept-Encoding: gzip'", sized=False, Content_Type="application/x-tar", **gzipped)
    for start in (0, 500):
        part = f"bytes {start}-999/{len(archive)}"
        check(archive[start:1000], f"-r {start}-999", status=206, Content_Range=part, **gzipped)
    serve(api, archive, Content_Encoding="br")
    assert f"Content-Length: {len(archive)}" in holder.sh(f"{CURL} -I {api.url}")


def test_a_secret_that_turns_up_after_the_head_has_gone(owner, api, holder):
    late, tail = (
        FILLER + SECRET.encode() + b".",
        f"{CURL} --compressed {api.url} | tail -c +{len(FILLER) + 1}",
    )
    fitted = holder.placeholder[: len(SECRET)]
    for body, options, expected in [
        (late, {"sized": False}, holder.placeholder),
        (late, {"status": 500}, holder.placeholder),
        (gzip.compress(late, 1), {"sized": False, "Content_Encoding": "gzip"}, holder.placeholder),
        (late, {}, fitted),
        (late, {"status": 206, "Content_Range": f"bytes 0-{len(late) - 1}/*"}, fitted),
    ]:
        serve(api, body, **options)
        assert holder.run(tail).items() >= {"stdout": f"{expected}.", "stderr": ""}.items(), options

    serve(api, gzip.compress(late, 1), Content_Encoding="gzip")
    cut = holder.run(tail)
    assert (cut["stdout"], cut["stderr"][:5]) == ("", "curl:")
    eventually(lambda: denials(owner) == {(api.host, "unreadable_response")})


def test_only_readable_encodings_are_offered_or_passed(api, holder):
    serve(api, b"ok")
    for options in (
        "-H 'Accept-Encoding: br, GZIP;q=0.5, zstd, *'",
        "-H 'Accept-Encoding: br'",
        "--compressed -r 1-",
    ):
        holder.sh(f"{CURL} {options} {api.url}")
    assert [request["Accept-Encoding"] for request in api.seen] == ["gzip;q=0.5", "identity", "identity"]
    for coding in ("br", "gzip, gzip", "gzip"):
        serve(api, SECRET.encode(), Content_Encoding=coding)
        shown = holder.sh(f"{CURL} -i {api.url}")
        assert "Stockade-Denied: unreadable_response" in shown
        assert UNESCAPED_PART not in shown


def test_a_body_that_breaks_off_does_not_look_whole(api, holder):
    serve(api, gzip.compress(SECRET.encode())[:-4], sized=False, Content_Encoding="gzip")
    assert holder.run(f"{CURL} {api.url} >/dev/null")["exit_code"] != 0
    api.script = lambda _: (201, {"Content-Length": 99}, [b"part"])
    cut = holder.run(f"{CURL} -o /dev/null -w '%{{http_code}}' {api.url}")
    # The reset can overtake the head, but the gateway must not make an answer up.
    assert (cut["exit_code"] != 0, cut["stdout"] in ("201", "000")) == (True, True)


def test_a_bomb_is_read_in_bounded_memory(stack, api, holder):
    packer = zlib.compressobj(wbits=31)
    megabyte = packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH)
    more = packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH)
    bomb = megabyte + more * 250
    serve(api, bomb, Content_Encoding="gzip")
    before = resident_mb(stack.pid("node"), "VmHWM")
    assert holder.sh(f"{CURL} {api.url} | wc -c") == str(len(bomb))
    assert resident_mb(stack.pid("node"), "VmHWM") - before < 100


@pytest.mark.parametrize("coding", ["identity", "gzip"])
def test_each_event_arrives_before_the_next_is_sent(api, holder, coding):
    events, packer = queue.Queue(), zlib.compressobj(wbits=31)

    def encoded():
        for event in iter(lambda: events.get(timeout=60), None):
            yield packer.compress(event) + packer.flush(zlib.Z_SYNC_FLUSH) if coding == "gzip" else event

    api.script = lambda _: (200, {"Content-Type": "text/event-stream", "Content-Encoding": coding}, encoded())
    holder.sh(f"touch events; {CURL} -N --compressed {api.url} >events 2>&1 &")
    expected = ""
    for sent, shown in [
        ("data: sk\n\n", "data: sk\n\n"),
        (f"data: {SECRET[:9]}", "data: "),
        (f"{SECRET[9:]}\n\n", f"{holder.placeholder}\n\n"),
    ]:
        events.put(sent.encode())
        expected += shown
        eventually(lambda expected=expected: holder.run("cat events")["stdout"] == expected)
    events.put(None)


def test_a_short_secret_is_found_only_in_the_header_value_that_was_sent(owner, api, holder):
    owner.ok("PATCH", "/credentials/key", secret="abc")
    api.script = lambda request: (400, {}, [f"abcdef {request['Authorization']}".encode()])
    assert holder.sh(f"{CURL} {api.url}") == f"abcdef Bearer {holder.placeholder}"
    login = base64.b64encode(f"me:{holder.placeholder}".encode()).decode()
    assert holder.sh(f'curl -su "me:$API_KEY" {api.url}') == f"abcdef Basic {login}"
    crowd = " ".join(f'-H "X-{number}: {number}$API_KEY"' for number in range(65))
    assert "At most 64 headers" in holder.sh(f"curl -s {crowd} {api.url}")


class TokenLog(OAuth):
    def route_log(self):
        """Shows every token so far, when the test says so."""
        self.close_connection = True
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"tokens: ")
        self.server.renewed.wait(60)
        self.wfile.write(" ".join(self.server.tokens).encode() + b".")


def test_a_token_that_is_renewed_during_a_response(stack, owner):
    with oauth_server(lifetime=3600, renewed=threading.Event()) as oauth:
        oauth.RequestHandlerClass = TokenLog
        stack.allow(owner.tenant, oauth)
        add_oauth_credential(owner, oauth)
        session = owner.session(credentials=["key"])
        session.sh(f"touch log; {CURL} -N {oauth.url}/log >log 2>&1 &")
        eventually(lambda: session.sh("cat log"))
        first = oauth.authorizations()[-1]
        owner.ok("PATCH", "/credentials/key", scope="wider")
        eventually(lambda: session.sh(f"{CURL} {oauth.url}") == "ok" and oauth.authorizations()[-1] != first)
        oauth.renewed.set()
        expected = f"tokens: {' '.join([session.sh('echo $API_KEY')] * 2)}."
        assert eventually(lambda: (log := session.sh("cat log")).endswith(".") and log) == expected
        assert session.sh(f"curl -s {oauth.url}/log") == expected


def test_websocket_messages(api, holder):
    secret, shown = SECRET.encode(), holder.placeholder.encode()

    def received(*frames):
        data = b"".join(each.serialize(mask=False) if isinstance(each, Frame) else each for each in frames)
        api.script = lambda _: (101, {"Connection": "Upgrade", "Upgrade": "websocket"}, [data])
        script = f"""
tls = ssl.create_default_context().wrap_socket(tunnel("{api.authority}"), server_hostname="{api.host}")
tls.sendall(b"GET / HTTP/1.1\\r\\nHost: {api.authority}\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\n"
    b"Sec-WebSocket-Extensions: permessage-deflate\\r\\n\\r\\n")
with open("frames", "wb") as file:
    file.write(tls.makefile("rb").read().partition(b"\\r\\n\\r\\n")[2])
"""
        python(holder, script)
        parser = FrameProtocol(client=True, extensions=[])
        parser.receive_bytes(holder.request("GET", "/files?path=frames").content)
        return [
            (frame.opcode.name, frame.payload, frame.message_finished) for frame in parser.received_frames()
        ]

    assert received(
        Frame(Opcode.TEXT, b"key\n" + secret[:9], fin=False),
        Frame(Opcode.PING, secret),
        Frame(Opcode.CONT, secret[9:] + b" sk"),
        Frame(Opcode.BINARY, b""),
        Frame(Opcode.CLOSE, b"\x03\xf0" + b"." * 100 + secret),
    ) == [
        ("TEXT", "key\n", False),
        ("PING", shown, True),
        ("TEXT", f"{holder.placeholder} sk", True),
        ("BINARY", b"", True),
        ("CLOSE", (1008, "." * 100 + holder.placeholder[: len(secret)]), True),
    ]
    assert "Sec-WebSocket-Extensions" not in api.seen[0]
    fragments = received(Frame(Opcode.BINARY, FILLER + secret))
    assert b"".join(payload for _, payload, _ in fragments) == FILLER + shown
    compressed = bare_deflate(secret)
    assert received(bytes([0xC1, len(compressed)]) + compressed) == []
