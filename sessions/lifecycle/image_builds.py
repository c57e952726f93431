"""Sessions that are queued until their image has been built. A node builds, and the worker follows."""

from contextlib import suppress

from django.conf import settings
from django.db import transaction

from runtimes.protocol.images import AdvanceImageBuild, ImageBuildStatus
from sessions.catalog import node_offers
from sessions.core import hooks, locks
from sessions.core.actors import SYSTEM
from sessions.core.errors import Unavailable
from sessions.lifecycle import queue
from sessions.lifecycle.transitions import move
from sessions.models import ImageName, Session
from sessions.nodes.node import node_named, node_of
from sessions.stored import images, imported_images

NODE_SECONDS = 5


def advance_all() -> None:
    waiting = Session.objects.filter(Session.AWAITS_IMAGE).order_by("changed_at")
    for name in set(waiting.values_list("image", flat=True)):
        if first := waiting.filter(image=name).first():
            with suppress(Unavailable):
                request = AdvanceImageBuild(name, asker=f"{first.pk} {first.changed_at}")
                if settings.HAS_BUCKET:
                    _record(name, _advance_on_any_node(request))
                else:
                    _record(name, node_of(first).call(request, timeout=NODE_SECONDS))


def _advance_on_any_node(request: AdvanceImageBuild) -> ImageBuildStatus:
    """It is built once the installation has its name. If its node is lost before, another begins again."""
    if named := ImageName.objects.filter(pk=request.name).exclude(digest="").first():
        return ImageBuildStatus(digest=named.digest)
    offers = node_offers.by_node()
    statuses = {
        name: each.shipped[request.name] for name, each in offers.items() if request.name in each.shipped
    }
    if not (nodes := [name for name in imported_images.best_nodes() if name in statuses]):
        return (
            ImageBuildStatus(error="No node offers it.") if offers else ImageBuildStatus("waiting for a node")
        )
    builder = min(nodes, key=lambda name: node_offers.urgency(statuses[name]))
    status = node_named(builder).call(request, timeout=NODE_SECONDS)
    if not statuses[builder].stage:
        # Or the next pass could choose another node.
        images.observe(builder)
    return ImageBuildStatus(node_offers.STORING) if status.digest else status


def _record(name: str, status: ImageBuildStatus) -> None:
    waiting = Session.objects.filter(Session.AWAITS_IMAGE, image=name).order_by("changed_at")
    if not (status.digest or status.error):
        detail = f"{queue.BUILDING} Now: {status.stage}."
        if (outdated := waiting.exclude(reason_detail=detail)).exists():
            with transaction.atomic():
                locks.hold_sessions(outdated).update(reason_detail=detail)
        return
    with transaction.atomic():
        for session in locks.hold_sessions(waiting):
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
