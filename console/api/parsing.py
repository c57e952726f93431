"""Request parsing and validation errors."""

import json
import re
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.utils.datastructures import MultiValueDict
from ninja.errors import HttpError, ValidationError
from ninja.parser import Parser

from console.common import body_limits, problems
from sessions.core.errors import Invalid, Refusal

MAX_ERRORS_SHOWN = 10

# JSON can spell these, but no database, file name or environment can hold them.
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def _printable(text: str) -> str:
    return _UNSTORABLE.sub("\ufffd", text[:200])


def refuse_unstorable(value: Any, field: str) -> None:
    if isinstance(value, str) and _UNSTORABLE.search(value):
        raise Invalid(_printable(field), "Text may not contain a NUL character or a lone surrogate.")
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            inner = f"{field}.{key}" if field else str(key)
            refuse_unstorable(key, inner)
            refuse_unstorable(item, inner)


class StrictParser(Parser):
    def parse_body(self, request: HttpRequest) -> dict[str, Any]:
        body_limits.check(request.path, request.body)
        body = json.loads(request.body)
        if not isinstance(body, dict):
            raise Invalid("body", "Send a JSON object.")
        refuse_unstorable(body, "")
        return body

    def parse_querydict(
        self, data: MultiValueDict, list_fields: list[str], request: HttpRequest
    ) -> dict[str, Any]:
        query = super().parse_querydict(data, list_fields, request)
        refuse_unstorable(query, "")
        return query


def unreadable_body(request: HttpRequest, error: HttpError) -> HttpResponse:
    """django-ninja wraps whatever the parser raised."""
    cause = error.__cause__
    if isinstance(cause, Refusal):
        return problems.problem_for(cause)
    why = "it is nested too deeply" if isinstance(cause, RecursionError) else str(cause or error)
    return problems.problem(400, "invalid_json", f"The body is not valid JSON: {why}.")


def _describe(error: dict[str, Any]) -> dict[str, str]:
    source, *path = error["loc"]
    # A body's errors start with the name of the view's argument, which means nothing to the caller.
    field = ".".join(map(str, path[1:] if source == "body" else path)) or source
    message = error["msg"].removeprefix("Value error, ").rstrip(".") + "."
    if error["type"] == "extra_forbidden":
        message = "There is no such field. See /api/v1/docs."
    return {"field": _printable(field), "detail": message}


def invalid_fields(request: HttpRequest, failure: ValidationError) -> HttpResponse:
    errors = [_describe(error) for error in failure.errors[:MAX_ERRORS_SHOWN]]
    detail = " ".join(f"{error['field']}: {error['detail']}" for error in errors)
    return problems.problem(422, "invalid", detail, field=errors[0]["field"], errors=errors)
