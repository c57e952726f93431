"""The web process: Daphne with capped, streamed bodies and back-pressure in both directions."""

from collections.abc import Callable
from typing import NoReturn


def serve(host: str, port: int, on_listening: Callable[[], None] = lambda: None) -> NoReturn:
    """Run the console until SIGTERM. Django must be set up."""
    # Importing Daphne installs Twisted's reactor, which no other command should pay for.
    from console.server.core import Server  # isort: skip
    from django.conf import settings

    from console.asgi import application
    from console.uploads import is_upload

    def body_limit(method: str, path: str) -> int:
        return settings.MAX_UPLOAD_BYTES if is_upload(method, path) else settings.MAX_BODY_BYTES

    Server(application, host, port, body_limit=body_limit, ready_callable=on_listening).run()
