"""The audit trail. Call `record` inside the transaction that makes the change."""

import contextvars
import logging
from typing import Any

from django.db import transaction

from sessions.core import sql
from sessions.core.actors import Actor
from sessions.models import Event, Session, Tenant

logger = logging.getLogger(__name__)

# Other details, such as a command's text or a file's name, may hold a tenant's secrets.
LOGGED_DETAILS = {
    *("username", "role", "access", "owner", "slug", "method", "address", "reason", "state", "digest"),
    *(
        "via_token",
        "token",
        "credential",
        "invitation",
        "command",
        "terminal",
        "job",
        "publication",
        "upload",
        "checkpoint",
        "preview",
    ),
}


def record(kind: str, on: Session | Tenant | None, *, actor: Actor, **detail: Any) -> Event:
    event = Event(kind=kind, actor=actor.name, detail=detail)
    if actor.token:
        detail["via_token"] = str(actor.token.id)
    if isinstance(on, Session):
        event.session, event.tenant_id, event.generation = on, on.tenant_id, on.generation
        event.session_name = on.name
    else:
        event.tenant = on
    event.save()
    if logger.isEnabledFor(logging.INFO):
        # A shared transaction commits in another request, whose id the line would get.
        context = contextvars.copy_context()
        transaction.on_commit(lambda: context.run(_log, event), robust=True)
    return event


def _log(event: Event) -> None:
    fields = {
        "event": event.pk,
        "kind": event.kind,
        "actor": event.actor,
        "tenant": Tenant.objects.filter(pk=event.tenant_id or 0).values_list("slug", flat=True).first(),
        "session": event.session_id,
    }
    details = {name: value for name, value in event.detail.items() if name in LOGGED_DETAILS}
    logger.info("audit", extra={"fields": fields | details})


def latest_revocation() -> int:
    return sql.rows("SELECT MAX(id) FROM sandboxes_event WHERE revokes")[0][0] or 0
