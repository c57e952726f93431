"""A node's lease, and the changes between present and lost. Without a bucket a node has neither.

The node's clock is read first, then the lease's end by the database's clock, and the node is told its own
reading plus what was left. So it stops no later than the row says, however late that message arrives.
"""

from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Now

from sessions.core import audit, hooks, locks
from sessions.core.actors import SYSTEM
from sessions.core.errors import Unavailable
from sessions.models import Node
from sessions.nodes import removal

# While this much of it is left it is only read, so that starts on one node do not queue on its row.
FRESH_SHARE = 0.9
# For the node to freeze its sandboxes in, or its watchdog if the node's process has failed.
LEAST_MARGIN_SECONDS = 5


def margin_seconds() -> float:
    return max(LEAST_MARGIN_SECONDS, settings.LEASE_SECONDS / 2)


def lease_seconds(name: str, disk_id: str) -> float:
    """How long the node may run from a reading of its clock that was taken before this call."""
    present = Node.objects.filter(name=name, disk_id__in=(disk_id, ""), lost_at=None)

    def left() -> float:
        for until, now in present.values_list("lease_until", Now()):
            return (until - now).total_seconds() if until else 0
        raise Unavailable("node_unavailable", f"The node {name} has no lease.")

    if (seconds := left()) < FRESH_SHARE * settings.LEASE_SECONDS:
        until = Now() + timedelta(seconds=settings.LEASE_SECONDS)
        present.filter(Q(lease_until=None) | Q(lease_until__lt=until)).update(lease_until=until)
        seconds = left()
    return min(seconds, settings.LEASE_SECONDS)


def mark_lost(node: Node) -> None:
    """Unless its lease, and the margin after it, may not be over."""
    over = Q(lease_until__lt=Now() - timedelta(seconds=margin_seconds()))
    # One that has never had a lease may still be preparing its host, unless the settings have dropped it.
    if not (node.url or settings.NODE_ADDRESS):
        over |= Q(lease_until=None)
    if not (row := Node.objects.filter(over, pk=node.pk, lost_at=None)).exists():
        return
    with transaction.atomic():
        locks.hold(locks.ADMISSION, locks.node(node.name))
        if row.update(lost_at=Now()):
            _record("node_stopped" if node.state == Node.State.DRAINED else "node_lost", node)


@transaction.atomic
def mark_returned(node: Node) -> None:
    locks.hold(locks.ADMISSION, locks.node(node.name))
    if Node.objects.filter(pk=node.pk, disk_id=node.disk_id, lost_at__isnull=False).update(lost_at=None):
        _record("node_returned", node)


def may_be_replaced(node: Node) -> bool:
    """Whether no sandbox can be running on its disk, even if that machine is still alive somewhere."""
    return node.lost_at is not None or node.state == Node.State.DRAINED


def take_disk(node: Node, disk_id: str) -> bool:
    """As its first, or in place of the one that it had. Two rows never share one."""
    if node.disk_id and not may_be_replaced(node):
        return False
    with transaction.atomic():
        locks.hold(locks.ADMISSION)
        found = Node.objects.filter(pk=node.pk, disk_id=node.disk_id).first()
        if not found or (found.disk_id and not may_be_replaced(found)):
            return False
        if Node.objects.filter(disk_id=disk_id).exists():
            return False
        if (known := removal.give_disk(found, disk_id)) or node.disk_id:
            _record("node_replaced", node, disk_id=disk_id, earlier_disk_id=node.disk_id, known=known)
        elif node.lost_at:
            _record("node_returned", node)
    return True


def _record(event: str, node: Node, **detail: object) -> None:
    audit.record(event, None, actor=SYSTEM, node=node.name, **detail)
    hooks.announce_room()
