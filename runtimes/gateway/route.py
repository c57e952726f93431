"""What one connection from a sandbox is being used for, and whether a lease still allows that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol
from uuid import UUID

from runtimes.base.hosts import Destination
from runtimes.base.request_rules import RequestLine
from runtimes.gateway.certificates import Authority
from runtimes.gateway.known_secrets import KnownSecrets
from runtimes.gateway.stream_budget import StreamBudget
from runtimes.protocol.leases import Denied, Lease, Secret


class SessionPolicy(Protocol):
    """The node's side of one session's gateway."""

    authority: Authority
    known_secrets: KnownSecrets
    stream_budget: StreamBudget
    # The ids of the lease's `one_requests` that have been made.
    spent: set[UUID]

    def lease(self) -> Lease:
        """The lease in force. Raises Denied if there is none, or the session has used up its bytes."""

    async def await_lease(self, condition: Callable[[], bool], seconds: float) -> None: ...

    def on_denied(self, to: Destination, denial: Denied) -> None: ...

    def spend(self, allowance: UUID) -> None: ...

    def on_used(self, secret: Secret, to: Destination, method: str, path: str) -> None: ...


@dataclass
class Route:
    to: Destination | None = None
    tls: bool = False
    public: bool = True
    # The gateway passes its bytes on unread.
    tunnelled: bool = False
    # The host's own proxy reads each request.
    proxied: bool = False
    secret_ids: set[str] = field(default_factory=set)
    # The latest request and the secrets that it carries, so that narrower limits end a long response too.
    request: tuple[RequestLine, set[str]] | None = None
    # Each HTTP/2 stream has a route of its own, here under the function that ends it.
    streams: dict[Callable[[], None], "Route"] = field(default_factory=dict)

    def end_streams_outside(self, lease: Lease) -> None:
        for end, route in self.streams.items():
            if not route.allowed_by(lease):
                end()

    def allowed_by(self, lease: Lease) -> bool:
        if self.to is None:
            return True
        try:
            private = lease.admit(self.to)
            if self.request:
                line, carried = self.request
                private = lease.admit_request(self.to, line)
                for secret in lease.secrets:
                    if secret.id in carried:
                        secret.require_permitted(line)
        except Denied:
            return False
        here = {secret.id for secret in lease.secrets_for(self.to, tls=self.tls)}
        # An older tunnel would go on past a narrowed rule, or send a new credential's placeholder unswapped.
        outdated = self.tunnelled and lease.inspects(self.to)
        return (self.public or private) and self.secret_ids <= here and not outdated

    def require_protected(self, secrets: list[Secret]) -> None:
        """Checked on the address that was connected to, since a name that was private can become public."""
        if secrets and self.public and not self.tls:
            detail = f"The credential {secrets[0].name} is not sent to a public address without TLS."
            raise Denied("plain_http", f"{detail} Remove http:// from its hosts, and use https.")
