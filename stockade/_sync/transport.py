# Written by scripts/unasync from stockade/_async/transport.py.
"""Requests to the API, tried again where that is safe."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from time import sleep
from typing import Any

import httpx

from stockade import errors
from stockade._retries import Retries
from stockade.models import Json

CHUNK_BYTES = 256 * 1024
# A call may wait for a wake, and then for its work. A stream has a heartbeat.
TIMEOUT = httpx.Timeout(420, connect=10)

Progress = Callable[[int], object]


def _plain(fields: Json) -> Json:
    return {
        name: value.astimezone().isoformat() if isinstance(value, datetime) else value
        for name, value in fields.items()
    }


def chunks_of(path: Path, progress: Progress | None) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
            if progress:
                progress(file.tell())


def _store(response: httpx.Response, path: Path, progress: Progress | None) -> str:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in response.iter_bytes():
            file.write(chunk)
            digest.update(chunk)
            if progress:
                progress(file.tell())
    return digest.hexdigest()


class Transport:
    def __init__(self, url: str, token: str, retry_seconds: float) -> None:
        self.url, self.token, self.retry_seconds = url, token, retry_seconds
        address = httpx.URL(url)
        self._http = httpx.Client(
            base_url=f"{url}/api/v1",
            headers={"Authorization": f"Bearer {token}"},
            timeout=TIMEOUT,
            limits=httpx.Limits(max_connections=None),
            # Loading the certificates takes longer than a call, and plain HTTP needs none.
            verify=address.scheme == "https",
            # A proxy is not to be handed a token that was meant for this machine.
            mounts={f"all://{host}": None for host in ("127.0.0.1", "localhost", "[::1]")},
        )

    def close(self) -> None:
        self._http.close()

    def lost(self, failure: httpx.TransportError) -> errors.Unavailable:
        if isinstance(failure, httpx.ConnectError | httpx.ConnectTimeout):
            code = "untrusted_certificate" if "CERTIFICATE" in str(failure) else "unreachable"
            return errors.Unavailable(code, f"Cannot reach Stockade at {self.url}: {failure}")
        return errors.Unavailable("interrupted", f"The connection to {self.url} broke: {failure!r}")

    @contextmanager
    def stream(
        self,
        method: str,
        path: str,
        *,
        body: Json | None = None,
        query: Json | None = None,
        content: Callable[[], bytes | Iterator[bytes]] | None = None,
        headers: dict[str, str] | None = None,
        repeatable: bool = True,
        read: bool = False,
    ) -> Iterator[httpx.Response]:
        # One key for every try, so that a repeat makes nothing new.
        headers = ({"Idempotency-Key": uuid.uuid4().hex} if method == "POST" else {}) | (headers or {})
        params = {name: value for name, value in (query or {}).items() if value is not None}
        retries = Retries(self.retry_seconds, repeatable=repeatable)
        while True:
            request = self._http.build_request(
                method,
                path,
                params=params,
                headers=headers,
                json=body and _plain(body),
                content=content() if content else None,
            )
            try:
                response = self._http.send(request, stream=not read)
                if response.is_success:
                    break
                response.read()
                pause = retries.pause_after(errors.from_response(response), response)
            except httpx.TransportError as failure:
                pause = retries.pause_after(self.lost(failure))
            sleep(pause)
        try:
            yield response
        except httpx.TransportError as failure:
            raise self.lost(failure) from failure
        finally:
            response.close()

    def call(self, method: str, path: str, **options: Any) -> Any:
        with self.stream(method, path, read=True, **options) as response:
            if not response.content:
                return None
            if not response.headers.get("Content-Type", "").startswith("application/json"):
                raise errors.from_response(response)
            return response.json()

    def items(self, path: str, /, **query: Any) -> list[Json]:
        found: list[Json] = []
        while True:
            page = self.call("GET", path, query=query | {"limit": 500})
            found += page["items"]
            if not page["next"]:
                return found
            query["cursor"] = page["next"]

    def save(
        self, path: str, query: Json, target: Path, progress: Progress | None, sha256: str | None = None
    ) -> None:
        """The target is replaced only by a whole download."""
        draft, retries = target.with_name(f".stockade-{uuid.uuid4().hex}"), Retries(self.retry_seconds)
        try:
            while True:
                try:
                    with self.stream("GET", path, query=query) as response:
                        digest = _store(response, draft, progress)
                    break
                except errors.Unavailable as error:
                    if error.code != "interrupted":
                        raise
                    sleep(retries.pause_after(error))
            if sha256 not in (None, digest):
                raise errors.StockadeError("wrong_digest", "The bytes are not the ones that were approved.")
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
