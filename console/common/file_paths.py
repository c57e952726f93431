"""The `path` of a request about a sandbox's files."""

from urllib.parse import parse_qsl

from django.http import HttpRequest


def requested_path(request: HttpRequest, default: str = "") -> str:
    """Its exact bytes. `request.GET` has U+FFFD for those that are not UTF-8, which names another file."""
    query = parse_qsl(request.META["QUERY_STRING"], keep_blank_values=True, errors="surrogateescape")
    return dict(query).get("path", default)
