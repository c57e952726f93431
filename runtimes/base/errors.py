"""The errors that drivers and storage raise."""


class RuntimeFailure(Exception):
    """The runtime could not do as asked. The message names the cause."""


class Unsupported(RuntimeFailure):
    """This host cannot isolate a sandbox. The message says what to do."""


class OriginGone(RuntimeFailure):
    """Something that a snapshot was taken with is no longer here."""


class HoldsDeletedFiles(RuntimeFailure):
    """No snapshot can be taken while processes hold more than `tolerated_bytes` of deleted files."""

    def __init__(self, detail: str, tolerated_bytes: int | None = None) -> None:
        super().__init__(detail)
        # None if it supports no deleted file at all, not even an empty one.
        self.tolerated_bytes = tolerated_bytes


class HalfOpenSockets(RuntimeFailure):
    """The snapshot caught a TCP handshake, and could never be restored. A later snapshot may succeed."""


class Unschedulable(RuntimeFailure):
    """A scheduler has no machine for the sandbox yet. Whatever raised it may be tried again."""
