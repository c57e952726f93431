from channels.routing import URLRouter
from django.urls import path, re_path

from console.sockets.ports import PortSocket
from console.sockets.relay import UnknownSocket
from console.sockets.terminals import TerminalSocket

urlpatterns = [
    path("ws/terminals/<terminal_id>", TerminalSocket.as_asgi()),
    path("ws/sessions/<session_id>/ports/<int:port>", PortSocket.as_asgi()),
]
websockets = URLRouter([*urlpatterns, re_path("", UnknownSocket.as_asgi())])
