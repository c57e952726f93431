"""What one connection from a sandbox is being used for, and whether a lease still allows that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from runtimes.base.hosts import Destination
from runtimes.gateway.certificates import Authority
from runtimes.gateway.known_secrets import KnownSecrets
from runtimes.protocol.leases import Denied, Lease, Secret, origin_of


class SessionPolicy(Protocol):
    """The node's side of one session's gateway."""

    authority: Authority
    known_secrets: KnownSecrets

    def lease(self) -> Lease:
        """The lease in force. Raises Denied if there is none, or the session has used up its bytes."""

    async def await_lease(self, condition: Callable[[], bool], seconds: float) -> None: ...

    def on_denied(self, to: Destination, denial: Denied) -> None: ...

    def on_used(self, secret: Secret, to: Destination, method: str, path: str) -> None: ...


@dataclass
class Route:
    to: Destination | None = None
    tls: bool = False
    public: bool = True
    # The gateway passes its bytes on unread.
    tunnelled: bool = False
    secret_ids: set[str] = field(default_factory=set)

    def allowed_by(self, lease: Lease) -> bool:
        if self.to is None:
            return True
        try:
            private = lease.admit(self.to)
        except Denied:
            return False
        origin = origin_of(self.to, tls=self.tls)
        here = {secret.id for secret in lease.secrets if origin in secret.origins}
        # A tunnel from before a credential was added would go on sending its placeholder unswapped.
        outdated = self.tunnelled and (here or lease.mirrors_at(self.to, tls=self.tls))
        return (self.public or private) and self.secret_ids <= here and not outdated

    def require_protected(self, secrets: list[Secret]) -> None:
        """Checked on the address that was connected to, since a name that was private can become public."""
        if secrets and self.public and not self.tls:
            detail = f"The credential {secrets[0].name} is not sent to a public address without TLS."
            raise Denied("plain_http", f"{detail} Remove http:// from its hosts, and use https.")
