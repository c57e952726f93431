"""Calling the node, with its refusals put as our own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings

from runtimes.protocol.client import DEFAULT_SECONDS, Call, NodeClient
from runtimes.protocol.wire import Fields, NodeError
from sessions.core import errors
from sessions.models import Node, Session

LOCAL = "local"

_REFUSALS: dict[str, type[errors.Refusal]] = {
    "disk_full": errors.OutOfSpace,
    "file_not_found": errors.NotFound,
    "host_disk_full": errors.OutOfSpace,
    "node_error": errors.Unavailable,
    "node_slow": errors.Unavailable,
    "node_unavailable": errors.Unavailable,
    "offset_dropped": errors.OutOfRange,
    "output_dropped": errors.OutOfRange,
    "permission_denied": errors.Forbidden,
    "too_large": errors.TooLarge,
    "too_many_commands": errors.TooMany,
    "too_many_processes": errors.TooMany,
    "too_many_shells": errors.TooMany,
    "too_many_streams": errors.TooMany,
    "too_many_terminals": errors.TooMany,
    "too_many_watches": errors.TooMany,
    "watch_not_found": errors.NotFound,
}
_WRONG_FIELDS = {"bad_cwd": "cwd", "bad_path": "path", "unknown_user": "user"}


class NotRunning(errors.Conflict):
    """The node has no running sandbox of this generation, whatever the database says."""


def refusal_for(error: NodeError) -> errors.Refusal:
    if error.code == "not_running":
        return NotRunning(error.code, error.detail)
    if field := _WRONG_FIELDS.get(error.code):
        return errors.Invalid(field, error.detail, code=error.code)
    return _REFUSALS.get(error.code, errors.Conflict)(error.code, error.detail)


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except NodeError as error:
        raise refusal_for(error) from None


def local_node() -> Node:
    return Node.objects.get_or_create(name=LOCAL)[0]


def client() -> NodeClient:
    return NodeClient(settings.NODE_ADDRESS)


def ask(
    name: str, session: Session | None = None, /, *, patience: float = DEFAULT_SECONDS, **arguments: Any
) -> Fields:
    if session:
        arguments["session"] = session.id.hex
    with refusals():
        return client().call(name, patience=patience, **arguments)


def begin(name: str, session: Session, /, **arguments: Any) -> tuple[Fields, Call]:
    """Open a call that streams. Returns its first answer, and the call for the caller to go on with."""
    with refusals():
        call = client().open(name, session=session.id.hex, **arguments)
        try:
            return call.reply(), call
        except BaseException:
            call.close()
            raise
