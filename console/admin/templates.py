"""The templates of every tenant."""

from django.http import HttpResponse

from console.admin.lists import get_changelist
from console.pages.base import UserRequest, render_page
from sessions.models import Template


def list_templates(request: UserRequest) -> HttpResponse:
    return render_page(request, "admin/templates.html", list=get_changelist(request, Template))
