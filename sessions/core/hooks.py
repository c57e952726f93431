"""How the layers under the queue tell it that someone who waits may now fit."""

from django.db import transaction
from django.dispatch import Signal

room_changed = Signal()


def announce_room() -> None:
    """If the process dies first, the reconciler's next pass does the same."""
    transaction.on_commit(lambda: room_changed.send(None), robust=True)
