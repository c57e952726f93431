"""The web process: Daphne with capped, streamed bodies and back-pressure in both directions."""

from collections.abc import Callable
from typing import NoReturn


def serve(host: str, port: int, on_listening: Callable[[], None] = lambda: None) -> NoReturn:
    """Run the console until SIGTERM. Django must be set up."""
    # Importing Daphne installs Twisted's reactor, which no other command should pay for.
    from console.server.core import Server  # isort: skip
    from console.common.body_limits import limit_for
    from console.previews.requests import body_limit_at
    from console.server.asgi import application

    Server(
        application,
        host,
        port,
        body_limit=limit_for,
        body_limit_at=body_limit_at,
        ready_callable=on_listening,
    ).run()
