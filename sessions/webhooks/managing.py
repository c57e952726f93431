"""What a tenant's managers do with webhooks."""

import base64
import math
import secrets
from contextlib import suppress

from celery import current_app
from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone
from django.utils.crypto import salted_hmac
from kombu.exceptions import OperationalError

from runtimes.gateway import addresses, fetch
from sessions.core import access, audit, locks, rates, validation, vault
from sessions.core.actors import Actor
from sessions.core.errors import Forbidden, Invalid, TooMany
from sessions.core.idempotency import Once, without_key
from sessions.models import Delivery, Event, Member, Role, Tenant, Webhook
from sessions.webhooks import messages, outbox
from sessions.webhooks.kinds import KINDS

MAX_WEBHOOKS = 20
MAX_URL_LENGTH = 2000
TESTS_PER_MINUTE = 10

# Otherwise a person who has left would go on reading the tenant's events, at an address that they chose.
OWNER_MANAGES = Q(owner__is_active=True) & (
    Q(owner__is_superuser=True)
    | Q(Exists(Member.objects.filter(tenant=OuterRef("tenant"), user=OuterRef("owner"), role=Role.MANAGER)))
)


def webhooks_of(actor: Actor, tenant: Tenant) -> QuerySet[Webhook]:
    access.require_manager(actor, tenant)
    return Webhook.objects.filter(tenant=tenant).select_related("tenant", "owner")


def webhook_for(actor: Actor, webhook_id: str) -> Webhook:
    webhooks = Webhook.objects.filter(tenant__in=access.tenants_for(actor)).select_related("tenant", "owner")
    if (webhook := webhooks.filter(pk=access.parse_id(webhook_id, "webhook")).first()) is None:
        raise access.out_of_reach(actor, "webhook")
    access.require_manager(actor, webhook.tenant)
    return webhook


def delivery_for(webhook: Webhook, delivery_id: str) -> Delivery:
    """A delivery of a webhook that `webhook_for` returned."""
    if delivery := webhook.deliveries.filter(pk=access.parse_id(delivery_id, "delivery")).first():
        return delivery
    raise access.not_found("delivery")


def why_paused(webhook: Webhook) -> str | None:
    if not Webhook.objects.filter(OWNER_MANAGES, pk=webhook.pk).exists():
        return "owner_left"
    return "gone" if webhook.gone else None


def fingerprint(url: str) -> str:
    """Stands for the URL in an idempotency key's record, where a plain hash would let guesses be checked."""
    return salted_hmac("webhook url", url, algorithm="sha256").hexdigest()


def _host_of(url: str, *, private: bool) -> str:
    if len(url) > MAX_URL_LENGTH:
        raise Invalid("url", f"It may have at most {MAX_URL_LENGTH} characters.")
    try:
        to = fetch.destination_of(url, plain=private)
    except ValueError:
        # The cause may quote a part of the URL.
        raise Invalid(
            "url", "It must be an https URL in ASCII, with a valid host and no user name, spaces or fragment."
        ) from None
    if not private and not addresses.looks_public(to.host):
        raise Invalid(
            "url",
            f"{to.host} is a private or local address. Ask the operator to add the webhook with `private`.",
            code="private_address",
        )
    return str(to).removesuffix(":443")


def _record(kind: str, webhook: Webhook, actor: Actor, **detail: object) -> Event:
    return audit.record(
        kind, webhook.tenant, actor=actor, webhook=str(webhook.id), host=webhook.host, **detail
    )


def _wake_sender() -> None:
    """If the broker is away, the worker finds the first webhook within a minute by itself."""
    with suppress(OperationalError):
        current_app.send_task("sessions.tasks.wake_webhooks", expires=60)


@transaction.atomic
def create_webhook(
    tenant: Tenant,
    *,
    actor: Actor,
    url: str,
    kinds: list[str],
    format: str = Webhook.Format.STANDARD,
    name: str = "",
    private: bool = False,
    once: Once | None = None,
) -> tuple[Webhook, str | None]:
    """Return the webhook and its signing secret, which a repeated request does not get."""
    (once := once or without_key(actor)).hold(locks.tenant(tenant.pk))
    access.require_manager(actor, tenant)
    if private and not actor.is_operator:
        raise Forbidden("operator_required", "Only the operator may send a webhook to a private address.")
    if not kinds or not set(kinds) <= KINDS.keys():
        raise Invalid("kinds", f"Choose one or more of: {', '.join(KINDS)}.")
    if format not in Webhook.Format.values:
        raise Invalid("format", "Choose standard or slack.")
    assert actor.user
    webhook = Webhook(
        tenant=tenant,
        owner=actor.user,
        name=validation.name(name),
        host=_host_of(url := url.strip(), private=private),
        kinds=[kind for kind in KINDS if kind in kinds],
        format=format,
        private=private,
    )
    secret = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"

    def create() -> Webhook:
        if Webhook.objects.filter(tenant=tenant).count() >= MAX_WEBHOOKS:
            raise TooMany(
                "too_many_webhooks", f"A tenant may have at most {MAX_WEBHOOKS} webhooks. Delete one first."
            )
        webhook.sealed = vault.seal(webhook, {"url": url, "secret": secret})
        webhook.cursor = _record(
            "webhook_created", webhook, actor, kinds=webhook.kinds, format=format, private=private
        ).pk
        webhook.save()
        transaction.on_commit(_wake_sender, robust=True)
        return webhook

    made, is_new = once.make(Webhook, create)
    return made, secret if is_new else None


@transaction.atomic
def delete_webhook(webhook: Webhook, *, actor: Actor) -> None:
    locks.hold(locks.tenant(webhook.tenant_id))
    webhook = webhook_for(actor, str(webhook.id))
    _record("webhook_deleted", webhook, actor)
    webhook.delete()


@transaction.atomic
def resume_webhook(webhook: Webhook, *, actor: Actor) -> Webhook:
    """The actor becomes its owner, and what has waited is sent."""
    locks.hold(locks.tenant(webhook.tenant_id))
    webhook = webhook_for(actor, str(webhook.id))
    assert actor.user
    _record("webhook_resumed", webhook, actor, previous_owner=webhook.owner.name)
    webhook.owner, webhook.gone = actor.user, False
    webhook.save(update_fields=["owner", "gone"])
    return webhook


def send_test(webhook: Webhook, *, actor: Actor) -> Delivery:
    if wait := rates.spend(f"webhook test {webhook.id}", TESTS_PER_MINUTE):
        detail = f"A webhook may be tested {TESTS_PER_MINUTE} times a minute."
        raise TooMany("too_many_tests", detail, retry_after_seconds=math.ceil(wait))
    return _add_test(webhook, actor)


@transaction.atomic
def _add_test(webhook: Webhook, actor: Actor) -> Delivery:
    locks.hold(locks.tenant(webhook.tenant_id))
    webhook = webhook_for(actor, str(webhook.id))
    if not outbox.room_in(webhook):
        detail = f"{outbox.MAX_PENDING} messages are already waiting. Redeliver one of those instead."
        raise TooMany("too_many_deliveries", detail)
    event = _record("webhook_tested", webhook, actor)
    delivery = messages.delivery_for(webhook, event.kind, event)
    assert delivery
    delivery.save(force_insert=True)
    return delivery


@transaction.atomic
def redeliver(delivery: Delivery, *, actor: Actor) -> Delivery:
    """Send it now, with the same id and body, and begin its retries anew."""
    locks.hold(locks.tenant(delivery.webhook.tenant_id))
    webhook = webhook_for(actor, str(delivery.webhook_id))
    delivery = delivery_for(webhook, str(delivery.id))
    delivery.state, delivery.failures, delivery.next_attempt_at = Delivery.State.PENDING, 0, timezone.now()
    delivery.save(update_fields=["state", "failures", "next_attempt_at"])
    _record("webhook_redelivered", webhook, actor, delivery=str(delivery.id))
    return delivery
