from django.urls import URLPattern, URLResolver, include, path, re_path

from console.api.root import api
from console.common.health import healthz
from console.common.metrics import metrics
from console.pages import errors, preview_tickets

urlpatterns: list[URLPattern | URLResolver] = [
    # Parts of a path become look-ups, and PostgreSQL fails on a NUL instead of finding nothing.
    re_path(r"\x00", errors.not_found),
    path("healthz", healthz),
    path("metrics", metrics),
    path("api/v1/", api.urls),
    path("previews/<preview_id>/<int:port>", preview_tickets.issue_ticket),
    path("", include("console.pages.urls")),
    path("", include("console.e2b.urls")),
]

handler400 = "console.pages.errors.bad_request"
handler403 = "console.pages.errors.forbidden"
handler404 = "console.pages.errors.not_found"
handler500 = "console.pages.errors.server_error"
