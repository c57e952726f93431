"""Refusals as HTTP statuses and RFC 9457 problem documents."""

from http import HTTPStatus
from typing import Any

from django.http import HttpResponse, JsonResponse

from sessions.core import errors

_STATUSES: dict[type[errors.Refusal], int] = {
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.Gone: 410,
    errors.TooLarge: 413,
    errors.OutOfRange: 416,
    errors.Invalid: 422,
    errors.TooMany: 429,
    errors.Unavailable: 503,
    errors.OutOfSpace: 507,
}


def status_of(refusal: errors.Refusal) -> int:
    return next(status for kind, status in _STATUSES.items() if isinstance(refusal, kind))


def message_of(refusal: errors.Refusal) -> str:
    field = refusal.field if isinstance(refusal, errors.Invalid) else ""
    return f"{field}: {refusal.detail}" if field else refusal.detail


def problem(status: int, code: str, detail: str, **extra: Any) -> HttpResponse:
    title = HTTPStatus(status).phrase
    document = {"type": "about:blank", "title": title, "status": status, "code": code, "detail": detail}
    return JsonResponse(document | extra, status=status, content_type="application/problem+json")


def problem_for(refusal: errors.Refusal) -> HttpResponse:
    status = status_of(refusal)
    if isinstance(refusal, errors.Invalid):
        return problem(status, refusal.code, message_of(refusal), field=refusal.field)
    if isinstance(refusal, errors.SnapshotFailed):
        return problem(status, refusal.code, refusal.detail, holders=refusal.holders)
    response = problem(status, refusal.code, refusal.detail)
    if isinstance(refusal, errors.TooMany):
        response["Retry-After"] = refusal.retry_after_seconds
    elif isinstance(refusal, errors.Unavailable):
        response["Retry-After"] = 1
    elif isinstance(refusal, errors.Unauthenticated):
        response["WWW-Authenticate"] = "Bearer"
    return response
