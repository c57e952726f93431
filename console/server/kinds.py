"""Which reserve of slots a request may fall back on. A wrong guess cannot take it past that reserve."""

import re
from typing import Any

from sessions.core.slots import Kind

_STOP = re.compile(r"DELETE .*|POST .*/(cancel|suspend|delete|close|revoke|pause|SendSignal)")
_STREAM = re.compile(r".*(/stream|/output|/files|/content|/download|/recording|\.csv)")
_WAITS = re.compile(rb"wait_seconds=(?!0(&|$))")


def kind_of(scope: dict[str, Any]) -> Kind:
    method, path = scope.get("method"), scope["path"]
    if _STOP.fullmatch(f"{method} {path}"):
        return Kind.STOP
    is_long = _STREAM.fullmatch(path) or _WAITS.search(scope["query_string"])
    return Kind.READ if method in ("GET", "HEAD") and not is_long else Kind.WAIT
