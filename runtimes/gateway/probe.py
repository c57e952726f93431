"""Sends one request through the gateway as a sandbox would, so that it meets every check that theirs do."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from uuid import UUID

import h11

from runtimes.base.hosts import Destination
from runtimes.gateway import proxy
from runtimes.gateway.certificates import Authority
from runtimes.gateway.http_connection import HttpConnection
from runtimes.gateway.known_secrets import KnownSecrets
from runtimes.gateway.pipes import Pipe, SocketPipe
from runtimes.gateway.route import Route
from runtimes.gateway.stream_budget import StreamBudget
from runtimes.protocol.leases import Denied, Lease, Secret

SECONDS = 10
MAX_BODY_BYTES = 64 * 1024


@dataclass
class Answer:
    status: int = 0
    # Its start, with secrets taken out as for a sandbox.
    body: bytes = field(default=b"", repr=False)
    carried_secret: bool = False
    denial: Denied | None = None


class _Policy:
    # Never set: the request names an https URL in place of a CONNECT, so the client's side has no TLS.
    authority: Authority

    def __init__(self, lease: Lease, answer: Answer) -> None:
        self._lease, self._answer = lease, answer
        self.known_secrets = KnownSecrets()
        self.stream_budget = StreamBudget()
        self.spent: set[UUID] = set()

    def lease(self) -> Lease:
        return self._lease

    async def await_lease(self, condition: Callable[[], bool], seconds: float) -> None:
        """No other lease will come."""

    def on_denied(self, to: Destination, denial: Denied) -> None:
        self._answer.denial = denial

    def spend(self, allowance: UUID) -> None:
        self.spent.add(allowance)

    def on_used(self, secret: Secret, to: Destination, method: str, path: str) -> None:
        self._answer.carried_secret = True


def send(lease: Lease, method: str, url: str, headers: dict[str, str], *, read_body: bool) -> Answer:
    """It follows no redirect. Raises Denied if the gateway refuses it, or no answer comes."""
    answer = Answer()
    request = h11.Request(method=method, target=url, headers=list(headers.items()))
    with suppress(OSError, h11.ProtocolError):
        asyncio.run(asyncio.wait_for(_exchange(request, _Policy(lease, answer), answer, read_body), SECONDS))
    if answer.denial or not answer.status:
        raise answer.denial or Denied("unreachable", f"{headers['Host']} gave no answer.")
    return answer


async def _exchange(request: h11.Request, policy: _Policy, answer: Answer, read_body: bool) -> None:
    near, far = [SocketPipe(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]
    gateway = asyncio.create_task(_serve(far, policy))
    try:
        client = HttpConnection(near, h11.CLIENT)
        await client.send(request)
        await client.send(h11.EndOfMessage())
        while not isinstance(head := await client.next_event(), h11.Response):
            if not isinstance(head, h11.InformationalResponse):
                return
        while read_body and len(answer.body) < MAX_BODY_BYTES:
            if not isinstance(piece := await client.next_event(), h11.Data):
                break
            answer.body += piece.data
        # The gateway's own 502 is not the server's answer.
        if b"stockade-denied" not in dict(head.headers):
            answer.status = head.status_code
    finally:
        near.close()
        gateway.cancel()
        await asyncio.gather(gateway, return_exceptions=True)


async def _serve(pipe: Pipe, policy: _Policy) -> None:
    try:
        await proxy.serve(pipe, policy, Route())
    finally:
        pipe.close()
