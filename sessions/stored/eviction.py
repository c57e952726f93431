"""Freeing a node's disk of what the bucket has too. A row gives each copy up before the node is told."""

from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import BigIntegerField, Case, Exists, F, OuterRef, QuerySet, Sum, When
from django.db.models.functions import Greatest
from django.utils import timezone

from runtimes.base.sizes import MIB
from runtimes.protocol.bucket import EvictSession
from runtimes.protocol.checkpoints import EraseCheckpoint
from runtimes.protocol.node import GetHost
from sessions.core import locks
from sessions.core.errors import Refusal
from sessions.models import Checkpoint, CheckpointCopy, Node, Session, StaleCopy, StrandedCopy
from sessions.nodes.node import node_named
from sessions.stored import moving
from sessions.stored.fetching import NO_NODE

AT_ONCE = 100
ERASE_SECONDS = 600
RETRY = timedelta(seconds=30)


def free_disk(name: str) -> None:
    while _erase_given_up(name) or _give_up_excess(name):
        pass


def _erase_given_up(name: str) -> bool:
    stale = list(StaleCopy.objects.filter(node=name, erase_at__lte=timezone.now())[:AT_ONCE])
    for copy in stale:
        _erase_session(copy)
    given_up, erased = CheckpointCopy.objects.filter(node=name, cached_until=None), 0
    for key, checkpoint in list(given_up.values_list("pk", "checkpoint")[:AT_ONCE]):
        try:
            node_named(name).call(EraseCheckpoint(checkpoint), ERASE_SECONDS)
        except Refusal as refusal:
            # One that cannot be erased must not keep the rest on a full disk.
            if refusal.code in NO_NODE:
                raise
        else:
            erased += given_up.filter(pk=key).delete()[0]
    return bool(stale or erased)


def _erase_session(copy: StaleCopy) -> None:
    row = StaleCopy.objects.filter(pk=copy.pk)
    try:
        # Such a copy is newer than the one that was given up, and is being kept for its owner.
        if not StrandedCopy.objects.filter(node=copy.node_id, session_id=copy.session_id).exists():
            node_named(copy.node_id).call(EvictSession(copy.session_id, copy.operation), ERASE_SECONDS)
    except Refusal as refusal:
        if refusal.code in NO_NODE:
            raise
        # Otherwise the session has come back since.
        if refusal.code != "stale_order":
            row.update(erase_at=timezone.now() + RETRY)
            return
    row.delete()


def _cached_sessions(name: str) -> QuerySet[Any]:
    files = Case(
        When(on_node=True, then=F("volume_bytes") + F("snapshot_bytes")),
        default=0,
        output_field=BigIntegerField(),
    )
    cached = Session.objects.filter(node=name, cached_until__isnull=False, in_bucket=True)
    return cached.annotate(size=Greatest(files + F("output_bytes"), 1, output_field=BigIntegerField()))


def _cached_checkpoints(name: str) -> QuerySet[Any]:
    cached = CheckpointCopy.objects.filter(node=name, cached_until__isnull=False)
    size = Greatest(
        "checkpoint__size_bytes", "checkpoint__stored__size_bytes", 1, output_field=BigIntegerField()
    )
    return cached.exclude(checkpoint__stored=None).annotate(size=size)


def _evictable(name: str) -> tuple[QuerySet[Any], QuerySet[Any]]:
    unused = {"cached_until__lte": timezone.now()}
    # An evicted session cannot be measured, and would escape its tenant's quota.
    sessions = (
        _cached_sessions(name)
        .filter(**unused, state__in=Session.ASLEEP)
        .exclude(on_node=True, measured=False)
    )
    starting = Session.objects.filter(seed=OuterRef("checkpoint"), node=name, charged=True)
    return sessions, _cached_checkpoints(name).filter(~Exists(starting), **unused)


def _excess_bytes(node: Node) -> int:
    over_limit = 0
    if node.disk_mb > settings.CACHE_MB:
        cached = (_cached_sessions(node.name), _cached_checkpoints(node.name))
        used = sum(rows.aggregate(total=Sum("size", default=0))["total"] for rows in cached)
        over_limit = used - settings.CACHE_MB * MIB
    for_snapshots = node.sessions.filter(charged=True).aggregate(mb=Sum("host_memory_mb", default=0))["mb"]
    wanted_mb = settings.MIN_FREE_DISK_MB + for_snapshots + node.disk_mb * settings.CACHE_FREE_PERCENT // 100
    if node.disk_free_mb >= wanted_mb:
        return over_limit
    # The row's figure may be from before the last erasure.
    return max(over_limit, (wanted_mb - node_named(node.name).call(GetHost()).disk_free_mb) * MIB)


def _give_up_excess(name: str) -> bool:
    """The least recently used go first."""
    if not any(rows.exists() for rows in _evictable(name)):
        return False
    if (excess := _excess_bytes(Node.objects.get(name=name))) <= 0:
        return False
    oldest = [row for rows in _evictable(name) for row in rows.order_by("cached_until")[:AT_ONCE]]
    for row in sorted(oldest, key=lambda row: row.cached_until)[:AT_ONCE]:
        if excess > 0:
            (_give_up_session if isinstance(row, Session) else _give_up_checkpoint)(row)
            excess -= row.size
    return True


@transaction.atomic
def _give_up_session(chosen: Session) -> None:
    locks.hold(locks.session(chosen.pk))
    if session := _evictable(chosen.node_id)[0].filter(pk=chosen.pk).first():
        moving.reassign(session, session.node_id)


@transaction.atomic
def _give_up_checkpoint(copy: CheckpointCopy) -> None:
    # Admission, so that no copy of it is given to this node meanwhile.
    locks.hold(locks.ADMISSION, locks.session(copy.checkpoint.session_id))
    if _evictable(copy.node_id)[1].filter(pk=copy.pk).exists():
        CheckpointCopy.objects.filter(pk=copy.pk).update(cached_until=None)
        Checkpoint.objects.filter(pk=copy.checkpoint_id, node=copy.node_id).update(on_node=False)
