"""A lease: what one session may reach and with which secrets, until a set time. It is kept in memory only."""

import time
from dataclasses import dataclass, field
from uuid import UUID

from runtimes.base.hosts import Destination, covers
from runtimes.base.mirror_urls import Mirror
from runtimes.protocol.messages import Request

DEFAULT_PORTS = (80, 443)


class Denied(Exception):
    """The gateway will not carry this. The message tells the sandbox's user why, and what would help."""

    def __init__(self, reason: str, detail: str, *, status: int = 403) -> None:
        super().__init__(detail)
        self.reason, self.status = reason, status


@dataclass(frozen=True)
class Rule:
    host: str
    port: int | None
    private: bool

    def allows(self, to: Destination) -> bool:
        return covers(self.host, to.host) and (
            to.port == self.port if self.port else to.port in DEFAULT_PORTS
        )


@dataclass(frozen=True)
class Secret:
    id: str
    name: str
    placeholder: str
    # Each is `https://host:port` or, where its owner asked for that, `http://host:port`.
    origins: list[str]
    # None while a token is being fetched, or cannot be.
    value: str | None = field(repr=False)
    good_until: float | None = None
    error: str = ""
    # Where in a request the placeholder is replaced: `header`, `query` and `path`.
    swap_in: list[str] = field(default_factory=lambda: ["header"])
    # The requests that may carry it. Empty means any.
    methods: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)

    @property
    def usable(self) -> bool:
        return self.value is not None and (self.good_until is None or time.time() < self.good_until)


def origin_of(to: Destination, *, tls: bool) -> str:
    return f"{'https' if tls else 'http'}://{to}"


@dataclass(frozen=True)
class Lease:
    generation: int
    revision: int
    expires_at: float
    # False withdraws an earlier lease before its time.
    admitted: bool = True
    rules: list[Rule] = field(default_factory=list)
    # The session's own, narrower list of hosts, if it has one.
    only_hosts: list[str] | None = None
    secrets: list[Secret] = field(default_factory=list)
    # The placeholders and tool settings that new programs get.
    env: dict[str, str] = field(default_factory=dict)
    # Images and runtime builds that may not run.
    revoked_digests: list[str] = field(default_factory=list)
    # Whose share of the CPU it uses, and that tenant's `weight`.
    tenant: str = ""
    tenant_weight: float = 1
    # The package mirrors that have secrets in their URLs.
    mirrors: list[Mirror] = field(default_factory=list)
    # Its owner's identity for git. As variables, it would override the user's own settings.
    git_config: str = ""

    def admit(self, to: Destination) -> bool:
        """Whether the destination may have a non-public address. Raises Denied if it is not allowed."""
        rules = [rule for rule in self.rules if rule.allows(to)]
        if not rules:
            raise Denied("no_rule", f"No rule allows {to}. A manager can allow it on the Network page.")
        if self.only_hosts is not None and not any(covers(host, to.host) for host in self.only_hosts):
            raise Denied("not_in_session", f"{to.host} is not in this session's own egress list.")
        return any(rule.private for rule in rules)

    def secrets_for(self, to: Destination, *, tls: bool) -> list[Secret]:
        return [secret for secret in self.secrets if origin_of(to, tls=tls) in secret.origins]

    def mirrors_at(self, to: Destination, *, tls: bool) -> list[Mirror]:
        return [mirror for mirror in self.mirrors if (mirror.destination, mirror.tls) == (to, tls)]


class GrantLeases(Request[None]):
    """`run` is the node's, as learnt before the leases were read from the database."""

    run: str
    leases: dict[UUID, Lease]
