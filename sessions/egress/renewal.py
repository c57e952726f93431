"""Renewing credentials' tokens, ahead of their expiry and one at a time for each."""

import logging
import math
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

from django.db import connection, transaction
from django.db.models import F, Q, QuerySet
from django.utils import timezone

from runtimes.gateway import fetch
from sessions.core import audit, locks, vault
from sessions.core.actors import SYSTEM
from sessions.egress import grants, leases
from sessions.egress.kinds import kind_of
from sessions.egress.kinds.tokens import RenewalFailed, Token
from sessions.models import Credential, Session

# Two requests, and time to store the answer.
CLAIM = timedelta(seconds=2 * fetch.SECONDS + 10)
MAX_EARLY_SECONDS = 600
# A token is not sent in the last part of its life, or it could expire on the way.
MARGIN_SHARE, MAX_MARGIN_SECONDS = 0.2, 30
MAX_BACK_OFF_SECONDS = 300
MAX_AT_ONCE_PER_TENANT = 4
# A refresh token expires when it is not used.
KEEP_ALIVE_SECONDS = 6 * 3600
# With the back-off, these take about four minutes and about a day.
MAX_TRIES_IF_REFUSED, MAX_TRIES = 9, 300
# After that it is still tried now and then, or a fault that has passed would need a person to end it.
STOPPED_PAUSE_SECONDS = 3600

log = logging.getLogger(__name__)
# Not Celery's own few threads, which one tenant's slow token server could fill.
_renewers = ThreadPoolExecutor(64, thread_name_prefix="renewal")


def _due() -> QuerySet[Credential]:
    now = timezone.now()
    unclaimed = Q(renewing_until=None) | Q(renewing_until__lt=now)
    return Credential.objects.filter(unclaimed, renew_at__lte=now, tenant__active=True)


def _claim(credential: Credential) -> bool:
    return bool(_due().filter(pk=credential.pk).update(renewing_until=timezone.now() + CLAIM))


def start_due_renewals() -> None:
    """For sessions that are awake or queued. For the others, only to keep a refresh token alive."""
    awake = Q(grants__session__state__in=(*leases.LEASED_STATES, Session.State.QUEUED))
    kept_alive = Q(grants__session__state__in=Session.UNENDED, keep_alive_at__lte=timezone.now())
    still_granted = Q(shared=True) | Q(grants__session__owner=F("owner"))
    in_use = _due().filter(awake | kept_alive, still_granted).distinct()
    under_way = Counter(
        Credential.objects.filter(renewing_until__gte=timezone.now()).values_list("tenant_id", flat=True)
    )
    for credential in in_use.order_by("renew_at"):
        if under_way[credential.tenant_id] < MAX_AT_ONCE_PER_TENANT and _claim(credential):
            under_way[credential.tenant_id] += 1
            _renewers.submit(_renew_in_thread, credential)


def start_if_due(credential: Credential) -> None:
    """For a use outside any session. It does not wait."""
    if credential.renew_at and credential.renew_at <= timezone.now() and _claim(credential):
        _renewers.submit(_renew_in_thread, credential)


def _renew_in_thread(credential: Credential) -> None:
    try:
        _renew(credential)
    except Exception:
        log.exception("The renewal of credential %s failed", credential.pk)
    finally:
        connection.close()


def renew_if_due(credential: Credential) -> Credential:
    """The credential with the outcome, even if the worker was first to claim the renewal."""
    if not credential.renew_at:
        return credential
    row = Credential.objects.filter(pk=credential.pk)
    unchanged = row.filter(renew_at=credential.renew_at, renew_at__lte=timezone.now(), tenant__active=True)
    while unchanged.exists():
        if _claim(credential):
            _renew(credential)
            break
        time.sleep(0.05)
    return row.first() or credential


def retry(credential: Credential) -> Credential:
    """If its renewal is failing, try now, whatever the back-off."""
    if credential.renewal_failures:
        credential.renew_at = timezone.now()
        Credential.objects.filter(pk=credential.pk).update(renew_at=credential.renew_at)
    return renew_if_due(credential)


def renew_before_waking(session: Session) -> None:
    """A failure does not stop the wake. It shows on the credential, and to requests that need it."""
    if not grants.has_any(session):
        return
    expired = Q(token_good_until=None) | Q(token_good_until__lte=timezone.now())
    needed = Credential.objects.filter(expired, grants__session=session, renew_at__isnull=False)
    if claimed := [credential for credential in needed if _claim(credential)]:
        list(_renewers.map(_renew_in_thread, claimed))
    while needed and needed.filter(renewing_until__gt=timezone.now()).exists():
        time.sleep(0.05)


def _renew(claimed: Credential) -> None:
    began, row = timezone.now(), Credential.objects.filter(pk=claimed.pk)
    outcome: Token | RenewalFailed
    try:
        # Read again, now that the claim is ours: the renewal before may have rotated the refresh token.
        with locks.snapshot():
            if (credential := row.select_related("tenant").first()) is None:
                return
            secrets = vault.unseal(credential)
        outcome = kind_of(credential).request_token(credential, secrets)
    except RenewalFailed as failure:
        outcome = failure
    except vault.Unreadable as refusal:
        outcome = RenewalFailed(str(refusal))
    assert credential
    with transaction.atomic():
        locks.hold(locks.tenant(credential.tenant_id, shared=True))
        row.update(renewing_until=None)
        if (current := row.first()) is None:
            return
        if isinstance(outcome, RenewalFailed):
            if current.version == credential.version:
                _store_failure(current, outcome)
        elif current.version == credential.version:
            _store_token(current, secrets | outcome.secrets, began, outcome)
        else:
            _keep_rotated_token(current, credential, secrets, outcome)
        transaction.on_commit(lambda: leases.try_to_issue(tenant=credential.tenant_id))


def _store_token(credential: Credential, secrets: dict[str, str], began: datetime, token: Token) -> None:
    if credential.renewal_failures:
        _record("renewal_recovered", credential)
    lifetime = token.lifetime_seconds
    renew_at, keep_alive_at = began + timedelta(seconds=lifetime - min(lifetime / 2, MAX_EARLY_SECONDS)), None
    if "refresh_token" in secrets:
        unused = min((token.refresh_lifetime_seconds or math.inf) / 2, KEEP_ALIVE_SECONDS)
        keep_alive_at = began + timedelta(seconds=unused)
        renew_at = min(renew_at, keep_alive_at)
    Credential.objects.filter(pk=credential.pk).update(
        sealed=vault.seal(credential, secrets),
        token_good_until=began
        + timedelta(seconds=lifetime - min(lifetime * MARGIN_SHARE, MAX_MARGIN_SECONDS)),
        renew_at=renew_at,
        keep_alive_at=keep_alive_at,
        renewal_failures=0,
        renewal_error="",
        renewal_stopped_at=None,
    )


def _keep_rotated_token(
    current: Credential, asked_as: Credential, sent: dict[str, str], token: Token
) -> None:
    """It was edited meanwhile, so the access token is stale. But the old refresh token has been spent."""
    secrets, rotated = vault.unseal(current), token.secrets.get("refresh_token")
    if (
        rotated
        and current.options["token_url"] == asked_as.options["token_url"]
        and secrets.get("refresh_token") == sent.get("refresh_token")
    ):
        Credential.objects.filter(pk=current.pk).update(
            sealed=vault.seal(current, secrets | {"refresh_token": rotated})
        )


def _store_failure(credential: Credential, failure: RenewalFailed) -> None:
    now, tries, stopped_at = timezone.now(), credential.renewal_failures + 1, credential.renewal_stopped_at
    if tries == 1:
        _record("renewal_failed", credential, error=str(failure))
    if not stopped_at and (
        failure.final or tries >= (MAX_TRIES_IF_REFUSED if failure.refused else MAX_TRIES)
    ):
        stopped_at = now
        _record("renewal_stopped", credential, error=str(failure))
    pause = STOPPED_PAUSE_SECONDS if stopped_at else min(2 ** min(tries - 1, 16), MAX_BACK_OFF_SECONDS)
    Credential.objects.filter(pk=credential.pk).update(
        renew_at=now + timedelta(seconds=pause),
        keep_alive_at=None if failure.final else credential.keep_alive_at,
        renewal_failures=tries,
        renewal_error=str(failure),
        renewal_stopped_at=stopped_at,
    )


def _record(kind: str, credential: Credential, **detail: str) -> None:
    named = {"credential": credential.name, "owner": credential.owner.name}
    audit.record(kind, credential.tenant, actor=SYSTEM, **named, **detail)
