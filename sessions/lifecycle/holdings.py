"""What keeps a node from being drained or removed: all that may run on it, or has no other copy."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from django.db.models import Exists, OuterRef, Q, QuerySet

from sessions.models import Checkpoint, Event, Node, Publication, Session, StrandedCopy
from sessions.nodes.cordons import EMPTYING
from sessions.stored import images

State = Session.State

MAX_LISTED = 100
_NOT_STORED = "It is not in the bucket yet."
_UNSTORABLE = "Its runtime class keeps files where they cannot be put in the bucket."


@dataclass(frozen=True)
class Holding:
    kind: str
    id: str
    # The id of the session that it belongs to.
    session: str | None
    detail: str

    def __str__(self) -> str:
        return f"{self.kind.capitalize()} {self.id}: {self.detail}"


def _sessions(node: Node) -> QuerySet[Session]:
    unended = node.sessions.filter(state__in=Session.UNENDED)
    # One whose every start has failed has nothing to upload, and would hold its node for ever.
    has_run = Exists(Event.objects.filter(session=OuterRef("pk"), kind="session_started"))
    has_data = Q(has_run) | Q(stored__isnull=False) | Q(store_at__isnull=False, generation__gt=0)
    return unended.filter(Q(charged=True) | Q(has_data, in_bucket=False))


def _checkpoints(node: Node) -> QuerySet[Checkpoint]:
    return node.checkpoints.filter(state__in=(Checkpoint.State.TAKING, Checkpoint.State.READY), stored=None)


def _publications(node: Node) -> QuerySet[Publication]:
    there = Q(node=node) | Q(node=None, session__node=node)
    return Publication.objects.filter(there, state=Publication.State.IMPORTING)


def _stranded_copies(node: Node) -> QuerySet[StrandedCopy]:
    """Until they are stopped. Nothing runs on a lost node, and those that are to be kept are checkpoints."""
    return node.stranded_copies.filter(node__lost_at=None)


def count(node: Node) -> int:
    rows = (_sessions(node), _checkpoints(node), _publications(node), _stranded_copies(node))
    return sum(each.count() for each in rows) + len(images.only_on(node.name))


def listed(node: Node) -> list[Holding]:
    """At most `MAX_LISTED`, beginning with those that have failed."""
    return list(islice(_each(node), MAX_LISTED))


def _each(node: Node) -> Iterator[Holding]:
    for session in _sessions(node).order_by("-snapshot_error", "-store_error", "created_at")[:MAX_LISTED]:
        yield Holding("session", str(session.pk), str(session.pk), _why_session(session, node))
    for checkpoint in _checkpoints(node).select_related("session").order_by("-store_error")[:MAX_LISTED]:
        yield Holding(
            "checkpoint", str(checkpoint.pk), str(checkpoint.session_id), _why_checkpoint(checkpoint)
        )
    for key, session_id in _publications(node).values_list("pk", "session_id")[:MAX_LISTED]:
        yield Holding("publication", str(key), str(session_id), "Its files are still being imported.")
    for copy in _stranded_copies(node)[:MAX_LISTED]:
        detail = f"The copy from before the node was lost has yet to be erased. {copy.error}"
        yield Holding("session", str(copy.session_id), None, detail.strip())
    for name in images.only_on(node.name):
        yield Holding("image", name, None, _NOT_STORED)


def why_unmovable(session: Session) -> str:
    """Why no drain suspends it, if none does."""
    if not session.can_be_stored:
        return f"{_UNSTORABLE} Delete it, or keep the node."
    if session.charged and session.keeps == Session.Kept.FILES:
        return "Its runtime class keeps no memory. Wait until it is idle, or suspend it to end its processes."
    if session.awaits_thaw:
        return "It could not be saved, and is frozen until there is room. Suspend it with force to move it."
    return ""


def _why_session(session: Session, node: Node) -> str:
    if node.lost_at:
        return "It waits for the node, or for its owner to recover it."
    if session.state == State.QUARANTINED:
        return "It is quarantined. Confirm its stop, or delete it."
    if why := why_unmovable(session):
        return why
    if session.snapshot_error:
        return f"Its snapshot failed. {session.snapshot_error} Remove the cause, or suspend it with force."
    if session.store_error:
        return f"Its upload failed. {session.store_error}"
    if session.state == State.RUNNING and node.state in EMPTYING:
        return "It waits for its turn to be suspended."
    return f"It is {session.state}." if session.charged else _NOT_STORED


def _why_checkpoint(checkpoint: Checkpoint) -> str:
    if not checkpoint.session.can_be_stored:
        return _UNSTORABLE
    if checkpoint.store_error:
        return f"Its upload failed. {checkpoint.store_error}"
    if checkpoint.state == Checkpoint.State.READY:
        return _NOT_STORED
    recovered = checkpoint.kind == Checkpoint.Kind.BEFORE_RECOVERY
    return "It is the newer data of a recovered session." if recovered else "It is being taken."
