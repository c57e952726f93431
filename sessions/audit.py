"""The audit trail. Call `record` inside the transaction that makes the change."""

from typing import Any

from django.db import transaction
from django.dispatch import Signal

from sessions.actors import Actor
from sessions.models import Event, Session, Tenant

authority_changed = Signal()


def record(
    kind: str, on: Session | Tenant | None, *, actor: Actor, revokes: bool = False, **detail: Any
) -> None:
    """Add an event. Pass `revokes` when anyone's rights change, to have streams and leases follow."""
    event = Event(kind=kind, actor=actor.name, detail=detail, revokes=revokes)
    if actor.token:
        detail["via_token"] = str(actor.token.id)
    if isinstance(on, Session):
        event.session, event.tenant_id, event.generation = on, on.tenant_id, on.generation
    else:
        event.tenant = on
    event.save()
    if revokes:
        transaction.on_commit(lambda: authority_changed.send(Event), robust=True)


def latest_revocation() -> int:
    return Event.objects.filter(revokes=True).order_by("-id").values_list("id", flat=True).first() or 0
