"""The admin site. It has none of Django's own forms, which would write to models and bypass `sessions`."""

from functools import wraps
from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponseBase
from django.urls import URLPattern, URLResolver

from console.pages.base import UserRequest, View, page
from sessions.core import access
from sessions.core.actors import Actor
from sessions.models import User


class OperatorSite(admin.AdminSite):
    routes: list[URLPattern | URLResolver]

    def has_permission(self, request: HttpRequest) -> bool:
        return isinstance(request.user, User) and Actor(request.user).is_operator

    def view(self, view: View, *methods: str) -> View:
        """A visitor who is signed out goes to the console's sign-in, and anyone but the operator gets 403."""
        inner = self.admin_view(view)

        @wraps(view)
        def operator_only(request: UserRequest, **arguments: Any) -> HttpResponseBase:
            access.require_operator(request.actor)
            return inner(request, **arguments)

        return page(*methods)(operator_only)

    def get_urls(self) -> list[URLPattern | URLResolver]:
        return self.routes


site = OperatorSite()
