"""The log of web, worker and node: one line for each record, with no secret. It imports no Django."""

import json
import logging
import os
import re
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from runtimes.base.tools import SetupError

LEVELS = ("debug", "info", "warning", "error")
# The libraries stay at warning. Below it Celery tells of every beat, and Daphne of every path.
OWN_PACKAGES = ("console", "sessions", "runtimes")

_SECRET = re.compile(r"(/login/link/|/invitations/|stk_|[?&]signature=)[^\s/?<'\"\\]+")
_BARE_VALUE = re.compile(r"[\w./:<>@+-]+", re.ASCII)

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def _hide_secrets(text: str) -> str:
    return _SECRET.sub(r"\1[hidden]", text)


def _printable(text: str) -> str:
    """A line break in someone's text could forge a record, and an escape could drive a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


class _Formatter(logging.Formatter):
    def fields(self, record: logging.LogRecord) -> dict[str, Any]:
        """What the caller passed as `extra={"fields": ...}`, and the request that it happened in."""
        fields = getattr(record, "fields", {}) | {"request_id": request_id.get()}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return {name: value for name, value in fields.items() if value is not None}


class TextFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [f"{self.formatTime(record)} {record.levelname} {record.name}: {record.getMessage()}"]
        for name, value in self.fields(record).items():
            bare = _BARE_VALUE.fullmatch(text := str(value))
            words.append(f"{name}={text if bare else json.dumps(text, ensure_ascii=False)}")
        return _printable(_hide_secrets(" ".join(words)))


class JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        return _hide_secrets(json.dumps(line | self.fields(record), default=str))


FORMATTERS = {"text": TextFormatter, "json": JsonFormatter}


def _choice(name: str, choices: tuple[str, ...], default: str) -> str:
    text = os.environ.get(name, "").strip()
    if text and text.lower() not in choices:
        raise SetupError(f"{name} must be one of {', '.join(choices)}, not {text!r}.")
    return text.lower() or default


def chosen_format() -> str:
    return _choice("STOCKADE_LOG_FORMAT", tuple(FORMATTERS), "text")


def _is_not_a_health_poll(record: logging.LogRecord) -> bool:
    """Django logs each 503 as an error. /healthz logs its own changes of state instead."""
    path = getattr(getattr(record, "request", None), "path", None)
    return (path, getattr(record, "status_code", None)) != ("/healthz", 503)


def configuration() -> dict[str, Any]:
    """For `logging.config.dictConfig`."""
    level = _choice("STOCKADE_LOG_LEVEL", LEVELS, "warning").upper()
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"line": {"()": FORMATTERS[chosen_format()]}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line", "level": level}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {
            **{package: {"level": level} for package in OWN_PACKAGES},
            # Django warns of each 4xx with its path, and the path of a sign-in link is a secret.
            "django.request": {"level": "ERROR", "filters": [_is_not_a_health_poll]},
            "django.security.csrf": {"level": "ERROR"},
        },
    }
