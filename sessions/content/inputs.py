"""Giving a new session its own read-only copy of some uploads."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from uuid import UUID

from django.db import connection
from django.db.models import QuerySet

from runtimes.protocol.files import FileHeader, StoreInput
from runtimes.terminal.safe_text import label
from sessions.content import blobs, uploads
from sessions.core import sql
from sessions.core.actors import Actor
from sessions.core.errors import Invalid, NotFound, Refusal, Unavailable
from sessions.formats.archives import links
from sessions.formats.archives.entries import BadArchive
from sessions.models import Session, UploadedFile
from sessions.nodes import node
from sessions.nodes.node import node_of

MAX_INPUTS = 100
CHUNK_BYTES = 1024 * 1024
# Small inputs arrive within this, so their start need not wait for its next try.
QUICK_DELIVERY_SECONDS = 0.2

log = logging.getLogger(__name__)


def attach(session: Session, upload_ids: list[str], *, actor: Actor) -> None:
    """The caller holds the transaction that makes the session."""
    if len(upload_ids) > MAX_INPUTS:
        raise Invalid("inputs", f"A session may have at most {MAX_INPUTS} uploads.")
    chosen = set()
    for upload_id in upload_ids:
        try:
            if (upload := uploads.upload_for(actor, upload_id)).tenant_id != session.tenant_id:
                raise NotFound("not_found", "")
        except NotFound:
            raise Invalid("inputs", f"You have no upload {upload_id[:40]!r} in {session.tenant}.") from None
        chosen.add(upload)
    if sum(upload.size for upload in chosen) > session.limits["disk_mb"] * 1024 * 1024:
        raise Invalid("inputs", "The uploads are larger than the session's disk. Raise limits.disk_mb.")
    if len(chosen) > 1:
        _require_one_tree(UploadedFile.objects.filter(upload__in=chosen))
    session.inputs.set(chosen)


def _require_one_tree(files: QuerySet[UploadedFile]) -> None:
    found = list(files.exclude(target="").values_list("path", "target", "target_folder"))
    folders = {f"{folder}/" for _, _, folder in found if folder}
    _require_no_clash([*files.values_list("path", flat=True), *folders])
    # A link that stays within its own upload may leave by way of another upload's.
    try:
        links.require_inside({path: target for path, target, _ in found}, "Leave one of the uploads out.")
    except BadArchive as error:
        raise Invalid("inputs", f"With these uploads together, {error}") from None


def _require_no_clash(paths: list[str]) -> None:
    ordered = sorted(path.split("/") for path in paths)
    for path, following in pairwise(ordered):
        if following[: len(path)] == path:
            raise Invalid(
                "inputs", f"Two of the uploads have {label('/'.join(path))}. Rename one, or leave it out."
            )


def upload_ids_of(ids: tuple[UUID, ...]) -> defaultdict[UUID, list[UUID]]:
    """By session."""
    found = defaultdict(list)
    statement = "SELECT session_id, upload_id FROM sandboxes_upload_sessions WHERE session_id IN %(ids)s"
    for session_id, upload_id in sql.rows(statement, ids=ids):
        found[UUID(str(session_id))].append(UUID(str(upload_id)))
    return found


def delivered(session: Session, on_failure: Callable[[Session], object]) -> bool:
    """Whether the node has the copy. If not, and nothing is sending it, a thread starts to."""
    if not upload_ids_of((session.pk,)):
        return True
    status = node.status_of(session)
    if status.has_input or status.busy:
        return status.has_input
    (sending := threading.Thread(target=_deliver, args=[session.pk, on_failure], daemon=True)).start()
    sending.join(QUICK_DELIVERY_SECONDS)
    return node.status_of(session).has_input


def _deliver(session_id: UUID, on_failure: Callable[[Session], object]) -> None:
    session = Session.objects.get(pk=session_id)
    try:
        _send(session)
    except Unavailable:
        pass
    except (Refusal, OSError) as error:
        log.warning("Session %s cannot be given its uploads: %s", session.id, error)
        on_failure(session)
    finally:
        connection.close()


def _send(session: Session) -> None:
    needed, call = node_of(session).open(StoreInput(session.id))
    with call, node.refusals():
        if not needed:
            return
        for file in list(UploadedFile.objects.filter(upload__sessions=session)):
            call.send(FileHeader(file.path, file.size, file.executable, file.target, file.target_folder))
            if file.target:
                continue
            with blobs.open_content(session.tenant_id, file.sha256) as content:
                while chunk := content.read(CHUNK_BYTES):
                    call.send(chunk)
        call.send(None)
        call.receive()
