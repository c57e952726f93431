"""Runs in a sandbox: an app that shows what it was sent, and answers as it is told."""

import base64
import hashlib
import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class App(BaseHTTPRequestHandler):
    def pieces(self):
        if self.headers["Transfer-Encoding"]:
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            yield self.rfile.read(int(self.headers["Content-Length"] or 0))

    def seen(self, body=b""):
        headers = {name.lower(): value for name, value in self.headers.items()}
        return json.dumps({"method": self.command, "path": self.path, "headers": headers, "size": len(body)})

    def do_GET(self):
        write = self.wfile.write
        if self.path.startswith("/socket"):
            self.websocket()
        elif self.path == "/say":
            write(b"".join(self.pieces()))
        elif self.path == "/duplex":
            write(b"HTTP/1.0 200 OK\r\n\r\n")
            for piece in self.pieces():
                write(piece)
        elif self.path in ("/events", "/flood"):
            write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            while True:
                write(b"data: %s\n\n" % (b"x" * (200 if self.path == "/events" else 100_000)))
                time.sleep(0.2 * (self.path == "/events"))
        elif self.headers["Upgrade"]:
            self.send_error(418)
        else:
            write(b"HTTP/1.0 200 OK\r\n\r\n" + self.seen(b"".join(self.pieces())).encode())

    do_POST = do_PUT = do_GET

    def websocket(self):
        """Says what it was sent, and then echoes each frame. It takes the last subprotocol of the query."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept, chosen = (
            base64.b64encode(hashlib.sha1(key.encode()).digest()).decode(),
            self.path.partition("?")[2],
        )
        head = f"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {accept}\r\n"
        head += f"Set-Cookie: a=1; Domain=localhost\r\nSec-WebSocket-Protocol: {chosen}\r\n" if chosen else ""
        seen = self.seen().encode()
        self.wfile.write(f"{head}\r\n".encode() + b"\x81\x7e" + len(seen).to_bytes(2) + seen)
        while start := self.rfile.read(2):
            extended = self.rfile.read({126: 2, 127: 8}.get(short := start[1] & 127, 0))
            size, mask = int.from_bytes(extended) or short, self.rfile.read(4)
            data = int.from_bytes(self.rfile.read(size)) ^ int.from_bytes((mask * (size // 4 + 1))[:size])
            self.wfile.write(bytes([start[0], short]) + extended + data.to_bytes(size))
            if start[0] == 0x88:
                return


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 512
    ThreadingHTTPServer(("127.0.0.1", 8000), App).serve_forever()
