"""What a backup of an installation with a bucket needs of the nodes, and what it holds and lacks."""

import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from runtimes.drivers import DRIVERS
from sessions.core.errors import Unavailable
from sessions.models import Checkpoint, ImageName, Node, Session, SharedEntry, StoredState, TenantImage
from sessions.nodes.node import reachable_names
from sessions.stored import entries, garbage, uploading

State = Session.State

POLL_SECONDS = 0.5
# With none of its uploads under way for this long, what is left will not be stored.
STALLED_SECONDS = 300

_WITH_DATA = [state for state in Session.UNENDED if state not in (State.STARTING, State.STOPPING)]
_UNSTORABLE = [name for name, driver in DRIVERS.items() if not driver.has_local_volumes]


def _sessions() -> QuerySet[Session]:
    """Those whose latest state is not in the bucket."""
    return Session.objects.filter(state__in=_WITH_DATA, generation__gt=0, in_bucket=False)


def _checkpoints() -> QuerySet[Checkpoint]:
    needed = Q(deleted_at=None) | Q(seeded__isnull=False) | Q(templates__isnull=False)
    return Checkpoint.objects.filter(needed, state=Checkpoint.State.READY, stored=None).distinct()


def _images(database: str) -> Iterator[tuple[str, str, str | None, int | None]]:
    """The name, digest, node and tenant of each that is not in the bucket."""
    unstored = ~Exists(SharedEntry.objects.filter(pk=OuterRef("digest")).exclude(stored=None))
    imported = TenantImage.objects.using(database).filter(TenantImage.USABLE, unstored).exclude(tenant=None)
    yield from imported.values_list("name", "digest", "node", "tenant")
    for row in ImageName.objects.using(database).filter(unstored).exclude(digest=""):
        yield row.name, row.digest, row.node_id, None


def _named(row: Session | Checkpoint) -> str:
    return f"{row._meta.model_name} {row.pk}"


def unstorable() -> list[str]:
    """A sentence for each session and checkpoint whose files never reach the bucket."""
    return [
        f"The {_named(row)} is in {DRIVERS[row.runtime['driver']].title} volumes, which cannot be stored."
        for rows in (_sessions(), _checkpoints())
        for row in rows.filter(runtime__driver__in=_UNSTORABLE)
    ]


def _storable() -> dict[UUID, Any]:
    reachable = {"on_node": True, "node__lost_at": None}
    fields = ("node", "runtime", "state", "store_at", "upload", "store_failures", "store_error")
    sessions = _sessions().exclude(state=State.QUARANTINED).only(*fields, "stored_at", "operation")
    found: list[Any] = [*sessions.filter(**reachable), *_checkpoints().only(*fields).filter(**reachable)]
    return {row.pk: row for row in found if row.runtime.get("driver") not in _UNSTORABLE}


def store_now() -> list[str]:
    """Have the nodes upload all that the bucket lacks. Returns a sentence for each upload that failed."""
    began, waiting, failed = timezone.now(), _storable(), []
    asked: dict[UUID, Any] = {}
    give_up_at = time.monotonic() + STALLED_SECONDS
    while waiting and time.monotonic() < give_up_at:
        for key, row in list(waiting.items()):
            before = asked.get(key)
            if before and row.store_failures >= max(uploading.LASTING_FAILURES, before.store_failures + 1):
                failed.append(f"The {_named(waiting.pop(key))} could not be stored. {row.store_error}")
            elif _is_stored(row, before, began):
                del waiting[key]
            elif (not before or _has_had_an_order(row, before)) and _ask(row):
                asked[key] = row
        for name in {row.node_id for row in waiting.values()}:
            uploading.start_if_due(name)
        if not waiting.keys().isdisjoint(entries.uploads_under_way().values_list("subject", flat=True)):
            give_up_at = time.monotonic() + STALLED_SECONDS
        time.sleep(POLL_SECONDS)
        waiting = {key: row for key, row in _storable().items() if key in waiting}
    failed += [
        f"The {_named(row)} was not stored within {STALLED_SECONDS} seconds." for row in waiting.values()
    ]
    return failed + _store_images()


def _ask(row: Any) -> bool:
    """Not while an upload is under way, which may show an instant before the backup began."""
    return bool(type(row).objects.filter(pk=row.pk, upload=None).update(store_at=timezone.now()))


def _has_had_an_order(row: Any, before: Any) -> bool:
    return isinstance(row, Session) and row.operation != before.operation


def _is_stored(row: Any, before: Any, began: datetime) -> bool:
    """For one that is not `in_bucket`, as a running session never is."""
    if not isinstance(row, Session):
        return False
    if row.stored_at and row.stored_at >= began and row.state not in Session.ASLEEP:
        return True
    if not before or row.upload or row.store_failures or _has_had_an_order(row, before):
        return False
    # Its upload has ended, or had nothing new to send.
    return row.store_at is None or (row.state == State.RUNNING and row.store_at > timezone.now())


def _store_images() -> list[str]:
    failed = []
    for name, digest, node, tenant in list(_images("default")):
        # One from before there were several nodes names none.
        if node := node or Node.objects.filter(url="", lost_at=None).values_list("name", flat=True).first():
            try:
                while node in reachable_names() and not entries.store(digest, node, tenant):
                    time.sleep(POLL_SECONDS)
            except Unavailable as refusal:
                failed.append(f"The image {name} could not be stored. {refusal.detail}")
    return failed


def states_needed(database: str) -> Iterator[tuple[UUID, int]]:
    """The id and size of each that a row uses, or that such a one needs."""
    used = StoredState.objects.filter(garbage.in_use())
    rows = StoredState.objects.using(database).order_by("pk").values_list("pk", "size_bytes")
    rows = rows.filter(garbage.in_use() | Exists(used.filter(needs=OuterRef("pk"))))
    page = list(rows[:1000])
    while page:
        yield from page
        page = list(rows.filter(pk__gt=page[-1][0])[:1000])


def counts(database: str) -> tuple[int, int]:
    """Of the sessions and the checkpoints that have a state in the bucket."""
    models = (Session, Checkpoint)
    sessions, checkpoints = (model.objects.using(database).exclude(stored=None).count() for model in models)
    return sessions, checkpoints


def builds_needed(database: str) -> set[str]:
    """The runtimes that the snapshots were taken with. The bucket holds none."""
    snapshots = StoredState.objects.using(database).filter(garbage.in_use(), memory=True, spent=False)
    return set(snapshots.values_list("origin__build", flat=True).distinct()) - {None}


def gaps(database: str, taken_at: datetime) -> Iterator[str]:
    """A sentence for all of which the bucket has less than the latest state."""
    for session in _sessions().using(database).select_related("node", "stored").iterator():
        cause = _cause(session)
        if session.stored is None or session.stored_at is None:
            yield f"It has nothing of the files of session {session.pk}. {cause}"
            continue
        seconds = max(0, round((taken_at - session.stored_at).total_seconds()))
        when = f"as of {session.stored_at:%Y-%m-%d %H:%M:%S} UTC, {seconds} seconds before the backup"
        if session.stored.is_restorable:
            yield f"It has the memory and files of session {session.pk} {when}. {cause}"
        else:
            yield f"It has the files of session {session.pk} {when}, and not its memory. {cause}"
    for checkpoint in _checkpoints().using(database).select_related("node"):
        yield f"It lacks checkpoint {checkpoint.pk}. {_cause(checkpoint)}"
    for name, digest, *_ in _images(database):
        yield f"It lacks the image {name}, {digest}, which had not reached the bucket."


def _cause(row: Session | Checkpoint) -> str:
    if row.runtime.get("driver") in _UNSTORABLE:
        return "Its volume cannot be stored."
    if row.node.lost_at:
        return "Its node is gone." if Node.is_gone(row.node_id) else f"Its node {row.node_id} is lost."
    if row.store_error:
        return f"Its last upload failed. {row.store_error}"
    if isinstance(row, Session) and row.state not in Session.ASLEEP:
        return f"It was {row.state}."
    return "Its latest state had yet to be uploaded."
