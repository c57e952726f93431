"""Sessions that are queued until their image has been built. The node builds, and the worker follows."""

from contextlib import suppress

from django.db import transaction

from runtimes.protocol.images import AdvanceImageBuild, ImageBuildStatus
from sessions.core import hooks, locks
from sessions.core.actors import SYSTEM
from sessions.core.errors import Unavailable
from sessions.lifecycle import queue
from sessions.lifecycle.transitions import move
from sessions.models import Session
from sessions.nodes.node import node_of

NODE_SECONDS = 5


def advance_all() -> None:
    waiting = Session.objects.filter(Session.AWAITS_IMAGE).order_by("changed_at")
    for name in set(waiting.values_list("image", flat=True)):
        if first := waiting.filter(image=name).first():
            with suppress(Unavailable):
                request = AdvanceImageBuild(name, asker=f"{first.pk} {first.changed_at}")
                _record(name, node_of(first).call(request, timeout=NODE_SECONDS))


def _record(name: str, status: ImageBuildStatus) -> None:
    waiting = Session.objects.filter(Session.AWAITS_IMAGE, image=name).order_by("changed_at")
    if not (status.digest or status.error):
        detail = f"{queue.BUILDING} Now: {status.stage}."
        if ids := list(waiting.exclude(reason_detail=detail).values_list("pk", flat=True)):
            with transaction.atomic():
                locks.hold(*map(locks.session, ids))
                waiting.filter(pk__in=ids).update(reason_detail=detail)
        return
    with transaction.atomic():
        locks.hold(*map(locks.session, ids := list(waiting.values_list("pk", flat=True))))
        for session in waiting.filter(pk__in=ids):
            if status.error:
                detail = (
                    f"The image {name} could not be built. {status.error.rstrip('.')}. Resume the session to "
                    f"try again. The operator can see more with `stockade image build {name}`."
                )
                queue.leave(session, actor=SYSTEM, reason="start_failed", detail=detail)
            else:
                move(
                    session,
                    Session.State.QUEUED,
                    "session_image_built",
                    actor=SYSTEM,
                    event_detail={"image": name, "digest": status.digest},
                    image_digest=status.digest,
                )
        hooks.announce_room()
