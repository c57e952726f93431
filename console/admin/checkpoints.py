"""The checkpoints of every tenant, including those that only a copy or a template keeps."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpResponse

from console.admin.lists import ReadOnlyAdmin, Sessions, get_changelist
from console.admin.site import site
from console.pages.base import UserRequest, render_page
from sessions.core import access
from sessions.models import Checkpoint


@admin.register(Checkpoint, site=site)
class Checkpoints(ReadOnlyAdmin):
    ordering = ["-charged_bytes", "-created_at"]
    search_fields = ["name", "session__name", "maker__username"]
    list_filter = Sessions.list_filter[:1]

    def get_queryset(self, request: Any) -> QuerySet[Checkpoint]:
        stored = Checkpoint.objects.filter(state__in=Checkpoint.STORED).select_related(
            "session", "tenant", "maker"
        )
        return stored.filter(session__in=access.sessions_for(request.actor))


def list_checkpoints(request: UserRequest) -> HttpResponse:
    return render_page(request, "admin/checkpoints.html", list=get_changelist(request, Checkpoint))
