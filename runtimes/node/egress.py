"""One session's use of the gateway: its connections, its allowance of bytes, and what is reported of it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol
from uuid import UUID

import h11

from runtimes.base.hosts import Destination
from runtimes.base.node_settings import NodeSettings
from runtimes.base.sizes import MIB
from runtimes.base.waiting import Changes, first_of, in_background
from runtimes.channel.flow import CONNECTION_WINDOW_BYTES, MAX_CONNECTIONS
from runtimes.drivers.streams import Stream, Transfer, guest_text
from runtimes.gateway import proxy
from runtimes.gateway.certificates import Authority
from runtimes.gateway.known_secrets import KnownSecrets
from runtimes.gateway.route import Route
from runtimes.gateway.stream_budget import StreamBudget
from runtimes.node.batching import Batcher
from runtimes.node.commands import Commands
from runtimes.protocol.errors import NodeError
from runtimes.protocol.events import AllowanceUsed, CredentialUsed, EgressDenied, Event
from runtimes.protocol.leases import Denied, Lease, Secret

# For the client to read the end of its answer and close.
LINGER_SECONDS = 30
# A suspension gives requests under way this long to finish.
DRAIN_SECONDS = 2.0


class GuestPipe(Transfer):
    """A connection that a program in the sandbox made to its proxy."""

    window = CONNECTION_WINDOW_BYTES

    def __init__(self, on_bytes: Callable[[int], None]) -> None:
        super().__init__()
        self._on_bytes = on_bytes
        self.route = Route()

    async def read(self) -> bytes:
        try:
            data = await super().read()
        except NodeError as error:
            raise ConnectionError(error.detail) from None
        self._on_bytes(len(data))
        return data

    async def write(self, data: bytes, seconds: float | None = None) -> None:
        self._on_bytes(len(data))
        try:
            for start in range(0, len(data), self.window // 4):
                await super().write(data[start : start + self.window // 4], None)
        except NodeError as error:
            raise ConnectionError(error.detail) from None

    async def write_eof(self) -> None:
        self.end_input()

    def close(self) -> None:
        self.release()


class Owner(Protocol):
    """What `Egress` needs of its session."""

    settings: NodeSettings

    @property
    def lease(self) -> Lease | None: ...

    @property
    def commands(self) -> Commands: ...

    def touch(self, reason: str | None = None) -> None: ...

    def report(self, event: Event) -> None: ...


class Egress:
    def __init__(self, session: Owner, authority: Authority) -> None:
        self._session, self.authority = session, authority
        self.known_secrets, self.stream_budget = KnownSecrets(), StreamBudget()
        # Leases go on listing an allowance until the report of its use has been read.
        self.spent: set[UUID] = set()
        self._pipes: set[GuestPipe] = set()
        self._changes = Changes()
        self._bytes_an_hour = session.settings.egress_mb_per_hour * MIB
        self._bytes_left, self._counted_at = float(self._bytes_an_hour), time.monotonic()
        self._denials, self._uses = Batcher(session.report), Batcher(session.report)

    def accept(self) -> Stream | None:
        if len(self._pipes) >= MAX_CONNECTIONS:
            return None
        pipe = GuestPipe(lambda count: self._count(pipe, count))
        self._pipes.add(pipe)
        self._count(pipe, 0)
        in_background(self._serve(pipe))
        return pipe

    async def _serve(self, pipe: GuestPipe) -> None:
        async def serve() -> None:
            await proxy.serve(pipe, self, pipe.route)
            pipe.end_input()
            async with asyncio.timeout(LINGER_SECONDS):
                while await pipe.read():
                    pass
                await pipe.result()

        async def until_closed() -> None:
            await pipe.changes.until(lambda: not pipe.attached)

        try:
            with suppress(OSError, NodeError, Denied, h11.ProtocolError):
                await first_of(serve(), until_closed())
        finally:
            pipe.release()
            self._pipes.discard(pipe)
            self._changes.notify()

    def enforce_lease(self) -> None:
        """The lease has changed or run out. Close what it no longer allows."""
        if lease := self._session.lease:
            self.known_secrets.keep_only(lease.secrets)
        for pipe in self._pipes:
            if lease is None or not pipe.route.allowed_by(lease):
                pipe.release()
            else:
                pipe.route.end_streams_outside(lease)
        self._changes.notify()

    async def drain(self) -> None:
        """Connections that have long been silent are only being kept alive, and are not waited for."""
        if time.monotonic() - self._counted_at < DRAIN_SECONDS:
            await self._changes.until(lambda: not self._pipes, DRAIN_SECONDS)

    def flush_reports(self) -> None:
        self._denials.flush()
        self._uses.flush()

    def _count(self, pipe: GuestPipe, count: int) -> None:
        now, had_some = time.monotonic(), self._bytes_left > 0
        earned = (now - self._counted_at) * self._bytes_an_hour / 3600
        self._bytes_left, self._counted_at = min(self._bytes_an_hour, self._bytes_left + earned), now
        # Only what really goes somewhere counts, or a loop of refused requests would keep a session awake.
        if pipe.route.to is None or not count:
            return
        self._session.touch("network")
        self._bytes_left -= count
        if self._bytes_left <= 0:
            if had_some:
                self.on_denied(pipe.route.to, self._out_of_bytes())
            pipe.release()

    def _out_of_bytes(self) -> Denied:
        limit = self._session.settings.egress_mb_per_hour
        return Denied(
            "byte_limit", f"The session has used up its {limit:.0f} MB an hour. Wait a while.", status=429
        )

    def lease(self) -> Lease:
        if (lease := self._session.lease) is None:
            raise Denied("no_lease", "The session is not authorised to use the network just now.", status=503)
        if self._bytes_left <= 0:
            raise self._out_of_bytes()
        return lease

    async def await_lease(self, condition: Callable[[], bool], seconds: float) -> None:
        await self._changes.until(condition, seconds)

    def on_denied(self, to: Destination, denial: Denied) -> None:
        self._denials.add(EgressDenied(to.host, to.port, denial.reason, request=denial.request))
        if denial.status != 502:
            for command in self._session.commands.running.values():
                command.note_denial(to.host)

    def spend(self, allowance: UUID) -> None:
        self.spent.add(allowance)
        self._session.report(AllowanceUsed(allowance))

    def on_used(self, secret: Secret, to: Destination, method: str, path: str) -> None:
        self._uses.add(CredentialUsed(secret.name, secret.id, str(to), method[:20], guest_text(path, 200)))
