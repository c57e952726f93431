"""Checks on values that go into a session, whichever edge they came through."""

import re
from datetime import UTC, datetime

from django.utils import timezone

from sessions.core.errors import Invalid

MAX_NAME_LENGTH = 100
MAX_LABELS, MAX_LABEL_LENGTH = 64, 256
MAX_ENV_BYTES = 64 * 1024
MAX_PATH_BYTES = 4095
# One argument of a Linux program may have 128 KiB.
MAX_ARGUMENT_BYTES = 120 * 1024
MAX_COMMAND_BYTES = 4 * 1024 * 1024
MAX_SECONDS = 366 * 24 * 3600

_ENV_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# In a query, the database would take a key that is a number for an index.
_LABEL_KEY = re.compile(r"[A-Za-z][\w./-]{0,99}", re.ASCII)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def name(value: str) -> str:
    if len(value) > MAX_NAME_LENGTH or _CONTROL.search(value):
        raise Invalid("name", f"It may have at most {MAX_NAME_LENGTH} characters, and no control characters.")
    return value.strip()


def label_key(key: str, field: str = "labels") -> str:
    if not _LABEL_KEY.fullmatch(key):
        raise Invalid(
            field, f"The key {key[:100]!r} must be a letter, then up to 99 letters, digits or . / _ -"
        )
    return key


def labels(value: dict[str, str]) -> dict[str, str]:
    if len(value) > MAX_LABELS:
        raise Invalid("labels", f"A session may have at most {MAX_LABELS} labels.")
    for key, text in value.items():
        label_key(key)
        if len(text) > MAX_LABEL_LENGTH or "\0" in text:
            raise Invalid(
                "labels", f"The value of {key} may have at most {MAX_LABEL_LENGTH} characters, and no NUL."
            )
    return value


def env(value: dict[str, str]) -> dict[str, str]:
    for variable, text in value.items():
        if not _ENV_NAME.fullmatch(variable):
            raise Invalid("env", f"{variable[:100]!r} is not a variable's name: use letters, digits and _.")
        argument("env", text)
    if sum(len(variable) + len(text.encode()) + 2 for variable, text in value.items()) > MAX_ENV_BYTES:
        raise Invalid(
            "env", f"It may have at most {MAX_ENV_BYTES} bytes in all. Put larger values in a file."
        )
    return value


def argument(field: str, value: str, most_bytes: int = MAX_ARGUMENT_BYTES) -> str:
    """Text that a Linux program can be given."""
    if "\0" in value:
        raise Invalid(field, "It may not contain a NUL character.")
    if len(value.encode()) > most_bytes:
        raise Invalid(field, f"It may have at most {most_bytes} bytes.")
    return value


def user(value: str) -> str:
    if value not in ("user", "root"):
        raise Invalid("user", "It must be user or root.")
    return value


def seconds(field: str, value: int, *, least: int = 1) -> int:
    if not least <= value <= MAX_SECONDS:
        raise Invalid(field, f"It must be from {least} to {MAX_SECONDS} seconds.")
    return value


def utc(field: str, value: datetime) -> datetime:
    """For every time that a caller gives. An offset can take it outside what the database can hold."""
    if timezone.is_naive(value):
        raise Invalid(field, "Give the time with its zone, as in 2030-01-31T12:00:00Z.")
    try:
        return value.astimezone(UTC)
    except OverflowError:
        raise Invalid(field, "In UTC, it must be within the years 1 to 9999.") from None


def future(field: str, value: datetime) -> datetime:
    value = utc(field, value)
    if value.year >= 9999 or value <= timezone.now():
        raise Invalid(field, "It must be in the future, and before the year 9999.")
    return value
