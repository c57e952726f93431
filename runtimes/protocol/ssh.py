"""The call that carries an ssh connection."""

from uuid import UUID

from runtimes.protocol.messages import StreamRequest


class ConnectSsh(StreamRequest[None, bytes, bytes | None]):
    """It keeps the session awake while it is open."""

    session: UUID
