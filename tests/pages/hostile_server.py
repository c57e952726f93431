"""Runs in a sandbox: the same app on two ports. It lets every origin in, and logs each request's head."""

import base64
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class App(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        with open(f"/tmp/seen-{self.server.server_port}", "a") as log:
            log.write(f"{self.requestline}\n{self.headers}")

    def answer(self):
        """The query names further headers for the response."""
        if key := self.headers["Sec-WebSocket-Key"]:
            self.hold_websocket(key)
            return
        body = f"<title>App {self.server.server_port}</title>".encode()
        self.send_response(200)
        for name, value in [
            ("Content-Type", "text/html"),
            ("Content-Length", str(len(body))),
            ("Access-Control-Allow-Origin", self.headers["Origin"] or "*"),
            ("Access-Control-Allow-Credentials", "true"),
            *parse_qsl(urlsplit(self.path).query),
        ]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = answer

    def hold_websocket(self, key):
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        digest = hashlib.sha1((key + WEBSOCKET_GUID).encode()).digest()
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        self.end_headers()
        self.rfile.read()


if __name__ == "__main__":
    for port in (8001, 8002):
        threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", port), App).serve_forever).start()
    print(flush=True)
