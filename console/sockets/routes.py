from typing import Any

from channels.routing import URLRouter
from django.urls import path, re_path

from console.sockets.ports import PortSocket
from console.sockets.relay import RelaySocket, UnknownSocket
from console.sockets.ssh import SshSocket
from console.sockets.terminals import TerminalSocket

_SOCKETS: dict[str, type[RelaySocket[Any, Any]]] = {
    "ws/terminals/<terminal_id>": TerminalSocket,
    "ws/sessions/<session_id>/ports/<int:port>": PortSocket,
    "ws/sessions/<session_id>/ssh": SshSocket,
}
urlpatterns = [path(route, socket.as_asgi(route=f"/{route}")) for route, socket in _SOCKETS.items()]
websockets = URLRouter([*urlpatterns, re_path("", UnknownSocket.as_asgi())])
