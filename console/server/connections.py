"""The bound on connections that no tenant answers for: idle ones, and those yet to authenticate."""

from collections import OrderedDict
from typing import Any

from sessions.core.slots import Slot

MAX_ANONYMOUS_BODY_BYTES = 512 * 1024 * 1024


class Connections:
    """At a limit the oldest is dropped. Refusing the newest would let idle sockets shut everyone out."""

    def __init__(self, limit: int, max_body_bytes: int = MAX_ANONYMOUS_BODY_BYTES) -> None:
        self._limit, self._max_body_bytes = limit, max_body_bytes
        # Each transport, with the slot of its latest request.
        self._slots: OrderedDict[Any, Slot | None] = OrderedDict()
        self._bodies: dict[Any, int] = {}
        self._body_bytes = 0

    def opened(self, transport: Any) -> None:
        self._slots[transport] = None
        while len(self._slots) > self._limit:
            oldest = next(iter(self._slots))
            if self._has_slot(oldest):
                self._slots.move_to_end(oldest)
            else:
                self._drop(oldest)

    def request_began(self, transport: Any, slot: Slot) -> None:
        if transport in self._slots:
            self._slots[transport] = slot
            self._slots.move_to_end(transport)
        else:
            slot.abandon()

    def body_received(self, transport: Any, size: int) -> None:
        """Django stores a whole body before it authenticates the request."""
        if transport not in self._slots or self._has_slot(transport):
            return
        self._bodies[transport] = self._bodies.get(transport, 0) + size
        self._body_bytes += size
        while self._body_bytes > self._max_body_bytes:
            oldest = next(iter(self._bodies))
            if self._has_slot(oldest):
                self.forget_body(oldest)
            else:
                self._drop(oldest)

    def forget_body(self, transport: Any) -> None:
        self._body_bytes -= self._bodies.pop(transport, 0)

    def closed(self, transport: Any) -> None:
        self.forget_body(transport)
        if slot := self._slots.pop(transport, None):
            slot.abandon()

    def _has_slot(self, transport: Any) -> bool:
        slot = self._slots[transport]
        return slot is not None and slot.taken

    def _drop(self, transport: Any) -> None:
        self.closed(transport)
        transport.abortConnection()
