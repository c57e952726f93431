"""Why a call failed."""

from typing import Any

import httpx


class StockadeError(Exception):
    """`code` is stable, and `detail` gives people the cause and the fix. `field` names a wrong value."""

    def __init__(self, code: str, detail: str, status: int | None = None, field: str | None = None) -> None:
        super().__init__(code, detail, status, field)
        self.code, self.detail, self.status, self.field = code, detail, status, field

    def __str__(self) -> str:
        return self.detail


class Unauthenticated(StockadeError):
    """The token is missing, unknown or expired."""


class Forbidden(StockadeError):
    """The caller may not do this."""


class ReviewRequired(Forbidden):
    """The tenant lets exact bytes out only as approved artifacts."""


class NotFound(StockadeError):
    """It does not exist, or the caller may not know that it does."""


class Conflict(StockadeError):
    """The object's state does not allow this now."""


class NotApproved(Conflict):
    """The artifact was rejected, withdrawn or superseded. `code` says which."""


class Invalid(StockadeError):
    """A value is wrong."""


class TooLarge(StockadeError):
    """A size is past its limit, or the disk is full."""


class TooMany(StockadeError):
    """A quota, a count or a rate is past its limit."""


class Unavailable(StockadeError):
    """Stockade could not be reached or was not ready, however often it was tried."""


class WaitTimedOut(StockadeError, TimeoutError):
    """The wait is over. The work goes on."""


_BY_STATUS = {
    400: Invalid,
    401: Unauthenticated,
    403: Forbidden,
    404: NotFound,
    409: Conflict,
    410: NotFound,
    413: TooLarge,
    416: Conflict,
    422: Invalid,
    429: TooMany,
    502: Unavailable,
    503: Unavailable,
    504: Unavailable,
    507: TooLarge,
}


def from_problem(code: str, detail: str, status: int, field: str | None = None) -> StockadeError:
    kind = ReviewRequired if code == "review_required" else _BY_STATUS.get(status, StockadeError)
    return kind(code, detail, status, field)


def from_response(response: httpx.Response) -> StockadeError:
    """The response must have been read."""
    status, code = response.status_code, "not_from_stockade"
    problem: dict[str, Any] = {}
    if response.headers.get("Content-Type") == "application/problem+json":
        problem = response.json()
        code = problem["code"]
    elsewhere = f"{response.url.copy_with(query=None)} answered {status} {response.reason_phrase}."
    detail = problem.get("detail") or f"{elsewhere} Is that Stockade's address, and is it running?"
    return from_problem(code, detail, status, problem.get("field"))
