"""The row of a state in the bucket. It exists before any of its objects, and they count once it is ready."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from uuid import UUID

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from runtimes.protocol.bucket import Stored
from runtimes.protocol.client import NodeClient
from runtimes.protocol.messages import Request
from sessions.core import background, locks
from sessions.core.errors import Conflict
from sessions.core.fields import assign
from sessions.models import StoredState
from sessions.stored import keys

State = StoredState.State

# An upload whose row has not been renewed for this long was left by a process that died.
CLAIM = timedelta(seconds=20)
RENEW_SECONDS = 4
TRANSFER_SECONDS = 6 * 3600


@transaction.atomic
def begin(tenant_id: int | None, node: str, subject: UUID | None, base: UUID | None = None) -> StoredState:
    """The upload may refer to `base`, and to what that needs, so they are kept until it ends."""
    locks.hold(locks.stored(tenant_id, shared=True))
    key = keys.key_of(tenant_id)
    state = StoredState.objects.create(key=key, node=node, subject=subject, check_at=timezone.now() + CLAIM)
    if base and (earlier := StoredState.objects.filter(pk=base, key=key, state=State.READY).first()):
        state.needs.add(earlier, *earlier.needs.only("pk"))
    return state


def lock_of(state: StoredState, *, shared: bool) -> locks.Lock:
    return locks.stored(state.key.tenant_id if state.key else None, shared=shared)


def _uploading(state: StoredState) -> QuerySet[StoredState]:
    return StoredState.objects.filter(pk=state.pk, state=State.UPLOADING)


def renew(state: StoredState) -> bool:
    return bool(_uploading(state).update(check_at=timezone.now() + CLAIM))


@contextmanager
def renewed(state: StoredState) -> Iterator[None]:
    with background.repeating(partial(renew, state), RENEW_SECONDS):
        yield


def wait(state: StoredState, client: NodeClient, request: Request[Stored]) -> Stored:
    with renewed(state):
        return client.call(request, TRANSFER_SECONDS)


@transaction.atomic
def commit(state: StoredState, stored: Stored, **facts: object) -> bool:
    """False if it has been abandoned. The caller's transaction makes some row refer to it."""
    changes = {
        "state": State.READY,
        "changed_at": timezone.now(),
        "check_at": None,
        "taken_at": datetime.fromtimestamp(stored.taken_at, UTC),
        "size_bytes": stored.size_bytes,
        "memory": stored.memory,
        "origin": stored.origin,
        **facts,
    }
    if not _uploading(state).update(**changes):
        return False
    unneeded = list(state.needs.exclude(pk__in=stored.needs).only("pk"))
    state.needs.remove(*unneeded)
    if state.needs.count() != len(set(stored.needs)):
        raise Conflict("state_damaged", "The upload refers to a state that may have been erased.")
    release(*(each.pk for each in unneeded))
    assign(state, changes)
    return True


@transaction.atomic
def abandon(state: StoredState) -> None:
    """Its objects are garbage, and so are any that its node has yet to write."""
    locks.hold(lock_of(state, shared=True))
    now = timezone.now()
    if _uploading(state).update(state=State.ERASING, changed_at=now, check_at=now):
        drop_needs(state)


def drop_needs(state: StoredState) -> None:
    needed = list(state.needs.values_list("pk", flat=True))
    state.needs.clear()
    release(*needed)


def release(*ids: UUID | None) -> None:
    """Something no longer refers to these. Each is erased unless something else does."""
    # In one order, or two transactions that release the same states could deadlock.
    for key in sorted(filter(None, ids)):
        StoredState.objects.filter(pk=key, state__in=(State.READY, State.RETIRED)).update(
            check_at=timezone.now()
        )
