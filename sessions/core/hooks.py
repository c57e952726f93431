"""The only two calls upward. Each is sent after its commit; console/receivers.py says who hears it.

If the process dies in between, the reconciler's next pass does the same work.
"""

from django.db import transaction
from django.dispatch import Signal

from sessions.core import audit
from sessions.models import Event

authority_changed = Signal()
room_changed = Signal()


def announce_authority(cause: Event) -> None:
    """Someone's rights have changed, so leases and open streams must be checked again.

    Call it in the transaction that recorded `cause`. Other processes poll for the latest such event.
    """
    audit.mark_as_revocation(cause)
    transaction.on_commit(lambda: authority_changed.send(None, tenant=cause.tenant_id), robust=True)


def announce_room() -> None:
    """A queued session may now fit."""
    transaction.on_commit(lambda: room_changed.send(None), robust=True)
