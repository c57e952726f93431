"""Reading and changing a session without waking it, when its data may be only in the bucket."""

from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import TypeVar

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from runtimes.protocol.bucket import FetchSession
from runtimes.protocol.client import NodeClient
from runtimes.protocol.lifecycle import GetStatuses
from sessions.capacity import placement
from sessions.core import background, locks
from sessions.core.errors import Conflict, Refusal, Unavailable
from sessions.models import Node, Session, StoredState, StrandedCopy
from sessions.nodes import node
from sessions.nodes.node import node_of
from sessions.stored import keys, moving, states, uploading

Result = TypeVar("Result")

# A copy is not evicted for this long after it was last read.
KEPT = timedelta(seconds=10)
FETCH_SECONDS = 600
CHANGE_SECONDS = 60
MAX_TRIES = 4
NO_NODE = ("node_lost", "node_unavailable")
_NO_DATA = ("not_on_node", "not_running", "stale_order")


def read(
    session: Session,
    call: Callable[[NodeClient], Result],
    *,
    whole: bool = False,
    timeout: float = FETCH_SECONDS,
) -> Result:
    """Make a call that is safe to repeat, on a node that has the session. It may update `session`."""
    silent: set[str] = set()
    for _ in range(MAX_TRIES - 1 if settings.HAS_BUCKET else 0):
        try:
            return call(_prepare(session, whole, timeout, silent))
        except Refusal as refusal:
            if not _may_succeed_after(session, refusal, silent):
                raise
    return call(_prepare(session, whole, timeout, silent))


def _whereabouts(session: Session) -> tuple[object, ...]:
    return session.node_id, session.operation, session.on_node, session.in_bucket, session.state


def _may_succeed_after(session: Session, refusal: Refusal, silent: set[str]) -> bool:
    if refusal.code not in (*NO_NODE, *_NO_DATA):
        return False
    before = _whereabouts(session)
    if refusal.code in NO_NODE:
        silent.add(session.node_id)
    session.refresh_from_db()
    if _whereabouts(session) != before:
        return True
    if not session.in_bucket or session.is_deleted:
        return False
    if refusal.code in NO_NODE:
        return not session.charged
    # The node has lost a copy that the row says it has.
    return bool(moving.unchanged(session).filter(in_bucket=True, on_node=True).update(on_node=False))


def _prepare(session: Session, whole: bool, timeout: float, silent: Collection[str]) -> NodeClient:
    if session.in_bucket or not session.on_node:
        session.refresh_from_db()
    if session.is_deleted and (session.in_bucket or _has_ended_with_a_bucket(session)):
        raise node.NotRunning("not_running", "The session has been deleted.")
    if session.in_bucket and not session.charged:
        _leave_unfit_node(session, silent)
    if session.in_bucket:
        keep_cached(session)
        if not session.on_node:
            fetch(session, whole=whole, timeout=timeout)
    return node_of(session)


def _has_ended_with_a_bucket(session: Session) -> bool:
    """Its node may be long gone, and has nothing of it."""
    return settings.HAS_BUCKET and session.state == Session.State.ENDED


def _leave_unfit_node(session: Session, silent: Collection[str]) -> None:
    stranded = StrandedCopy.objects.filter(session_id=session.pk).values_list("node", flat=True)
    avoided = {*silent, *stranded}
    staying = (Node.State.READY, Node.State.CORDONED)
    fit = Node.objects.filter(name=session.node_id, state__in=staying, lost_at=None, answers=True)
    if session.node_id not in avoided and fit.exists():
        return
    with transaction.atomic():
        locks.hold(locks.ADMISSION, locks.session(session.pk))
        session.refresh_from_db()
        if session.in_bucket and not session.charged and not session.is_deleted:
            name = placement.node_for_fetch(session.spec.driver, prefer=session.node_id, avoid=avoided)
            if name != session.node_id:
                moving.reassign(session, name)


def keep_cached(session: Session) -> None:
    """Before a fetch too, so that whatever reaches the node's disk is evicted some day."""
    now = timezone.now()
    lapsing = Q(cached_until=None) | Q(cached_until__lt=now + KEPT * 0.7)
    if not session.cached_until or session.cached_until < now + KEPT * 0.7:
        moving.unchanged(session).filter(lapsing, in_bucket=True).update(cached_until=now + KEPT)


def fetch(session: Session, *, whole: bool, timeout: float) -> None:
    """Onto its own node. It changes nothing there if that has the same state already."""
    assert session.stored_id
    # Read anew, since it may have been spent since.
    state = StoredState.objects.get(pk=session.stored_id)
    if StrandedCopy.objects.filter(node=session.node_id, session_id=session.pk).exists():
        raise Unavailable("node_unavailable", "Its node has yet to set aside a newer copy of it.")
    # An order that waits for this must be new to the node.
    has_order = session.state not in Session.ASLEEP
    request = FetchSession(
        session.id,
        generation=session.generation - (has_order and session.order["kind"] == "launch"),
        operation=session.operation - has_order,
        source=keys.ref_of(state),
        memory=not state.spent,
        whole=whole,
    )
    with background.repeating(partial(keep_cached, session), states.RENEW_SECONDS):
        node_of(session).call(request, timeout)
    if whole and moving.unchanged(session).filter(in_bucket=True).update(on_node=True):
        session.on_node = True


def is_known_to_node(session: Session) -> bool:
    """Whether a node's not knowing of a command or a terminal means that it never had it."""
    return not settings.HAS_BUCKET or moving.unchanged(session).filter(state=Session.State.RUNNING).exists()


def change(session: Session, call: Callable[[NodeClient], Result]) -> Result:
    """Like `read`, for a call that changes what the node stores of a session that may be asleep."""
    if not settings.HAS_BUCKET:
        return read(session, call)

    def attempt(client: NodeClient) -> Result:
        # Or its only latest state would from now on be on a node that has just died.
        client.call(GetStatuses([]), timeout=10)
        _outdate(session, store_in=timedelta(seconds=CHANGE_SECONDS))
        try:
            return call(client)
        finally:
            # Again, since it may have been suspended and stored meanwhile.
            with suppress(Conflict):
                _outdate(session, store_in=timedelta())
            uploading.start(session.node_id)

    return read(session, attempt, whole=True)


@transaction.atomic
def _outdate(session: Session, *, store_in: timedelta) -> None:
    locks.hold(locks.session(session.pk))
    row = Session.objects.filter(pk=session.pk, node=session.node_id, on_node=True)
    if not (found := row.only("state", "in_bucket").first()):
        raise Unavailable("not_on_node", "The session has just left its node. Try again.")
    if found.state in Session.ASLEEP:
        row.update(in_bucket=False, upload=None, cached_until=None, store_at=timezone.now() + store_in)
    elif found.in_bucket:
        raise Conflict("session_busy", f"The session is still {found.state}. Try again in a moment.")
