"""Emptying a node, and removing it.

A running session is suspended with `moving` set. Once it is in the bucket it joins the queue, and an ordinary
admission wakes it on another node. Each step is decided from the rows, so any worker can take the next.
"""

from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from runtimes.protocol.leaving import DrainProgress, ReportDrain
from sessions.capacity.host_state import Wait
from sessions.core import access, audit, hooks, locks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict
from sessions.lifecycle import holdings, queue, returning
from sessions.lifecycle.orders import Arguments, StoredOrder
from sessions.lifecycle.transitions import follow, give_order, reload
from sessions.models import Node, Session
from sessions.nodes import cordons, removal
from sessions.nodes.node import listed, node_named

State = Session.State

REASON = "drained"
# Of one node's sessions, how many are paused at a time. It also bounds how many a broken bucket can hold up.
MAX_MOVING = 4
NAMED_IN_REFUSAL = 3
REPORT_SECONDS = 5


def drain_node(node: Node, *, actor: Actor) -> None:
    access.require_operator(actor)
    if not settings.HAS_BUCKET:
        raise Conflict(
            "no_bucket", "A drain moves sessions through the bucket. Set STOCKADE_STORAGE_URL first."
        )
    cordons.drain(node, actor=actor)


def advance(node: Node) -> None:
    """For one that is draining or drained."""
    if not node.lost_at:
        _suspend_next(node)
    if (node.state == Node.State.DRAINED) == bool(holdings.count(node)):
        _record_progress(node)
    if node.state_after_restart and not node.lost_at:
        drained = node.state == Node.State.DRAINED
        lines = ["The node is drained."] if drained else list(map(str, holdings.listed(node)))
        node_named(node.name).call(ReportDrain(DrainProgress(drained, lines)), REPORT_SECONDS)


def _suspend_next(node: Node) -> None:
    places = MAX_MOVING - node.sessions.filter(returns=True, moving=True, in_bucket=False).count()
    # Each try stops it for a moment, and adds to its audit trail.
    retry_before = timezone.now() - timedelta(seconds=settings.SNAPSHOT_RETRY_SECONDS)
    due = Q(snapshot_error="") | Q(changed_at__lt=retry_before)
    running = node.sessions.filter(due, state=State.RUNNING, returns=False).order_by("changed_at")
    for session in [each for each in running if not holdings.why_unmovable(each)][: max(0, places)]:
        if give_order(
            session,
            State.SUSPENDING,
            "session_suspending",
            actor=SYSTEM,
            order=StoredOrder("suspend", Arguments(runs_on=True)),
            reason=REASON,
            yielded_at=timezone.now(),
            returns=True,
            moving=True,
        ):
            follow(session)


@transaction.atomic
def _record_progress(node: Node) -> None:
    cordons.lock(node)
    state = Node.State.DRAINING if holdings.count(node) else Node.State.DRAINED
    if node.state in cordons.EMPTYING and node.state != state:
        event = "node_drained" if state == Node.State.DRAINED else "node_draining"
        cordons.set_state(node, event, actor=SYSTEM, state=state)


def bring_back() -> None:
    """Queue those that can now wake, and release those whose suspension did not keep their memory."""
    moving = Session.objects.filter(returns=True, moving=True)
    for session in moving.exclude(state__in=(State.SUSPENDING, State.QUEUED)):
        with transaction.atomic():
            locks.hold(locks.session(session.pk))
            reload(session)
            if not session.moving or session.state in (State.SUSPENDING, State.QUEUED):
                continue
            if (session.state, session.reason) != (State.SUSPENDED, REASON):
                returning.cancel(session)
            elif session.in_bucket or not (session.node.state in cordons.EMPTYING or session.node.lost_at):
                queue.join(session, Wait("host_capacity", "turn"), actor=SYSTEM)
                hooks.announce_room()


@transaction.atomic
def remove_node(node: Node, *, actor: Actor, force: bool = False) -> None:
    """With `force`, what only a lost node has is given up. Its sessions can still be recovered or deleted."""
    access.require_operator(actor)
    cordons.lock(node)
    if not listed().exclude(name=node.name).exists():
        raise Conflict("last_node", f"{node} is the only node. Add another first.")
    if force and not node.lost_at:
        raise Conflict("node_not_lost", f"{node} is not lost, so sandboxes may still run on it. Drain it.")
    if (given_up := holdings.count(node)) and not force:
        raise _not_empty(node, given_up)
    audit.record("node_removed", None, actor=actor, node=node.name, given_up=given_up)
    removal.write_off(node)
    Node.objects.filter(pk=node.pk).delete()
    hooks.announce_room()


def _not_empty(node: Node, count: int) -> Conflict:
    named = [str(each) for each in holdings.listed(node)[:NAMED_IN_REFUSAL]]
    more = [f"There are {count - len(named)} more."] if count > len(named) else []
    advice = "Wait for it to return, or give them up with force=true." if node.lost_at else "Drain it first."
    cause = f"{node} has things that may be running, or have no other copy."
    return Conflict("node_not_empty", " ".join([cause, advice, *named, *more]))
