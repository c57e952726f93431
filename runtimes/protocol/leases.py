"""A lease: what one session may reach and with which secrets, until a set time. It is kept in memory only."""

import time
from dataclasses import dataclass, field
from uuid import UUID

from runtimes.base import aws_hosts
from runtimes.base.hosts import Destination, covers
from runtimes.base.mirror_urls import Mirror
from runtimes.base.request_rules import RequestLine, describe
from runtimes.protocol.events import RefusedRequest
from runtimes.protocol.messages import Request

DEFAULT_PORTS = (80, 443)
MAX_RECORDED_PATH = 500


class Denied(Exception):
    """The gateway will not carry this. The message tells the sandbox's user why, and what would help."""

    def __init__(
        self, reason: str, detail: str, *, status: int = 403, request: RefusedRequest | None = None
    ) -> None:
        super().__init__(detail)
        self.reason, self.status, self.request = reason, status, request
        # A media type and a body, for a client that would not show plain text.
        self.document: tuple[bytes, bytes] | None = None


def not_permitted(
    line: RequestLine, cause: str, *, rule: UUID | None = None, credential: str = "", ambiguous: bool = False
) -> Denied:
    method = line.method[:20]
    path = line.path if len(line.path) <= MAX_RECORDED_PATH else f"{line.path[: MAX_RECORDED_PATH - 1]}…"
    detail = f"{method} {path} is not permitted. {cause}"
    request = RefusedRequest(method, path, detail, rule, credential, ambiguous)
    return Denied("not_permitted", detail, request=request)


def _refused_for(ambiguity: str) -> str:
    return f" It refuses a request that has {ambiguity}." if ambiguity else ""


@dataclass(frozen=True)
class Rule:
    host: str
    port: int | None
    private: bool
    # Empty means any.
    methods: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    id: UUID | None = None
    preset: str = ""

    def __str__(self) -> str:
        if self.preset:
            return f"the {self.preset} preset, which allows downloads only"
        place = Destination(self.host, self.port) if self.port else self.host
        return f"the one for {place}, which allows {describe(self.methods, self.paths)}"

    @property
    def limited(self) -> bool:
        return bool(self.methods or self.paths)

    def permits(self, line: RequestLine) -> bool:
        return line.within(self.methods, self.paths)

    def allows(self, to: Destination) -> bool:
        return covers(self.host, to.host) and (
            to.port == self.port if self.port else to.port in DEFAULT_PORTS
        )


def outside(rules: list[Rule], line: RequestLine) -> Denied:
    """The denial of a request that none of its host's rules permits."""
    closest = max(rules, key=lambda rule: line.closeness(rule.methods, rule.paths))
    ambiguity = line.ambiguity(closest.paths)
    cause = f"The closest rule is {closest}.{_refused_for(ambiguity)}"
    return not_permitted(line, cause, rule=closest.id, ambiguous=bool(ambiguity))


@dataclass(frozen=True)
class OneRequest:
    """A denied request that a manager has allowed once."""

    id: UUID
    host: str
    port: int
    method: str
    path: str
    private: bool

    def matches(self, to: Destination, line: RequestLine) -> bool:
        return (to, line) == ((self.host, self.port), RequestLine(self.method, self.path))


@dataclass(frozen=True)
class AwsKeys:
    access_key_id: str
    secret_access_key: str = field(repr=False)
    session_token: str | None = field(default=None, repr=False)
    # For a request that names none.
    region: str = ""
    # Those that may give the sandbox a real key, as `service:Action`.
    allowed_calls: list[str] = field(default_factory=list)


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
    # With these it signs requests. Its `value` is then empty, so that no swap can send a key.
    aws: AwsKeys | None = None

    def is_for(self, to: Destination, *, tls: bool) -> bool:
        if tls and f"https://{aws_hosts.ALL}:{to.port}" in self.origins and aws_hosts.is_own_api(to.host):
            return True
        return origin_of(to, tls=tls) in self.origins

    @property
    def usable(self) -> bool:
        return self.value is not None and (self.good_until is None or time.time() < self.good_until)

    def require_permitted(self, line: RequestLine) -> None:
        if not line.within(self.methods, self.paths):
            ambiguity = line.ambiguity(self.paths)
            cause = f"The credential {self.name} allows {describe(self.methods, self.paths)}."
            raise not_permitted(
                line, cause + _refused_for(ambiguity), credential=self.name, ambiguous=bool(ambiguity)
            )


def origin_of(to: Destination, *, tls: bool) -> str:
    return f"{'https' if tls else 'http'}://{to}"


@dataclass(frozen=True)
class Lease:
    generation: int
    revision: int
    # By the node's clock.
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
    one_requests: list[OneRequest] = field(default_factory=list)

    def rules_at(self, to: Destination) -> list[Rule]:
        return [rule for rule in self.rules if rule.allows(to)]

    def admit(self, to: Destination) -> bool:
        """Whether any request may find a non-public address there. Raises Denied if none is allowed."""
        rules = self.rules_at(to)
        if not rules:
            raise Denied("no_rule", f"No rule allows {to}. A manager can allow it on the Network page.")
        if self.only_hosts is not None and not any(covers(host, to.host) for host in self.only_hosts):
            raise Denied("not_in_session", f"{to.host} is not in this session's own egress list.")
        return any(rule.private for rule in rules)

    def limits_requests(self, to: Destination) -> bool:
        """False if one rule allows all that the others do, so that requests need not be read."""
        rules = self.rules_at(to)
        unlimited = [rule for rule in rules if not rule.limited]
        if not unlimited:
            return bool(rules)
        return any(rule.private for rule in rules) and not any(rule.private for rule in unlimited)

    def admit_request(self, to: Destination, line: RequestLine) -> bool:
        """As `admit`, for one request. Only a rule that permits it can give it a non-public address."""
        private = self.admit(to)
        if not self.limits_requests(to):
            return private
        rules = self.rules_at(to)
        if not (permitting := [rule for rule in rules if rule.permits(line)]):
            raise outside(rules, line)
        return any(rule.private for rule in permitting)

    def inspects(self, to: Destination) -> bool:
        """Whether the gateway must end its TLS, and read each request."""
        return bool(
            self.limits_requests(to) or self.secrets_for(to, tls=True) or self.mirrors_at(to, tls=True)
        )

    def secrets_for(self, to: Destination, *, tls: bool) -> list[Secret]:
        return [secret for secret in self.secrets if secret.is_for(to, tls=tls)]

    def mirrors_at(self, to: Destination, *, tls: bool) -> list[Mirror]:
        return [mirror for mirror in self.mirrors if (mirror.destination, mirror.tls) == (to, tls)]


class GrantLeases(Request[None]):
    """`run` is the node's, as learnt before the leases were read from the database."""

    run: str
    leases: dict[UUID, Lease]
    # The end of the node's own lease, if it has one. None of these outlasts it.
    until: float = 0
    # With these, every session that the database has running on the node has been named.
    complete: bool = False
