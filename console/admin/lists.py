"""Read-only admin changelists, for searching, filtering and paging."""

import copy
from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import PAGE_VAR, SEARCH_VAR, ChangeList
from django.db.models import Count, Model, OuterRef, Q, QuerySet, Subquery
from django.http import HttpRequest

from console.admin.site import site
from console.pages.base import ROWS_PER_PAGE, UserRequest
from console.pages.filters import SESSION_STATES
from console.pages.session_search import MAX_SEARCH_LENGTH, search_sessions
from sessions.catalog import templates
from sessions.core import access
from sessions.core.errors import NotFound
from sessions.models import Session, Template, Tenant, User
from sessions.people import users

Choices = list[tuple[str, str]]


def choice_filter(
    name: str, unset: str, choices: Callable[[], Choices], matching: Callable[[str], Q]
) -> type[admin.SimpleListFilter]:
    """`unset` labels the empty choice, for which `matching` gets an empty string."""

    class Filter(admin.SimpleListFilter):
        title = unset
        parameter_name = name

        def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
            return [("", unset), *choices()]

        def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
            return queryset.filter(matching(self.value() or ""))

    return Filter


def _equal(field: str) -> Callable[[str], Q]:
    return lambda value: Q(**{field: value}) if value else Q()


def _slugs() -> Choices:
    return list(Tenant.objects.order_by("slug").values_list("slug", "slug"))


def _count(rows: QuerySet[Any], of: str) -> Subquery:
    return Subquery(
        rows.filter(**{of: OuterRef("pk")}).values(of).annotate(count=Count("pk")).values("count")
    )


class ReadOnlyAdmin(admin.ModelAdmin):
    actions = None
    list_per_page = ROWS_PER_PAGE
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


@admin.register(Tenant, site=site)
class Tenants(ReadOnlyAdmin):
    ordering = ["slug"]
    search_fields = ["slug"]

    def get_queryset(self, request: Any) -> QuerySet[Tenant]:
        return access.tenants_for(request.actor)


@admin.register(User, site=site)
class Users(ReadOnlyAdmin):
    ordering = ["username"]
    search_fields = ["username"]
    list_filter = [
        choice_filter("in", "In any tenant", _slugs, _equal("memberships__tenant__slug")),
        choice_filter(
            "account",
            "Active or not",
            lambda: [("active", "Active"), ("deactivated", "Deactivated")],
            lambda value: Q(is_active=value == "active") if value else Q(),
        ),
    ]

    def get_queryset(self, request: Any) -> QuerySet[User]:
        live = _count(Session.objects.exclude(state=Session.State.ENDED), "owner")
        people = users.people_for(request.actor).prefetch_related("memberships__tenant")
        return people.select_related("second_factor").annotate(session_count=live)


@admin.register(Session, site=site)
class Sessions(ReadOnlyAdmin):
    ordering = ["-created_at"]
    list_filter = [
        choice_filter("in", "In any tenant", _slugs, _equal("tenant__slug")),
        choice_filter(
            "state",
            "Not deleted",
            lambda: list(SESSION_STATES.items()),
            lambda value: Q(state=value) if value else ~Q(state=Session.State.ENDED),
        ),
        choice_filter(
            "priority",
            "Any priority",
            lambda: [("interactive", "Interactive"), ("batch", "Batch")],
            _equal("priority"),
        ),
        # Only links set this one: a search for "ann" would also find joanna's.
        choice_filter("owner", "", list, _equal("owner__username")),
        choice_filter("node", "", list, _equal("node")),
    ]

    def get_queryset(self, request: Any) -> QuerySet[Session]:
        return access.sessions_for(request.actor)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Session], search_term: str
    ) -> tuple[QuerySet[Session], bool]:
        return search_sessions(queryset, search_term), False


@admin.register(Template, site=site)
class Templates(ReadOnlyAdmin):
    ordering = ["-created_at"]
    search_fields = ["name", "maker__username"]
    list_filter = [
        choice_filter("in", "In any tenant", _slugs, _equal("tenant__slug")),
        choice_filter("state", "In any state", lambda: list(Template.State.choices), _equal("state")),
    ]

    def get_queryset(self, request: Any) -> QuerySet[Template]:
        return templates.templates_for(request.actor)


def get_changelist(request: UserRequest, model: type[Model]) -> ChangeList:
    listing = site.get_model_admin(model)
    # Django would take any other parameter for a look-up, such as password__startswith.
    known = {PAGE_VAR, SEARCH_VAR, *(each.parameter_name for each in listing.list_filter)}  # type: ignore[union-attr]
    narrowed, query = copy.copy(request), request.GET.copy()
    query.clear()
    query.update({name: request.GET[name][:MAX_SEARCH_LENGTH] for name in request.GET if name in known})
    narrowed.GET = query  # type: ignore[assignment]
    try:
        return listing.get_changelist_instance(narrowed)
    except IncorrectLookupParameters:
        raise NotFound("not_found", "The list has no such page.") from None
