"""The ASGI application: previews, static files, MCP, Django and the websockets."""

import os
from contextlib import suppress
from typing import Any

import django
from channels.routing import ProtocolTypeRouter
from django.apps import apps
from django.conf import settings
from servestatic import ServeStaticASGI

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "console.settings")
django.setup(set_prefix=False)

from console.common import request_bodies, streaming  # noqa: E402  They import models, which need Django set up.
from console.mcp.endpoint import Endpoint  # noqa: E402
from console.previews import proxy  # noqa: E402
from console.server.handler import PooledHandler  # noqa: E402
from console.sockets.routes import websockets  # noqa: E402

_django: Any = PooledHandler()


async def _views(scope: request_bodies.Message, receive: request_bodies.Receive, send: Any) -> None:
    # The server drops a connection whose response was left unfinished.
    with suppress(streaming.StreamAborted):
        await _django(scope, receive, send)


def _with_static_files(application: request_bodies.Application) -> Any:
    def add_headers(headers: Any, path: str, url: str) -> None:
        headers["X-Content-Type-Options"] = "nosniff"

    served = ServeStaticASGI(
        application,
        max_age=0,
        allow_all_origins=False,
        mimetypes={".mjs": "text/javascript"},
        add_headers_function=add_headers,
    )
    app_folders = (os.path.join(app.path, "static") for app in apps.get_app_configs())
    for folder in (*filter(os.path.isdir, app_folders), *settings.STATICFILES_DIRS):
        served.add_files(folder, settings.STATIC_URL)
    return served


_console = ProtocolTypeRouter(
    {
        "http": _with_static_files(Endpoint(request_bodies.leave_uploads_unread(_views))),
        "websocket": websockets,
    }
)
application = proxy.before(_console)
