"""How large a request's body may be."""

import re

from django.conf import settings

from console.common.request_bodies import is_upload
from sessions.core.errors import TooLarge

MAX_STRINGS = 10_000

_TAKES_A_COMMAND = re.compile(r"/api/v1/sessions/[^/]+/commands|/mcp/?|/process\.Process/Start")
# Were the closing quote required, a string without one would be searched again from each quote inside it.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def limit_for(method: str, path: str) -> int:
    if is_upload(method, path):
        return settings.MAX_UPLOAD_BYTES
    takes_a_command = method == "POST" and _TAKES_A_COMMAND.fullmatch(path)
    return settings.MAX_COMMAND_BODY_BYTES if takes_a_command else settings.MAX_BODY_BYTES


def check(path: str, body: bytes) -> None:
    """The larger limit applies only to strings: as much of `[[],[],...]` would parse into a gigabyte."""
    max_bytes = settings.MAX_BODY_BYTES
    if len(body) <= max_bytes:
        return
    if not _TAKES_A_COMMAND.fullmatch(path):
        raise TooLarge("body_too_large", f"This route takes a body of at most {max_bytes} bytes.")
    if len(_STRING.sub(b'""', body, count=MAX_STRINGS)) > max_bytes:
        raise TooLarge("body_too_large", f"Apart from a command's text, a body may have {max_bytes} bytes.")
