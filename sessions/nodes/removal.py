"""Giving up all that a node's disk held, because the node is removed or has another disk."""

from django.db.models import Q
from django.utils import timezone

from sessions.core import locks
from sessions.models import Checkpoint, Node, Session


def write_off(node: Node) -> None:
    """Its sessions and checkpoints are from now on those of a lost node that never returns.

    Call it in a transaction that holds `locks.ADMISSION`, and as yet no later lock.
    """
    locks.hold(locks.ADMISSION)
    concerned = Q(node=node) | Q(pk__in=node.checkpoints.values("session_id"))
    ids = Session.objects.filter(concerned).values_list("pk", flat=True)
    locks.hold(*map(locks.session, ids), locks.node(node.name))
    lost = {"state": Node.State.CORDONED, "lost_at": timezone.now()}
    gone, _ = Node.objects.get_or_create(name=Node.GONE, defaults=lost)
    node.stranded_copies.all().delete()
    node.checkpoints.filter(kind=Checkpoint.Kind.BEFORE_RECOVERY, state=Checkpoint.State.TAKING).delete()
    node.checkpoints.update(node=gone, on_node=False)
    node.sessions.filter(in_bucket=True).update(on_node=False, cached_until=None)
    node.sessions.update(node=gone)
    node.publications.update(node=gone)
    node.stale_copies.all().delete()
    node.checkpoint_copies.all().delete()
