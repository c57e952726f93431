"""The Daphne subclass: it listens, runs each application instance, and stops promptly."""

import daphne.server  # isort: skip  # It must choose Twisted's reactor before any other import does.

import asyncio
import contextvars
import gc
import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

from daphne.ws_protocol import WebSocketFactory
from twisted.internet.defer import Deferred

from console.server.connections import Connections
from console.server.flow import Inbox, Message
from console.server.kinds import kind_of
from console.server.listening import listen
from console.server.logs import configure_logging
from console.server.requests import StreamingFactory, StreamingRequest
from console.server.websockets import FlowControlledWebSocket
from runtimes.base.descriptors import descriptor_limit
from sessions.core import slots

logger = logging.getLogger(__name__)
reactor = daphne.server.reactor

HANDSHAKE_SECONDS = 30
CLEAN_UP_SECONDS = 2
# After each system call the event loop waits this long for a busy thread. Python's own 5 ms would starve it.
SWITCH_SECONDS = 0.001
# Its socket and the file that holds its body may take half of them. The rest are for slots.
DESCRIPTORS_PER_CONNECTION = 4


class Server(daphne.server.Server):
    def __init__(
        self,
        application: Callable[..., Any],
        host: str,
        port: int,
        *,
        body_limit: Callable[[str, str], int],
        body_limit_at: Callable[[str], int | None] = lambda host: None,
        client_timeout_seconds: float = 60,
        **options: Any,
    ) -> None:
        """`body_limit` gives the most bytes that a method and path may carry, unless its host has a limit."""
        super().__init__(application, endpoints=[(host, port)], server_name="stockade", **options)
        self.body_limit, self.body_limit_at = body_limit, body_limit_at
        self.client_timeout_seconds = client_timeout_seconds
        self.connections: dict[Any, dict[str, Any]] = {}
        self.transports = Connections(descriptor_limit() // DESCRIPTORS_PER_CONNECTION)
        self.http_factory = StreamingFactory(self)
        self.ws_factory = WebSocketFactory(self, server=self.server_name)
        self.ws_factory.protocol = FlowControlledWebSocket
        self.ws_factory.setProtocolOptions(
            allowNullOrigin=True,
            openHandshakeTimeout=HANDSHAKE_SECONDS,
            maxMessagePayloadSize=self.websocket_max_message_size,
            maxFramePayloadSize=self.websocket_max_frame_size,
        )

    def run(self) -> NoReturn:
        configure_logging()
        sys.setswitchinterval(SWITCH_SECONDS)
        # Or each full collection would stop every request while it walks all of the loaded code.
        gc.freeze()
        asyncio.set_event_loop(daphne.server.twisted_loop)
        with listen(*self.endpoints[0]) as listener:
            listener.setblocking(False)
            self.port = reactor.adoptStreamPort(listener.fileno(), listener.family, self.http_factory)
        reactor.callLater(1, self.application_checker)
        reactor.callLater(1, self.timeout_checker)
        reactor.addSystemEventTrigger("before", "shutdown", self.kill_all_applications)
        if self.ready_callable:
            reactor.callWhenRunning(self.ready_callable)
        reactor.run()
        _exit()

    def create_application(
        self, protocol: StreamingRequest | FlowControlledWebSocket, scope: dict[str, Any]
    ) -> Inbox | None:
        scope["asgi"] = {"version": "3.0"}
        self.transports.request_began(protocol.transport, slot := slots.Slot(kind_of(scope)))
        # A connection's reader runs in the context of whichever request last resumed it, and the next request
        # on that connection would inherit that one's thread and database state.
        running = self._run_application(protocol, scope, slot)
        task = daphne.server.twisted_loop.create_task(running, context=contextvars.Context())
        self.connections[protocol]["application_instance"] = task
        # Given a queue, Daphne would fill it with the body that it thinks it has spooled.
        return protocol.inbox if scope["type"] == "websocket" else None

    async def _run_application(
        self, protocol: StreamingRequest | FlowControlledWebSocket, scope: dict[str, Any], slot: slots.Slot
    ) -> None:
        failed = True
        slots.current.set(slot)
        answering = ExitStack()
        answering.enter_context(slot.in_use())

        async def send(message: Message) -> None:
            await protocol.send(message)
            # Before the client can see the end, or its next request could be refused for this one's slot.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                answering.close()

        try:
            await self.application(scope, protocol.receive, send)
            failed = False
        except Exception:
            logger.exception("The application failed on %r", scope["path"])
        finally:
            answering.close()
            protocol.application_ended(failed=failed)

    def kill_all_applications(self) -> Deferred[None]:
        # Cancelling a view can block the loop on that view's thread.
        backstop = threading.Timer(CLEAN_UP_SECONDS + 1, _exit)
        backstop.daemon = True
        backstop.start()
        self.port.stopListening()
        return Deferred.fromFuture(daphne.server.twisted_loop.create_task(self._end_applications()))

    async def _end_applications(self) -> None:
        tasks = []
        for protocol, details in list(self.connections.items()):
            if task := details.get("application_instance"):
                protocol.going_away()
                task.cancel()
                tasks.append(task)
        if tasks:
            await asyncio.wait(tasks, timeout=CLEAN_UP_SECONDS)


def _exit() -> NoReturn:
    """An ordinary exit would wait for every thread, and a long poll holds one for minutes."""
    logging.shutdown()
    os._exit(0)
