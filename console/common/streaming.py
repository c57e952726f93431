"""Responses that stream from the node, and stop if the caller loses access."""

import asyncio
import posixpath
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Generic

from django.http import HttpRequest, StreamingHttpResponse
from django.utils.http import content_disposition_header

from console.common import revocation
from runtimes.base import file_names
from runtimes.protocol.client import Call, Download
from runtimes.protocol.errors import NodeError, node_unavailable
from runtimes.protocol.wire import Peer, Received, Sent
from runtimes.terminal.safe_text import label
from sessions.core import access
from sessions.core.access import Can
from sessions.core.actors import Actor
from sessions.core.errors import Refusal
from sessions.models import Session, Terminal
from sessions.nodes import node
from sessions.work import files, terminals

Check = Callable[[], object]


class StreamAborted(Exception):
    """A body cannot be finished. The connection is dropped, so that a part cannot pass for the whole."""


class Guarded(Generic[Sent, Received]):
    """A call whose `receive` raises a refusal once the node fails or the caller's access is gone."""

    def __init__(self, peer: Peer[Sent, Received], check: Check) -> None:
        self._peer = peer
        self._watching = asyncio.create_task(revocation.until_refused(check))
        self._watching.add_done_callback(lambda _: peer.close())

    async def receive(self) -> Received:
        try:
            self._require_access()
            return await self._peer.receive()
        except ConnectionError:
            self._require_access()
            raise node.refusal_for(node_unavailable()) from None
        except NodeError as error:
            raise node.refusal_for(error) from None

    async def send(self, message: Sent) -> None:
        """A failure shows in `receive`."""
        if not self._watching.done():
            with suppress(ConnectionError):
                await self._peer.send(message)

    def hang_up(self) -> None:
        """Have `receive` fail as if the node had gone."""
        self._peer.close()

    def close(self) -> None:
        if not self._watching.cancel():
            self._watching.exception()

    def _require_access(self) -> None:
        if self._watching.done():
            self._watching.result()


@asynccontextmanager
async def guarded(call: Call[Sent, Received], check: Check) -> AsyncIterator[Guarded[Sent, Received]]:
    relay = Guarded(await call.to_async(), check)
    try:
        yield relay
    finally:
        relay.close()


def still_allowed(request: HttpRequest, session: Session, need: Can, *, raw: bool = False) -> Check:
    return session_check(revocation.identify(request), session, need, raw=raw)


def session_check(identify: revocation.Identify, session: Session, need: Can, *, raw: bool = False) -> Check:
    def check() -> None:
        found = access.session_for(identify(), session.id, need=need)
        if raw:
            access.require_raw_exports(found)

    return check


async def _body(call: Download, check: Check, size: int | None) -> AsyncIterator[bytes]:
    sent = 0
    try:
        async with guarded(call, check) as relay:
            while isinstance(chunk := await relay.receive(), bytes):
                sent += len(chunk)
                # Bytes past the declared length would be read as the next response.
                if size and sent > size:
                    raise StreamAborted
                yield chunk
    except Refusal:
        raise StreamAborted from None
    if size and sent < size:
        raise StreamAborted


def attachment(
    call: Download,
    check: Check,
    name: str,
    *,
    size: int | None = None,
    media_type: str = "application/octet-stream",
) -> StreamingHttpResponse:
    response = StreamingHttpResponse(_body(call, check, size), content_type=media_type)
    response["Content-Disposition"] = str(content_disposition_header(True, label(name)))
    if size:
        response["Content-Length"] = size
    return response


def file_download(
    request: HttpRequest, session: Session, path: str, *, actor: Actor
) -> StreamingHttpResponse:
    size, call = files.read_file(session, path, actor=actor)
    check = still_allowed(request, session, Can.CONTROL, raw=True)
    return attachment(call, check, posixpath.basename(file_names.readable(path)), size=size)


def recording_download(request: HttpRequest, terminal: Terminal) -> StreamingHttpResponse:
    call, check = terminals.read_recording(terminal), still_allowed(request, terminal.session, Can.WATCH)
    return attachment(call, check, f"{terminal.id}.cast", media_type="application/x-asciicast")
