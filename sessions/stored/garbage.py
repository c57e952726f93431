"""Erasing the states that no row uses and no later state needs.

Only a row can make a state garbage. Objects that have none stay, in case it is the database that is wrong.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import reduce
from operator import or_

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from runtimes.bucket import objects
from sessions.core import background, locks
from sessions.core.errors import Conflict
from sessions.models import ErasureHold, StoredState
from sessions.nodes import node
from sessions.stored import keys, states

State = StoredState.State

THREADS = 4
RETRY = timedelta(seconds=30)
# A node that was cut off may write on for an upload that has been abandoned. So that is erased again, at
# growing intervals.
FIRST_REPEAT, LAST_REPEAT = timedelta(minutes=1), timedelta(days=1)
HOLD = timedelta(minutes=5)


def in_use() -> Q:
    """By any model, so that a new one cannot be left out."""
    relations = [each for each in StoredState._meta.related_objects if not each.many_to_many]
    users = (each.field.model._base_manager.filter(**{each.field.name: OuterRef("pk")}) for each in relations)
    return reduce(or_, (Q(Exists(rows)) for rows in users))


def _due() -> QuerySet[StoredState]:
    return StoredState.objects.filter(check_at__lte=timezone.now())


def collect() -> None:
    """It returns at once."""
    # A tenant's rows are deleted with it, and release nothing.
    if (of_deleted_tenants := StoredState.objects.filter(key=None, check_at=None)).exists():
        of_deleted_tenants.update(check_at=timezone.now())
    for number in range(_due()[:THREADS].count()):
        background.start(("garbage", number), _work)


def find_unused() -> None:
    """Those whose last row went without releasing them."""
    unused = StoredState.objects.filter(~in_use(), state=State.READY, check_at=None)
    states.release(*unused.values_list("pk", flat=True)[:10_000])
    ErasureHold.objects.filter(until__lt=timezone.now()).delete()


def _work() -> None:
    while state := _due().select_related("key").order_by("check_at").first():
        if _advance(state):
            _erase(state)


@transaction.atomic
def _advance(state: StoredState) -> bool:
    """True if its objects are now this thread's to erase."""
    locks.hold(states.lock_of(state, shared=False))
    now, row = timezone.now(), StoredState.objects.filter(pk=state.pk)
    # First, so that a release which comes after the checks below is not overwritten.
    if not row.filter(state=state.state, check_at=state.check_at).update(check_at=now + RETRY):
        return False
    if state.state == State.UPLOADING:
        states.abandon(state)
        return False
    if state.state == State.ERASING:
        return True
    if row.filter(in_use()).exists():
        row.update(check_at=None)
        return False
    # After that check: a backup whose hold is not seen here finds the state unused.
    if ErasureHold.objects.filter(until__gt=now).exists():
        return False
    states.drop_needs(state)
    if state.needed_by.exists():
        row.update(state=State.RETIRED, changed_at=now, check_at=None)
        return False
    row.update(state=State.ERASING, changed_at=now)
    return True


def _erase(state: StoredState) -> None:
    with node.refusals():
        objects.erase(keys.bucket(), state.id)
    row, now = StoredState.objects.filter(pk=state.pk), timezone.now()
    if state.taken_at or now - state.changed_at > LAST_REPEAT:
        row.delete()
    else:
        row.update(check_at=now + max(FIRST_REPEAT, 3 * (now - state.changed_at)))


@contextmanager
def erasure_held() -> Iterator[None]:
    """For a backup: every state that a row uses or needs from now on stays until the block ends.

    If the process dies, the hold lapses. If it lapses while the block runs, that raises as it ends.
    """
    hold = ErasureHold.objects.filter(pk=ErasureHold.objects.create(until=timezone.now() + HOLD).pk)

    def renew() -> int:
        return hold.filter(until__gt=timezone.now()).update(until=timezone.now() + HOLD)

    try:
        with background.repeating(renew, HOLD.total_seconds() / 10):
            yield
        if not renew():
            raise Conflict(
                "hold_lapsed", "The database was away for so long that states may have been erased."
            )
    finally:
        hold.delete()
