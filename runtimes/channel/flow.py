"""Credit for each lane of a stream, so that one slow reader holds up nothing else."""

from runtimes.channel.frames import CHUNK_BYTES, ProtocolError

INPUT, OUTPUT, ERRORS = 0, 1, 2

# How far a sender may run ahead of the acknowledgements.
WINDOW_BYTES = 1024 * 1024
# What is in flight must still be drawn after Ctrl-C, so a terminal gets less.
TERMINAL_WINDOW_BYTES = 128 * 1024
# A session may have many connections to the gateway, and each holds this much in the node, each way.
CONNECTION_WINDOW_BYTES = 512 * 1024
MAX_CONNECTIONS = 128
# Larger numbers do not survive JSON.
MAX_OFFSET = 2**52


class Outflow:
    """The sending end of a lane. It keeps what is not yet acknowledged, to send it again to a new host."""

    def __init__(self, window: int = WINDOW_BYTES, offset: int = 0) -> None:
        self._window = window
        self._kept = bytearray()
        self.sent = offset

    @property
    def room(self) -> int:
        return max(0, self._window - len(self._kept))

    def add(self, data: bytes) -> list[tuple[int, bytes]]:
        """Take bytes, and return them as the (offset, payload) of each frame to send."""
        self._kept += data
        self.sent += len(data)
        return _chunks(self.sent - len(data), data)

    def acknowledge(self, offset: int) -> None:
        if offset > self.sent:
            raise ProtocolError("an acknowledgement of bytes that were never sent")
        del self._kept[: max(0, len(self._kept) - (self.sent - offset))]

    def unacknowledged(self) -> list[tuple[int, bytes]]:
        return _chunks(self.sent - len(self._kept), bytes(self._kept))


def _chunks(offset: int, data: bytes) -> list[tuple[int, bytes]]:
    return [(offset + start, data[start : start + CHUNK_BYTES]) for start in range(0, len(data), CHUNK_BYTES)]


class Inflow:
    """The receiving end of a lane. `received` is how much of it an earlier host has stored."""

    def __init__(self, received: int = 0, window: int = WINDOW_BYTES) -> None:
        self._window = window
        self.received = received
        self.consumed = received
        self.acknowledged = 0
        self._begun = False

    def accept(self, offset: int, payload: bytes) -> bytes:
        """Return the part of a frame that has not been seen before."""
        if offset > self.received:
            # An earlier host may have acknowledged what its full disk then failed to store.
            if self._begun or offset > MAX_OFFSET:
                raise ProtocolError("output with a gap in it")
            self.received = self.consumed = offset
        self._begun = True
        fresh = payload[self.received - offset :]
        self.received += len(fresh)
        if self.received - self.consumed > self._window:
            raise ProtocolError("more output than it had credit for")
        return fresh
