"""Why a request was not carried out. Each edge renders these in its own way."""


class Refusal(Exception):
    """Has a stable `code` for programs, and a `detail` that gives people the cause and the fix."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail


class Unauthenticated(Refusal):
    """The caller is not known, or no longer is."""


class Forbidden(Refusal):
    """The caller may see the object, but may not do this to it."""


class NotFound(Refusal):
    """The object does not exist, or the caller may not know that it does."""


class Gone(Refusal):
    """It existed, and has been erased."""


class Conflict(Refusal):
    """The object's state does not allow this now."""


class SnapshotFailed(Conflict):
    """`holders` has the `pid`, `command` and `path` of each process that stands in the way."""

    def __init__(self, detail: str, holders: list[dict[str, object]], cause: str = "") -> None:
        super().__init__("snapshot_failed", detail)
        self.holders, self.cause = holders, cause


class Invalid(Refusal):
    """A value is wrong. `field` names it."""

    def __init__(self, field: str, detail: str, *, code: str = "invalid") -> None:
        super().__init__(code, detail)
        self.field = field


class TooLarge(Refusal):
    """A size is past its limit."""


class OutOfRange(Refusal):
    """The bytes asked for are not kept."""


class OutOfSpace(Refusal):
    """The session's disk is full."""


class TooMany(Refusal):
    """A count or a rate is past its limit."""

    def __init__(self, code: str, detail: str, *, retry_after_seconds: int = 5) -> None:
        super().__init__(code, detail)
        self.retry_after_seconds = retry_after_seconds


class Unavailable(Refusal):
    """Something that the request needs is down or slow. Trying again may work."""
