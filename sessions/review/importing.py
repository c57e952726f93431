"""The worker's half of a publication: check the stable copy, store it, and queue what is new for review."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from tempfile import SpooledTemporaryFile
from typing import IO, Never

from django.conf import settings
from django.db import connection, transaction
from django.db.models import Count, F, Q, QuerySet, Sum
from django.utils import timezone

from runtimes.base import disk_space
from runtimes.protocol.client import Call, NodeClient
from runtimes.protocol.files import CopySummary, DropCopies, FileHeader, ReadCopy, Skipped
from sessions import admission
from sessions.capacity import storage
from sessions.content import blobs, transfers
from sessions.core import audit, locks
from sessions.core.actors import SYSTEM
from sessions.core.errors import Conflict, Refusal, Unavailable
from sessions.formats.inspection import documents, findings
from sessions.models import Artifact, Job, Node, Publication, Session, Tenant, Transfer
from sessions.nodes import node
from sessions.review import publications

State = Publication.State

CLAIM_SECONDS = 6
MAX_ATTEMPTS = 5
MAX_AT_ONCE_PER_TENANT = 2
COPY_SECONDS = 3600
BATCH_FILES, BATCH_BYTES = 500, 8 * 1024 * 1024
MAX_SKIPPED_LISTED = 2000


@dataclass(frozen=True)
class _File:
    entry: FileHeader
    sha256: str
    content: IO[bytes]


class _Unchanged(Skipped):
    artifact: str


def _unclaimed() -> QuerySet[Publication]:
    return Publication.objects.filter(
        Q(claimed_until=None) | Q(claimed_until__lt=timezone.now()), state=State.IMPORTING
    )


def wake_unclaimed() -> None:
    """For those whose task was lost, had to wait, or whose worker was killed."""
    for publication in _unclaimed().order_by("created_at")[:50]:
        if _may_start(publication):
            publications.wake_importer(publication)


def _may_start(publication: Publication) -> bool:
    importing = Publication.objects.filter(state=State.IMPORTING)
    # In order for each session, or an older version of a file could supersede a newer one.
    if importing.filter(session=publication.session_id, created_at__lt=publication.created_at).exists():
        return False
    busy = list(importing.filter(claimed_until__gte=timezone.now()).values_list("session__tenant", flat=True))
    return (
        len(busy) < settings.MAX_IMPORTS
        and busy.count(publication.session.tenant_id) < MAX_AT_ONCE_PER_TENANT
    )


def _claim_end() -> dict[str, object]:
    return {"claimed_until": timezone.now() + timedelta(seconds=CLAIM_SECONDS)}


@contextmanager
def _keeping_claim(row: QuerySet[Publication]) -> Iterator[None]:
    finished = threading.Event()

    def extend() -> None:
        while not finished.wait(CLAIM_SECONDS / 3):
            row.update(**_claim_end())
        connection.close()

    threading.Thread(target=extend, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def import_publication(publication_id: str) -> None:
    row = Publication.objects.filter(pk=publication_id, state=State.IMPORTING)
    with transaction.atomic():
        locks.hold(locks.named("imports"))
        publication = (
            _unclaimed().filter(pk=publication_id).select_related("session__tenant", "session__owner").first()
        )
        if publication is None or not _may_start(publication):
            return
        row.update(attempts=F("attempts") + 1, reason="", reason_detail="", **_claim_end())
    try:
        with _keeping_claim(row):
            _import(publication)
    except Unavailable as refusal:
        if refusal.code == "node_lost":
            _wait_or_give_up(publication)
            return
        # The node or the bucket being away is no fault of this publication's.
        row.update(attempts=F("attempts") - int(refusal.code in ("node_unavailable", "storage_unavailable")))
        return
    except Refusal as refusal:
        _give_up(publication, refusal.code, refusal.detail)
    except OSError as error:
        _give_up(publication, "import_failed", f"The files could not be stored: {error.strerror}.")
    _drop_copy(publication, timeout=COPY_SECONDS)


def _wait_or_give_up(publication: Publication) -> None:
    """Its copy is on a lost node. It waits for as long as its session does."""
    session = publication.session
    lost = node.losses_of([session]).get(session.pk)
    if lost and lost.may_return and publication.node_id in (None, session.node_id):
        detail = "Its node is lost. It goes on if the node returns, and fails if the session is recovered."
        waiting = Publication.objects.filter(pk=publication.pk, state=State.IMPORTING)
        waiting.update(attempts=F("attempts") - 1, reason="node_lost", reason_detail=detail)
    else:
        _give_up(publication, "node_lost", "The node that had its files was lost. Publish them again.")


def drop_finished_copies() -> None:
    """For those whose worker was killed, or whose node was away."""
    finished = Publication.objects.filter(copy_bytes__isnull=False).exclude(state=State.IMPORTING)
    for publication in finished.select_related("session").defer("skipped").order_by("?")[:10]:
        _drop_copy(publication, timeout=1)


def _node_with_copy(publication: Publication) -> NodeClient:
    return node.node_named(publication.node_id or publication.session.node_id)


def _drop_copy(publication: Publication, *, timeout: float) -> None:
    with suppress(Refusal):
        if not Node.is_gone(publication.node_id or publication.session.node_id):
            _node_with_copy(publication).call(DropCopies(publication.session_id, [publication.id]), timeout)
        Publication.objects.filter(pk=publication.pk).update(copy_bytes=None)


def _import(publication: Publication) -> None:
    if publication.attempts >= MAX_ATTEMPTS:
        raise Conflict(
            "import_failed",
            f"The import was interrupted {MAX_ATTEMPTS} times. The worker's log has the cause.",
        )
    session = publication.session
    scanner = documents.Scanner(session.tenant_id)
    summary = publications.copy_output(publication, timeout=COPY_SECONDS)
    # The transfer has no charge of its own: that of the copy covers these bytes.
    with transfers.storing(session.tenant) as transfer:
        with (
            _node_with_copy(publication).open(ReadCopy(session.id, publication.id))[1] as call,
            node.refusals(),
        ):
            for batch in _batches(call):
                unchanged = _stage(session, _store(publication, batch, transfer, scanner), transfer)
                summary.skipped += unchanged[: max(0, MAX_SKIPPED_LISTED - len(summary.skipped))]
                summary.skipped_count += len(unchanged)
        blobs.flush()
        _commit(publication, summary, transfer)


def _batches(call: Call[Never, FileHeader | bytes | None]) -> Iterator[list[_File]]:
    batch: list[_File] = []
    size = 0
    while isinstance(entry := call.receive(), FileHeader):
        # One copy of our own is hashed, inspected and stored, so all three agree. `_store` closes it.
        content = SpooledTemporaryFile(BATCH_BYTES, dir=str(settings.LAYOUT.data))  # noqa: SIM115
        disk_space.require_room(settings.LAYOUT.data, entry.size)
        digest = hashlib.sha256()
        while content.tell() < entry.size and isinstance(chunk := call.receive(), bytes):
            content.write(chunk)
            digest.update(chunk)
        batch.append(_File(entry, digest.hexdigest(), content))
        size += entry.size
        if len(batch) >= BATCH_FILES or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _store(
    publication: Publication, batch: list[_File], transfer: Transfer, scanner: documents.Scanner
) -> list[Artifact]:
    try:
        artifacts = [_inspected(publication, file, scanner) for file in batch]
        transfers.store(transfer, ((file.sha256, file.entry.size, file.content) for file in batch))
    finally:
        for file in batch:
            file.content.close()
    return artifacts


def _inspected(publication: Publication, file: _File, scanner: documents.Scanner) -> Artifact:
    path, size = file.entry.path, file.entry.size
    file.content.seek(0)
    report = findings.inspect(path, file.content, size, executable=file.entry.executable, scanner=scanner)
    return Artifact(
        publication=publication,
        session=publication.session,
        path=path,
        size=size,
        sha256=file.sha256,
        media_type=report.media_type,
        findings=[asdict(finding) for finding in report.findings],
        created_at=timezone.now(),
    )


def _stage(session: Session, artifacts: list[Artifact], transfer: Transfer) -> list[_Unchanged]:
    """Write the rows of those that are new, for `_commit` to reveal. Returns the others, as skipped."""
    earlier = session.artifacts.filter(path__in=[artifact.path for artifact in artifacts])
    versions = earlier.exclude(state=Artifact.State.SUPERSEDED).order_by("path", "created_at")
    latest = {row.path: row for row in versions.values_list("path", "id", "sha256", "expired", named=True)}
    fresh, unchanged = [], []
    for artifact in artifacts:
        last = latest.get(artifact.path)
        if last and last.sha256 == artifact.sha256 and not last.expired:
            unchanged.append(_Unchanged(path=artifact.path, reason="unchanged", artifact=str(last.id)))
        else:
            artifact.staged_in = transfer
            fresh.append(artifact)
    if fresh:
        with transaction.atomic():
            transfers.require_alive(transfer)
            Artifact.with_staged.bulk_create(fresh)
    return unchanged


@transaction.atomic
def _commit(publication: Publication, summary: CopySummary, transfer: Transfer) -> None:
    """Other writers wait for this, so it has a few statements, however many files there are."""
    session, skipped = (
        publication.session,
        {"skipped": summary.skipped, "skipped_count": summary.skipped_count},
    )
    locks.hold(locks.tenant(session.tenant_id), locks.session(session.pk))
    row = Publication.objects.filter(pk=publication.pk, state=State.IMPORTING)
    if not row.update(state=State.DONE, copy_bytes=0, **skipped):
        return
    if Job.objects.filter(publication=publication).exclude(state__in=Job.UNFINISHED).exists():
        raise Conflict("job_ended", "Its job was cancelled, or ran out of time.")
    admission.admit(session.tenant, session.owner)
    session.tenant.refresh_from_db()
    staged = Artifact.with_staged.filter(staged_in=transfer)
    fresh = staged.aggregate(count=Count("pk"), size=Sum("size"))
    replaced = session.artifacts.filter(state=Artifact.State.PENDING, path__in=staged.values("path"))
    superseded, auto_approved = replaced.update(state=Artifact.State.SUPERSEDED), 0
    if session.tenant.auto_approve:
        auto_approved = staged.filter(findings=[]).update(
            staged_in=None, state=Artifact.State.APPROVED, decided_by=SYSTEM.name, decided_at=timezone.now()
        )
    staged.update(staged_in=None)
    transfers.commit(transfer)
    if fresh["count"]:
        # Other imports may add nothing. If each counted the others' copies, all could fail where one fits.
        copies = Publication.objects.filter(copy_bytes__isnull=False, session__tenant=session.tenant_id)
        storage.require_room(
            session.tenant, fresh["size"] - (copies.aggregate(sum=Sum("copy_bytes"))["sum"] or 0)
        )
        Tenant.objects.filter(pk=session.tenant_id).update(artifact_bytes=F("artifact_bytes") + fresh["size"])
    audit.record(
        "publication_done",
        session,
        actor=SYSTEM,
        publication=str(publication.id),
        artifacts=fresh["count"],
        superseded=superseded,
        skipped=summary.skipped_count,
        auto_approved=auto_approved,
    )


@transaction.atomic
def _give_up(publication: Publication, reason: str, detail: str) -> None:
    state = State.QUARANTINED if reason == "fence_unconfirmed" else State.FAILED
    locks.hold(locks.session(publication.session_id))
    row = Publication.objects.filter(pk=publication.pk, state=State.IMPORTING)
    if row.update(state=state, reason=reason, reason_detail=detail):
        audit.record(
            f"publication_{state}",
            publication.session,
            actor=SYSTEM,
            publication=str(publication.id),
            reason=reason,
        )
