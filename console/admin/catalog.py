"""The operator's page of images and runtime builds."""

from typing import Any

from django.contrib import messages
from django.db.models import Count
from django.http import HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize

from console.pages.base import UserRequest, render_page
from sessions.catalog import available, tenant_images
from sessions.core import access
from sessions.core.actors import Actor
from sessions.core.errors import Unavailable
from sessions.lifecycle import build_moves
from sessions.models import RevokedDigest, Session, TenantImage


def _rows(actor: Actor, field: str, names: dict[str, str]) -> list[dict[str, Any]]:
    """The current versions, then older ones that sessions still use, which can be revoked too."""
    live = access.sessions_for(actor).exclude(state=Session.State.ENDED).exclude(**{field: ""})
    counts = dict(live.order_by(field).values_list(field).annotate(Count("id")))
    revoked = set(RevokedDigest.objects.values_list("digest", flat=True))
    return [
        {
            "digest": digest,
            "name": names.get(digest, "Older version"),
            "sessions": counts.get(digest, 0),
            "revoked": digest in revoked,
        }
        for digest in dict.fromkeys([*names, *counts])
    ]


def show_catalog(request: UserRequest) -> HttpResponse:
    try:
        catalog = available.current()
    except Unavailable as refusal:
        return render_page(request, "admin/catalog.html", node_down=refusal.detail)
    images = {image.digest: image.name for image in catalog.images}
    imported = (
        tenant_images.images_for(request.actor).filter(TenantImage.USABLE).order_by("tenant__slug", "name")
    )
    images |= {image.digest: f"{image.name}, of {image.tenant}" for image in imported}
    builds = {build.digest: build.title for build in catalog.builds}
    return render_page(
        request,
        "admin/catalog.html",
        images=_rows(request.actor, "image_digest", images),
        builds=_rows(request.actor, "runtime_build", builds),
        outdated=build_moves.outdated(request.actor).count(),
    )


def move_outdated(request: UserRequest) -> HttpResponse:
    if request.method == "POST":
        ids = [access.parse_id(each, "session") for each in request.POST.getlist("session")]
        count = len(build_moves.move(ids, actor=request.actor))
        messages.success(request, f"{count} session{pluralize(count, ' is,s are')} being moved.")
        return redirect("admin:catalog")
    found = build_moves.outdated(request.actor).order_by("tenant", "owner", "created_at")
    shown = list(found[: build_moves.MAX_AT_ONCE])
    return render_page(request, "admin/outdated.html", sessions=shown, more=found.count() - len(shown))


def set_revoked(request: UserRequest, digest: str, kind: str, revoked: bool) -> HttpResponse:
    available.revoke(kind, digest, revoked=revoked, actor=request.actor)
    outcome = "revoked. Sessions that run on it are being suspended" if revoked else "reinstated"
    messages.success(request, f"The {kind.replace('_', ' ')} is {outcome}.")
    return redirect("admin:catalog")
