"""Calls about the servers in a sandbox."""

from uuid import UUID

from msgspec import Struct

from runtimes.protocol.messages import SessionRequest, StreamRequest

# Above vite's and socket.io's pings and a websocket's own, and below any HTTP request of a browser.
HEARTBEAT_BYTES = 128


class OpenPort(StreamRequest[None, bytes, bytes | None]):
    """One TCP connection. Traffic keeps the session awake; silence does not."""

    session: UUID
    port: int
    # A page made it unasked. Connecting and heartbeats are not activity, and a parked sandbox is not running.
    background: bool = False
    # For a preview: its traffic is activity only for this long. 0 implies `background`.
    active_seconds: float | None = None


class Listener(Struct):
    port: int
    # Empty if its process could not be found.
    command: str


class ListPorts(SessionRequest[list[Listener]]):
    """It does not count as activity."""
