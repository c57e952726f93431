"""The servers that sandboxes reach in tests. Each runs in a thread, on loopback."""

import base64
import hashlib
import json
import ssl
import threading
import time
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import trustme

CA = trustme.CA()


class Handler(BaseHTTPRequestHandler):
    """Subclasses add `route_<first part of the path>`. Anything else is answered with `ok`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        self.server.seen.append(self.headers)
        self.query = dict(parse_qsl(urlsplit(self.path).query))
        getattr(self, f"route_{urlsplit(self.path).path.split('/')[1]}", self.fall_back)()

    do_GET = do_HEAD = do_POST = do_PUT = do_TRACE = answer

    def fall_back(self):
        self.body()
        self.reply(200, b"ok")

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        data = bytearray()
        while size := int(self.rfile.readline(), 16):
            data += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return bytes(data)

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class Api(Handler):
    def route_digest(self):
        self.reply(200, hashlib.sha256(self.body()).hexdigest().encode())

    def route_mirror(self):
        self.reply(200, self.body(), X_Echo=self.headers["X-Echo"])

    def route_redirect(self):
        self.reply(302, Location=self.query["to"])

    def route_zeros(self):
        self.reply(200, Content_Length=int(self.query["mb"]) * 2**20)
        for _ in range(int(self.query["mb"])):
            self.wfile.write(bytes(2**20))

    def route_drip(self):
        """A line each tenth of a second, for a minute, with no length."""
        self.close_connection = True
        self.send_response(200)
        self.end_headers()
        try:
            for _ in range(600):
                self.wfile.write(b"drip\n")
                time.sleep(0.1)
        finally:
            self.server.hung_up.set()

    def route_socket(self):
        """Upgrades, then echoes bytes."""
        self.close_connection = True
        self.wfile.write(
            b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        )
        while data := self.rfile.read1(65536):
            self.wfile.write(data)


class OAuth(Handler):
    """A token server and its API. Reusing a refresh token is counted, as is each call that is refused."""

    def route_token(self):
        server, form = self.server, dict(parse_qsl(self.body().decode()))
        login = base64.b64decode((self.headers["Authorization"] or "").removeprefix("Basic ")).decode()
        if server.takes_body_only:
            login = f"{form.get('client_id')}:{form.get('client_secret')}"
        time.sleep(server.delay)
        with server.lock:
            if server.down:
                return self.reply(
                    503, {"error": "temporarily_unavailable", "error_description": "<b>down</b>"}
                )
            if login != "client:client-secret-value":
                return self.reply(401, {"error": "invalid_client"})
            granted = {"access_token": f"access-{uuid.uuid4().hex}", "expires_in": server.lifetime}
            if form["grant_type"] == "refresh_token":
                if form["refresh_token"] != server.refresh_token:
                    server.reused += 1
                    return self.reply(400, {"error": "invalid_grant"})
                granted["refresh_token"] = server.refresh_token = f"refresh-{uuid.uuid4().hex}"
                granted["refresh_expires_in"] = server.refresh_lifetime
            server.tokens[granted["access_token"]] = time.time() + server.lifetime
        return self.reply(200, granted)

    def fall_back(self):
        token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        self.server.statuses.append(status := 200 if self.server.tokens.get(token, 0) > time.time() else 401)
        self.reply(status, b"ok")


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, handler=Api, name="api", *, domain="example.com", tls=True, ca=CA, **state):
        super().__init__(("127.0.0.1", 0), handler)
        self.host, self.port = f"{name}.{domain}", self.server_address[1]
        self.authority = f"{self.host}:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.authority}"
        self.seen, self.hung_up, self.lock = [], threading.Event(), threading.Lock()
        vars(self).update(state)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            ca.issue_cert(self.host).configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, request, address):
        with suppress(OSError):
            super().finish_request(request, address)

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def authorizations(self, since=0):
        return [headers["Authorization"] for headers in self.seen[since:]]


def oauth_server(**state):
    defaults = {
        "lifetime": 5,
        "delay": 0,
        "down": False,
        "takes_body_only": False,
        "refresh_token": "refresh-first",
        "refresh_lifetime": None,
    }
    return Server(OAuth, "oauth", tokens={}, statuses=[], reused=0, **defaults | state)
