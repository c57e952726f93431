"""Setting aside all that a disk held when its node is removed or has another, and taking it back."""

from django.db.models import Q
from django.utils import timezone

from sessions.core import locks
from sessions.models import Node, Session


def write_off(node: Node) -> None:
    """What it has belongs from now on to a lost node that is not listed, and stands for that disk.

    Call it in a transaction that holds `locks.ADMISSION`, and as yet no later lock.
    """
    _lock(node)
    lost = {
        "state": Node.State.CORDONED,
        "answers": False,
        "lease_until": node.lease_until,
        "lost_at": node.lost_at or timezone.now(),
    }
    _hand_over(node, Node.objects.get_or_create(name=Node.GONE + node.disk_id, defaults=lost)[0])


def give_disk(node: Node, disk_id: str) -> bool:
    """Write off its present disk, if it has one. Returns whether the new one had been written off before.

    It is one transaction, under the same rule, so that nothing on that disk is ever taken for an orphan.
    """
    earlier = Node.objects.filter(name=Node.GONE + disk_id).first()
    _lock(node, *filter(None, [earlier]))
    if node.disk_id:
        write_off(node)
    if earlier:
        _hand_over(earlier, node)
        earlier.delete()
    node.disk_id, node.lost_at = disk_id, None
    node.save(update_fields=["disk_id", "lost_at"])
    return earlier is not None


def _lock(*nodes: Node) -> None:
    locks.hold(locks.ADMISSION)
    checkpointed = Session.objects.filter(checkpoints__node__in=nodes).values("pk")
    ids = Session.objects.filter(Q(node__in=nodes) | Q(pk__in=checkpointed)).values_list("pk", flat=True)
    locks.hold(*map(locks.session, ids), *(locks.node(node.name) for node in nodes))


def _hand_over(source: Node, target: Node) -> None:
    for rows in (
        source.sessions,
        source.checkpoints,
        source.publications,
        source.stranded_copies,
        source.stale_copies,
        source.checkpoint_copies,
    ):
        rows.update(node=target)
