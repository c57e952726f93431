from django.urls import URLPattern, path
from django.views.generic import RedirectView

from console.admin import (
    audit,
    capacity,
    catalog,
    checkpoints,
    health,
    nodes,
    overview,
    runtime_classes,
    sessions,
    sso,
    templates,
    tenants,
    tokens,
    usage,
    users,
)
from console.admin.site import site
from console.pages.base import View
from sessions.lifecycle import draining
from sessions.nodes import cordons

GET, POST, FORM = ("GET",), ("POST",), ("GET", "POST")

_IMAGE, _BUILD = {"kind": "image"}, {"kind": "runtime_build"}


def _route(address: str, name: str, view: View, methods: tuple[str, ...], **given: object) -> URLPattern:
    """Every route is made here, so none can lack the site's guard."""
    return path(address, site.view(view, *methods), given, name=name)


site.routes = [
    _route("", "index", overview.show_overview, GET),
    _route("tenants", "tenants", tenants.list_tenants, FORM),
    _route("tenants/<slug>", "tenant", tenants.tenant_settings, FORM),
    _route("tenants/<slug>/quota", "quota", tenants.change_quota, FORM),
    _route("tenants/<slug>/delete", "delete-tenant", tenants.delete_tenant, POST),
    _route("default-quota", "default-quota", tenants.change_default_quota, FORM),
    _route("queue", "queue", capacity.show_queue, FORM),
    _route("usage", "usage", usage.show_usage, GET),
    _route("usage.csv", "usage-csv", usage.export_usage, GET),
    _route("users", "users", users.list_users, GET),
    _route("users/<username>/activate", "activate", users.set_active, POST, active=True),
    _route("users/<username>/deactivate", "deactivate", users.set_active, POST, active=False),
    _route("users/<username>/reset-factor", "reset-factor", users.reset_factor, POST),
    _route("users/<username>/offboard", "offboard", users.offboard, FORM),
    _route("users/<username>/unlink", "unlink", sso.unlink, POST),
    _route("sso", "sso", sso.show_sso, FORM),
    _route("sso/<mapping_id>/remove", "unmap-group", sso.unmap_group, POST),
    _route("sessions", "sessions", sessions.list_sessions, GET),
    _route("sessions/<session_id>/suspend", "suspend", sessions.suspend, POST),
    _route("sessions/<session_id>/end", "end", sessions.end, POST),
    _route("sessions/<session_id>/confirm-stop", "confirm-stop", sessions.confirm_stop, POST),
    _route("checkpoints", "checkpoints", checkpoints.list_checkpoints, GET),
    _route("templates", "templates", templates.list_templates, GET),
    _route("health", "health", health.show_health, GET),
    _route("nodes", "nodes", nodes.list_nodes, FORM),
    _route("nodes/<node_name>", "node", nodes.show_node, GET),
    _route("nodes/<node_name>/cordon", "cordon", nodes.change_state, POST, change=cordons.cordon),
    _route("nodes/<node_name>/drain", "drain", nodes.change_state, POST, change=draining.drain_node),
    _route("nodes/<node_name>/uncordon", "uncordon", nodes.change_state, POST, change=cordons.uncordon),
    _route("nodes/<node_name>/remove", "remove-node", nodes.remove_node, POST),
    _route("orphans", "orphans", health.list_orphans, GET),
    _route("orphans/<session_id>/erase", "erase-orphan", health.erase_orphan, POST),
    _route("runtime-classes", "classes", runtime_classes.list_classes, GET),
    _route("drivers/<driver>/new-class", "new-class", runtime_classes.new_class, FORM),
    _route("runtime-classes/<class_name>", "class", runtime_classes.change_class, FORM),
    _route("runtime-classes/<class_name>/delete", "delete-class", runtime_classes.delete_class, POST),
    _route("images", "catalog", catalog.show_catalog, GET),
    _route("images/<digest>/revoke", "revoke-image", catalog.set_revoked, POST, revoked=True, **_IMAGE),
    _route(
        "images/<digest>/reinstate", "reinstate-image", catalog.set_revoked, POST, revoked=False, **_IMAGE
    ),
    _route(
        "runtime-builds/<digest>/revoke", "revoke-build", catalog.set_revoked, POST, revoked=True, **_BUILD
    ),
    _route(
        "runtime-builds/<digest>/reinstate",
        "reinstate-build",
        catalog.set_revoked,
        POST,
        revoked=False,
        **_BUILD,
    ),
    _route("outdated-sessions", "outdated", catalog.move_outdated, FORM),
    _route("tokens", "tokens", tokens.list_tokens, GET),
    _route("tokens/<token_id>/revoke", "revoke-token", tokens.revoke_token, POST),
    _route("audit", "audit", audit.show_audit, GET),
    _route("audit.csv", "audit-csv", audit.export_audit, GET),
]

urlpatterns = [
    path("admin/", site.urls),
    path("admin", site.view(RedirectView.as_view(pattern_name="admin:index", query_string=True), *GET)),
]
