"""Finding a request's handler by its type. mypy holds each handler to its request's reply type."""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, Union, cast
from uuid import UUID

from runtimes.base.waiting import first_of
from runtimes.node.registry import Node
from runtimes.node.session import Session
from runtimes.protocol.errors import NodeError, node_unavailable
from runtimes.protocol.messages import Input, Opening, Reply, StreamRequest
from runtimes.protocol.wire import Connection, Peer


class AboutSession(Protocol):
    session: UUID


AnyRequest = TypeVar("AnyRequest", covariant=True)
SessionScoped = TypeVar("SessionScoped", bound=AboutSession)


class RequestType(Protocol[AnyRequest, Reply]):  # type: ignore[misc]  # Reply must match exactly.
    """A subclass of Request, as a class object."""

    def __call__(self, *arguments: Any, **fields: Any) -> AnyRequest: ...

    def reply_type(self) -> type[Reply]: ...


@dataclass(frozen=True)
class Context:
    node: Node
    connection: Connection

    async def accept(
        self, request: StreamRequest[Opening, Input, Reply], opening: Opening
    ) -> Peer[Reply, Input]:
        """Open a stream. What the handler returns is its last message."""
        await self.connection.send(opening)
        return Peer(self.connection, request.input_type())

    async def while_connected(self, work: Coroutine[Any, Any, Reply]) -> Reply:
        """For a call that may wait long and reads nothing more: give up when the caller does."""

        async def hang_up() -> Reply:
            await self.connection.receive(object)
            raise ConnectionError("The caller sent more than its request.")

        return await first_of(work, hang_up())


HANDLERS: dict[object, Callable[[Context, Any], Awaitable[object]]] = {}


def handles(
    kind: RequestType[AnyRequest, Reply],
) -> Callable[[Callable[[Context, AnyRequest], Awaitable[Reply]]], None]:
    def register(handler: Callable[[Context, AnyRequest], Awaitable[Reply]]) -> None:
        HANDLERS[kind] = handler

    return register


def handles_in_session(
    kind: RequestType[SessionScoped, Reply], *, must_exist: bool = True
) -> Callable[[Callable[[Context, Session, SessionScoped], Awaitable[Reply]]], None]:
    """Clear `must_exist` for what comes before a session's first start, or may outlast its end."""

    def register(handler: Callable[[Context, Session, SessionScoped], Awaitable[Reply]]) -> None:
        @handles(kind)
        async def with_session(context: Context, request: SessionScoped) -> Reply:
            with context.node.session(request.session.hex) as session:
                if must_exist and not session.exists:
                    raise NodeError("not_running", "The node has nothing of this session.")
                return await handler(context, session, request)

    return register


async def dispatch(context: Context) -> object:
    request = await context.connection.receive(cast(type[object], Union[*HANDLERS]))
    # A connection that was kept open outlasts the listener.
    if context.node.stopping.is_set():
        raise node_unavailable()
    return await HANDLERS[type(request)](context, request)
