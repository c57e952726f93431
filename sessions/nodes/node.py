"""Finding a session's node and calling it, with its errors turned into refusals."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NoReturn
from uuid import UUID

from django.conf import settings
from django.db.models import QuerySet

from runtimes.protocol import tls
from runtimes.protocol.client import NodeClient
from runtimes.protocol.errors import ErrorCode, NodeError
from runtimes.protocol.lifecycle import GetStatuses, Status
from runtimes.protocol.node import GetProcessInfo, OnlyFor, ProcessInfo
from sessions.core import errors, sql
from sessions.models import Node, Session
from sessions.nodes import loss

# The row of the node that the settings name. Without a bucket there is no other.
LOCAL = "local"
ROUTE_SECONDS = 1
IDENTIFY_SECONDS = 5

_REFUSALS: dict[ErrorCode, type[errors.Refusal]] = {
    "disk_full": errors.OutOfSpace,
    "file_not_found": errors.NotFound,
    "host_disk_full": errors.OutOfSpace,
    "image_wanted": errors.Unavailable,
    "node_error": errors.Unavailable,
    "node_slow": errors.Unavailable,
    "node_unavailable": errors.Unavailable,
    "not_on_node": errors.Unavailable,
    "offset_dropped": errors.OutOfRange,
    "output_dropped": errors.OutOfRange,
    "permission_denied": errors.Forbidden,
    "storage_unavailable": errors.Unavailable,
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


def listed() -> QuerySet[Node]:
    return Node.objects.exclude(name__startswith=Node.GONE).order_by("name")


def all_nodes() -> list[Node]:
    """An installation begins with the node that the settings name, if they name one."""
    found = list(sql.objects(Node, "WHERE name NOT LIKE %(gone)s ORDER BY name", gone=f"{Node.GONE}%"))
    return [Node.objects.get_or_create(name=LOCAL)[0]] if settings.NODE_ADDRESS and not found else found


class _Client(NodeClient):
    start = refusals()(NodeClient.start)
    call = refusals()(NodeClient.call)
    open = refusals()(NodeClient.open)


class _Unreachable(NodeClient):
    def __init__(self, code: str, detail: str) -> None:
        self._code, self._detail = code, detail

    def _send(self, request: object, timeout: float, *, reuse: bool = False) -> NoReturn:
        about = request.sessions if isinstance(request, GetStatuses) else [getattr(request, "session", None)]
        losses = loss.among([key for key in about if key]) if len(about) == 1 else {}
        raise errors.Unavailable(self._code, next((each.detail for each in losses.values()), self._detail))


class _Routes:
    """This process's copy of the rows. An old one does no harm, since each call says whom it is for."""

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._expires_at = 0.0

    def get(self) -> dict[str, Node]:
        if (now := time.monotonic()) >= self._expires_at:
            self._nodes, self._expires_at = {node.name: node for node in all_nodes()}, now + ROUTE_SECONDS
        return self._nodes

    def present(self, name: str) -> Node | None:
        """A node that has just been added, or has just returned, is found at once."""
        if (node := self.get().get(name)) is None or node.lost_at:
            self.forget()
            node = self.get().get(name)
        return node if node and not node.lost_at else None

    def forget(self) -> None:
        self._expires_at = 0


_routes = _Routes()
forget_routes = _routes.forget


def known_names() -> list[str]:
    return list(_routes.get()) if settings.HAS_BUCKET else [LOCAL]


def reachable_names() -> list[str]:
    """Of the nodes that were not lost a second ago."""
    if not settings.HAS_BUCKET:
        return [LOCAL]
    return [name for name, node in _routes.get().items() if not node.lost_at]


def is_lost(name: str) -> bool:
    return settings.HAS_BUCKET and _routes.present(name) is None


def losses_of(sessions: list[Session]) -> dict[UUID, loss.Loss]:
    """It makes no query unless one of their nodes is lost."""
    lost = set(filter(is_lost, {session.node_id for session in sessions}))
    # A row can say so before this process's routes do.
    return loss.among([each.pk for each in sessions if each.stranded or each.node_id in lost])


def require_not_stranded(session: Session) -> None:
    if found := losses_of([session]):
        raise errors.Unavailable("node_lost", found[session.pk].detail)


def node_named(name: str) -> NodeClient:
    if name == LOCAL and settings.NODE_ADDRESS and not settings.HAS_BUCKET:
        return _Client(settings.NODE_ADDRESS)
    if (node := _routes.present(name)) is None:
        what = "The node has been removed." if Node.is_gone(name) else f"The node {name} is lost."
        return _Unreachable("node_lost", what)
    return _client_for(node, OnlyFor(node.disk_id, node.name if node.url else None) if node.disk_id else None)


def _client_for(node: Node, only: OnlyFor | None) -> NodeClient:
    if place := tls.place_in(node.url):
        return _Client(tls.Address(*place, _tls_context(), node.certified_as), only)
    if settings.NODE_ADDRESS:
        return _Client(settings.NODE_ADDRESS, only)
    return _Unreachable("node_unavailable", f"STOCKADE_NODE_URL is none, so the node {node} has no address.")


_tls_context = cache(tls.client_context)


def unidentified(node: Node) -> NodeClient:
    """For whatever answers at its address, even if the row is lost or unsaved."""
    return _client_for(node, None)


def identify(node: Node, timeout: float = IDENTIFY_SECONDS) -> ProcessInfo:
    return unidentified(node).call(GetProcessInfo(), timeout)


def is_same(node: Node, info: ProcessInfo) -> bool:
    """The node that the settings name may call itself anything, and its disk is unknown at first."""
    return node.disk_id in ("", info.disk_id) and (not node.url or node.name == info.name)


def is_at_its_address(node: Node) -> bool:
    try:
        return is_same(node, identify(node))
    except errors.Unavailable:
        return False


def node_of(session: Session) -> NodeClient:
    return node_named(session.node_id)


def ids_by_node(sessions: Iterable[Session]) -> dict[str, list[UUID]]:
    ids = defaultdict(list)
    for session in sessions:
        ids[session.node_id].append(session.id)
    return ids


def by_node(sessions: Iterable[Session]) -> list[tuple[NodeClient, list[UUID]]]:
    """For a call about many sessions: each of their nodes, with the ids that it has."""
    return [(node_named(name), keys) for name, keys in ids_by_node(sessions).items()]


def status_of(session: Session) -> Status:
    return node_of(session).call(GetStatuses([session.id]))[session.id]
