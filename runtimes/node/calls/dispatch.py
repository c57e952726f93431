"""How a function becomes a call."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from runtimes.base.waiting import first_of
from runtimes.node.registry import Node
from runtimes.protocol.wire import Fields, NodeError, Peer

Outcome = TypeVar("Outcome")
Handler = Callable[..., Coroutine[Any, Any, Fields]]

MAX_OPEN_CALLS = 512

CALLS: dict[str, Handler] = {}


@dataclass(frozen=True)
class Context:
    node: Node
    peer: Peer

    async def while_connected(self, work: Coroutine[Any, Any, Outcome]) -> Outcome:
        """For a call that may wait long and reads nothing more: give up when the caller does."""

        async def hang_up() -> Outcome:
            await self.peer.receive()
            raise ConnectionError("The caller sent more than its request.")

        return await first_of(work, hang_up())


def call(handler: Handler) -> Handler:
    """Register `handler(context, **arguments)` under its own name."""
    CALLS[handler.__name__] = handler
    return handler


def session_call(handler: Handler, *, must_exist: bool = True) -> Handler:
    """Register `handler(context, session, **arguments)`."""

    async def with_session(context: Context, *, session: str, **arguments: Any) -> Fields:
        with context.node.session(session) as found:
            if must_exist and not found.exists:
                raise NodeError("not_running", "The node has nothing of this session.")
            if context.node.calls_on(found) > MAX_OPEN_CALLS:
                raise NodeError(
                    "too_many_streams", f"A session may have {MAX_OPEN_CALLS} calls and viewers at once."
                )
            return await handler(context, found, **arguments)

    CALLS[handler.__name__] = with_session
    return handler


# For what comes before a session's first start, or may outlast its end.
any_session_call = partial(session_call, must_exist=False)
