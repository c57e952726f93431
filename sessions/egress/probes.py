"""Testing a credential, with one request or by fetching a token. Nothing that a server says is repeated."""

import math
import re
from dataclasses import dataclass, replace
from datetime import timedelta
from uuid import uuid4

from django.db import transaction
from django.utils import timezone

from runtimes.base.hosts import covers, in_url
from runtimes.gateway import probe as gateway
from runtimes.protocol.leases import Denied, Lease
from sessions.core import access, audit, locks, slots
from sessions.core.actors import Actor
from sessions.core.errors import Forbidden, Invalid, TooMany
from sessions.egress import egress_rules, leases, renewal
from sessions.egress.credential_fields import place_of
from sessions.egress.kinds import kind_of, tokens
from sessions.egress.presets import PRESETS, Probe
from sessions.models import Credential

TESTS_PER_MINUTE = 20
MAX_PATH_LENGTH = 2000

_MINUTE = timedelta(minutes=1)
# The gateway would drop these, or the request would not be the one that was described.
_NOT_FOR_SECRETS = re.compile(r"host|connection|upgrade|te|content-length|transfer-encoding|proxy-.*", re.I)
_ADVICE = {
    401: "The secret may be wrong or expired.",
    403: "The secret may be wrong, or lack a permission.",
    404: "Check the path.",
    429: "The service is limiting requests.",
}


@dataclass(frozen=True)
class Outcome:
    works: bool
    detail: str
    # The server's, if it answered the request.
    status: int | None = None
    # The gateway's, if it refused the request.
    reason: str | None = None


def may_test(actor: Actor, credential: Credential) -> bool:
    """Those who could give it to a session."""
    return credential.shared or credential.owner == actor.user


def require_may_test(actor: Actor, credential: Credential) -> None:
    if not may_test(actor, credential):
        raise Forbidden("owner_required", "Only its owner may test a credential that is not shared.")


def has_own_test(credential: Credential) -> bool:
    return kind_of(credential).is_renewed(credential) or _own_probe(credential) is not None


def _has_host(credential: Credential, host: str) -> bool:
    return any(covers(each, host) for each in credential.hosts)


def _own_probe(credential: Credential) -> Probe | None:
    """Its preset's, or that of a preset with the same host. It never leaves the credential's own hosts."""
    for preset in PRESETS.values():
        if preset.probe and preset.kind == credential.kind and _has_host(credential, preset.probe.host):
            return preset.probe
    # The same service on a host of the user's own. An S3 store need not have AWS's other services.
    chosen = PRESETS.get(credential.preset)
    if chosen and chosen.probe and chosen.probe.host in chosen.defaults["hosts"]:
        return replace(chosen.probe, host=credential.hosts[0])
    return None


def _given_probe(credential: Credential, host: str, path: str, header: str) -> Probe:
    host = host or credential.hosts[0]
    try:
        place_of(host)
    except ValueError as error:
        raise Invalid("host", str(error)) from None
    if "*" in host or not _has_host(credential, host):
        raise Invalid("host", f"Name one host of the credential's: {', '.join(credential.hosts)}.")
    if len(path) > MAX_PATH_LENGTH or not re.fullmatch('/[!"$-~]*', path):
        raise Invalid(
            "path", f"It must start with /, and have at most {MAX_PATH_LENGTH} ASCII characters and no space."
        )
    if not re.fullmatch("[A-Za-z0-9_-]{0,100}", header) or _NOT_FOR_SECRETS.fullmatch(header):
        raise Invalid("header", "It must be the name of the header that takes the secret, such as X-Api-Key.")
    if header:
        return Probe(host, path, headers={header: "Bearer {}" if header.lower() == "authorization" else "{}"})
    if f"${credential.env}" in path:
        return Probe(host, path, headers={})
    own = _own_probe(credential)
    return Probe(host, path, headers=own.headers) if own else Probe(host, path)


def run_test(
    credential: Credential, *, actor: Actor, host: str = "", path: str = "", header: str = ""
) -> Outcome:
    """With a path it sends a GET. Otherwise it sends its preset's request, or only fetches a token."""
    require_may_test(actor, credential)
    if not path and (host or header or not has_own_test(credential)):
        raise Invalid("path", "Give a path that needs the credential, and that is harmless to GET.")
    probe = _given_probe(credential, host, path, header) if path else _own_probe(credential)
    named = {"credential": credential.name, "owner": credential.owner.name}
    request = {"host": probe.host, "method": probe.method, "path": _shown(probe)} if probe else {}
    with transaction.atomic():
        _require_within_rate(credential, actor)
        audit.record("credential_test_started", credential.tenant, actor=actor, **named, **request)
    outcome = _outcome(credential, probe)
    result = {
        name: value for name in ("works", "status", "reason") if (value := vars(outcome)[name]) is not None
    }
    audit.record("credential_tested", credential.tenant, actor=actor, **named, **result)
    return outcome


def _shown(probe: Probe) -> str:
    return probe.path.partition("?")[0]


def _require_within_rate(credential: Credential, actor: Actor) -> None:
    since = timezone.now() - _MINUTE
    recent = access.lock_tenant(credential.tenant).events.filter(
        kind="credential_test_started", at__gt=since, actor=actor.name
    )
    for blocking in recent.order_by("-at")[TESTS_PER_MINUTE - 1 : TESTS_PER_MINUTE]:
        seconds = math.ceil((blocking.at - since).total_seconds())
        detail = f"You may run {TESTS_PER_MINUTE} tests a minute. Try again in {seconds} s."
        raise TooMany("rate_limited", detail, retry_after_seconds=seconds)


def _outcome(credential: Credential, probe: Probe | None) -> Outcome:
    if kind_of(credential).is_renewed(credential):
        credential = _with_new_token(credential)
        if credential.renewal_error:
            return Outcome(False, credential.renewal_error, reason="renewal_failing")
    return _send(credential, probe) if probe else Outcome(True, "The service issued a new token.")


def _with_new_token(credential: Credential) -> Credential:
    """A stored token would still work for a while after its key was revoked."""
    row = Credential.objects.filter(pk=credential.pk)
    row.update(renew_at=timezone.now())
    renewal.renew_if_due(row.first() or credential)
    # The worker may have claimed the renewal first.
    while row.filter(renewing_until__gt=timezone.now()).exists():
        slots.pause(0.05)
    if (current := row.first()) is None:
        raise access.not_found("credential")
    return current


def _send(credential: Credential, probe: Probe) -> Outcome:
    to, tls = place_of(probe.host)
    placeholder = f"stockade_{uuid4().hex}"
    with locks.snapshot():
        # Read again, or a secret that was replaced along with its hosts could go to the old ones.
        if (current := Credential.objects.filter(pk=credential.pk).first()) is None:
            raise access.not_found("credential")
        secrets = [leases.secret_of(current, placeholder)]
        lease = Lease(0, 0, math.inf, rules=egress_rules.in_force(current.tenant), secrets=secrets)
    authority = in_url(to.host) if to.port == (443 if tls else 80) else str(to)
    url = f"{'https' if tls else 'http'}://{authority}{probe.path.replace(f'${credential.env}', placeholder)}"
    headers = {"Host": authority, "User-Agent": "Stockade"}
    headers |= {"Content-Length": "0"} if probe.method == "POST" else {}
    carriers = kind_of(current).probe_headers(current, to.host) if probe.headers is None else probe.headers
    headers |= {name: value.replace("{}", placeholder) for name, value in carriers.items()}
    try:
        answer = gateway.send(lease, probe.method, url, headers, read_body=bool(probe.success_field))
    except Denied as denial:
        return Outcome(False, str(denial).replace(placeholder, f"${credential.env}"), reason=denial.reason)
    detail = f"{probe.method} {authority}{_shown(probe)} answered {answer.status}"
    if not answer.carried_secret:
        return Outcome(False, f"{detail}, but the secret is not swapped in where it was put.", answer.status)
    if not 200 <= answer.status < 300:
        return Outcome(False, f"{detail}. {_ADVICE.get(answer.status, '')}".strip(), answer.status)
    if probe.success_field and tokens.json_object(answer.body).get(probe.success_field) is not True:
        return Outcome(False, f"{detail}, with an error. {_ADVICE[401]}", answer.status)
    return Outcome(True, f"{detail}.", answer.status)
