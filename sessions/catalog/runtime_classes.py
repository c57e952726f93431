"""The operator's changes to runtime classes."""

import re
from types import EllipsisType

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet

from runtimes.drivers import DRIVERS, with_defaults
from runtimes.protocol.specs import Options
from sessions.catalog import available
from sessions.core import access, audit, hooks, locks
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Invalid
from sessions.core.idempotency import Once, without_key
from sessions.models import RuntimeClass, Session, Tenant

MAX_CLASSES = 100
MAX_OVERHEAD_MB = 16384
_NAME = re.compile(r"[a-z0-9][a-z0-9-]{0,62}")


def class_for(actor: Actor, name: str) -> RuntimeClass:
    access.require_operator(actor)
    if (found := available.defined_classes().get(name)) is None:
        raise access.not_found("runtime class")
    return found


def sessions_in(name: str) -> QuerySet[Session]:
    return Session.objects.filter(runtime_class=name, state__in=Session.UNENDED)


def _checked_options(driver: str, options: Options, *, allow_root: bool) -> Options:
    known = DRIVERS[driver].options
    for name, value in options.items():
        if name not in known:
            has = f"Its options are: {', '.join(known)}." if known else "It has none."
            raise Invalid("options", f"The driver {driver} has no option {name[:63]!r}. {has}")
        if objection := known[name].objection(value):
            raise Invalid(f"options.{name}", objection)
        if value in known[name].giving_root and not allow_root:
            raise Invalid(f"options.{name}", "This gives sessions root, so the class must allow root.")
    return with_defaults(driver, options)


def _checked_overhead(overhead_mb: int | None) -> int | None:
    if overhead_mb is not None and not 0 <= overhead_mb <= MAX_OVERHEAD_MB:
        raise Invalid("overhead_mb", f"It must be from 0 to {MAX_OVERHEAD_MB}.")
    return overhead_mb


def create_class(
    *,
    name: str,
    driver: str,
    options: Options | None = None,
    allow_root: bool = True,
    overhead_mb: int | None = None,
    actor: Actor,
    once: Once | None = None,
) -> RuntimeClass:
    """No tenant may use it until its `runtime_classes` names it."""
    access.require_operator(actor)
    if not _NAME.fullmatch(name):
        raise Invalid("name", "Use up to 63 lower-case letters, digits and hyphens.")
    if driver not in settings.RUNTIMES:
        more = "`stockade up --runtime` adds others."
        raise Invalid("driver", f"Choose from: {', '.join(settings.RUNTIMES)}. {more}")
    event_detail = {
        "driver": driver,
        "options": _checked_options(driver, options or {}, allow_root=allow_root),
        "allow_root": allow_root,
        "overhead_mb": _checked_overhead(overhead_mb),
    }

    def create() -> RuntimeClass:
        locks.hold(locks.named("runtime classes"))
        defined = available.defined_classes()
        if name in defined or name in DRIVERS:
            raise Conflict("name_taken", f"The name {name} belongs to a runtime class or a driver already.")
        if len(defined) >= MAX_CLASSES:
            raise Conflict("too_many_classes", f"The limit is {MAX_CLASSES} runtime classes. Delete one.")
        audit.record("runtime_class_created", None, actor=actor, name=name, **event_detail)
        return RuntimeClass.objects.create(name=name, **event_detail)

    return (once or without_key(actor)).make(RuntimeClass, create)[0]


@transaction.atomic
def change_class(
    row: RuntimeClass,
    *,
    options: Options | None = None,
    allow_root: bool | None = None,
    overhead_mb: int | EllipsisType | None = ...,
    force: bool = False,
    actor: Actor,
) -> RuntimeClass:
    """New options, or a withdrawal of root, cost its sessions their memory, so they need `force`."""
    locks.hold(locks.EVERYTHING)
    # Read again inside the transaction, or saving it would undo a change made meanwhile.
    row = class_for(actor, row.name)
    before = with_defaults(row.driver, row.options)
    loses_root = row.allow_root and allow_root is False
    if allow_root is not None:
        row.allow_root = allow_root
    row.options = _checked_options(row.driver, before | (options or {}), allow_root=row.allow_root)
    restarts = row.options != before or loses_root
    if restarts and not force and (count := sessions_in(row.name).count()):
        raise Conflict(
            "runtime_class_in_use",
            f"{count} of its sessions would be suspended, and wake from their files without their "
            "processes. Force the change to go ahead, or make a new class.",
        )
    if overhead_mb is not ...:
        row.overhead_mb = _checked_overhead(overhead_mb)
    row.save()
    event_detail = {name: getattr(row, name) for name in ("name", "options", "allow_root", "overhead_mb")}
    event = audit.record("runtime_class_changed", None, actor=actor, **event_detail)
    if restarts:
        hooks.announce_authority(event)
    return row


@transaction.atomic
def delete_class(row: RuntimeClass, *, actor: Actor) -> None:
    access.require_operator(actor)
    locks.hold(locks.EVERYTHING)
    if row.name in settings.RUNTIMES:
        raise Conflict("runtime_class_built_in", "A driver's built-in class cannot be deleted.")
    if count := sessions_in(row.name).count():
        raise Conflict("runtime_class_in_use", f"{count} sessions use this class. Delete them first.")
    # Or a later class of the same name, perhaps a weaker one, would be open to them unasked.
    tenants = Tenant.objects.exclude(runtime_classes=None).values_list("slug", "runtime_classes")
    if slugs := [slug for slug, names in tenants if row.name in (names or [])]:
        raise Conflict(
            "runtime_class_in_use", f"Remove it from these tenants first: {', '.join(slugs[:20])}."
        )
    audit.record("runtime_class_deleted", None, actor=actor, name=row.name)
    row.delete()
