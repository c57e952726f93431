"""Checks the `methods` and `paths` of a rule or a credential."""

from runtimes.base import request_rules
from sessions.core.errors import Invalid


def checked_methods(methods: list[str] | None) -> list[str]:
    try:
        return request_rules.normal_methods(methods or [])
    except ValueError as error:
        raise Invalid("methods", str(error)) from None


def checked_paths(paths: list[str] | None) -> list[str]:
    try:
        return request_rules.normal_paths(paths or [])
    except ValueError as error:
        raise Invalid("paths", str(error)) from None
