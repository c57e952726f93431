"""Finding a session's node and calling it, with its errors turned into refusals."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from urllib.parse import urlsplit
from uuid import UUID

from django.conf import settings

from runtimes.protocol import tls
from runtimes.protocol.client import NodeClient
from runtimes.protocol.errors import ErrorCode, NodeError
from runtimes.protocol.lifecycle import GetStatuses, Status
from sessions.core import errors, sql
from sessions.models import Node, Session

LOCAL = "local"

_REFUSALS: dict[ErrorCode, type[errors.Refusal]] = {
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
    "too_many_comparisons": errors.TooMany,
    "too_many_processes": errors.TooMany,
    "too_many_shells": errors.TooMany,
    "too_many_streams": errors.TooMany,
    "too_many_terminals": errors.TooMany,
    "too_many_watches": errors.TooMany,
    "watch_not_found": errors.NotFound,
}
_WRONG_FIELDS: dict[ErrorCode, str] = {"bad_cwd": "cwd", "bad_path": "path", "unknown_user": "user"}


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
    found = sql.objects(Node, "WHERE name = %(name)s", name=LOCAL)
    return found[0] if found else Node.objects.get_or_create(name=LOCAL)[0]


class _Client(NodeClient):
    start = refusals()(NodeClient.start)
    call = refusals()(NodeClient.call)
    open = refusals()(NodeClient.open)


def node_named(name: str) -> NodeClient:
    if name == LOCAL:
        return _Client(settings.NODE_ADDRESS)
    if not (found := sql.rows("SELECT url FROM sandboxes_node WHERE name = %(name)s", name=name)):
        raise errors.Unavailable("node_unavailable", f"The node {name} has been removed.")
    return _Client(_address_at(found[0][0]))


@cache
def _address_at(url: str) -> tls.Address:
    parts = urlsplit(url)
    return tls.Address(parts.hostname or "", parts.port or tls.DEFAULT_PORT, tls.client_context())


def node_of(session: Session) -> NodeClient:
    return node_named(session.node_id)


def by_node(sessions: Iterable[Session]) -> list[tuple[NodeClient, list[UUID]]]:
    """For a call about many sessions: each of their nodes, with the ids that it has."""
    ids = defaultdict(list)
    for session in sessions:
        ids[session.node_id].append(session.id)
    return [(node_named(name), keys) for name, keys in ids.items()]


def status_of(session: Session) -> Status:
    return node_of(session).call(GetStatuses([session.id]))[session.id]
