"""A client for the installation's REST API, so that web's settings apply and not this shell's."""

import http.client
import json
import socket
import time
import uuid
from contextlib import closing
from typing import Any

from console.check.outcomes import Inconclusive
from console.server.listening import connectable

# For a node that is restarting, or a token that has used up its rate.
RETRY_SECONDS = 90
REPLY_SECONDS = 360
_TRANSIENT_CODES = ("node_unavailable", "rate_limited")

Json = dict[str, Any]


class Refused(Inconclusive):
    def __init__(self, code: str, detail: str) -> None:
        super().__init__(f"{detail} ({code})")
        self.code = code


class Api:
    def __init__(self, host: str, port: int, token: str) -> None:
        self._address = (connectable(host), port)
        self._token = token

    def __call__(self, method: str, path: str, content: bytes = b"", /, **body: Any) -> Json:
        content = json.dumps(body).encode() if body else content
        deadline, key = time.monotonic() + RETRY_SECONDS, uuid.uuid4().hex
        while True:
            try:
                return self._send(method, path, content, key)
            except Refused as refusal:
                if refusal.code not in _TRANSIENT_CODES or time.monotonic() > deadline:
                    raise
            time.sleep(0.5)

    def all(self, path: str) -> list[Json]:
        first = f"{path}{'&' if '?' in path else '?'}limit=500"
        page = self("GET", first)
        items = page["items"]
        while page["next"]:
            page = self("GET", f"{first}&cursor={page['next']}")
            items += page["items"]
        return items

    def as_holder_of(self, token: Json) -> "Api":
        return Api(*self._address, token["token"])

    def begin(self, path: str) -> socket.socket:
        """Send a GET, and leave its reply unread."""
        request = (
            f"GET /api/v1{path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self._token}\r\n\r\n"
        )
        try:
            client = socket.create_connection(self._address)
            client.sendall(request.encode())
        except OSError as error:
            raise Inconclusive(f"The web process did not answer: {error}") from None
        return client

    def _send(self, method: str, path: str, content: bytes, key: str) -> Json:
        headers = {
            "Host": "localhost",
            "Authorization": f"Bearer {self._token}",
            "Content-Type": "application/json",
            "Idempotency-Key": key,
        }
        try:
            with closing(http.client.HTTPConnection(*self._address, timeout=REPLY_SECONDS)) as connection:
                connection.request(method, f"/api/v1{path}", content or None, headers)
                response = connection.getresponse()
                answer = json.loads(response.read() or "{}")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Inconclusive(f"The web process did not answer: {error}") from None
        if response.status >= 400:
            raise Refused(answer.get("code", str(response.status)), answer.get("detail", ""))
        return answer
