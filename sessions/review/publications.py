"""Asking for a session's /output to be imported for review."""

import posixpath
import time
from contextlib import suppress
from functools import partial

from celery import current_app
from django.conf import settings
from django.db import transaction
from kombu.exceptions import OperationalError

from runtimes.base.importer import Budget
from runtimes.protocol.files import CopyOutput, CopySummary
from sessions import admission
from sessions.capacity import storage
from sessions.core import audit, locks, slots, validation
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Invalid, Refusal, TooMany
from sessions.core.idempotency import Once, without_key
from sessions.lifecycle import operations, seeds
from sessions.models import Artifact, Publication, Session
from sessions.nodes.node import node_named, require_not_stranded
from sessions.stored import fetching

State = Publication.State

MAX_PATHS = 1000
MAX_NOTE_LENGTH = 2000
MAX_IMPORTING = 4
# For each session, as a multiple of what one publication may have.
MAX_PENDING_PUBLICATIONS = 5
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.005, 0.1


def _tidy_paths(requested: list[str]) -> list[str]:
    if not 0 < len(requested) <= MAX_PATHS:
        raise Invalid("paths", f"Name 1 to {MAX_PATHS} files or folders, or leave it out for all of /output.")
    paths = set()
    for text in requested:
        path = posixpath.normpath(
            posixpath.join("/output", validation.argument("paths", text, validation.MAX_PATH_BYTES))
        )
        if not path.startswith("/output/"):
            raise Invalid(
                "paths", f"{text[:100]!r} is not below /output. Leave `paths` out to take all of it."
            )
        paths.add(path.removeprefix("/output/"))
    return sorted(path for path in paths if not any(path.startswith(f"{other}/") for other in paths))


def record_publication(
    session: Session, *, actor: Actor, paths: list[str] | None = None, note: str = ""
) -> Publication:
    """The caller holds the transaction. The worker does the rest."""
    if len(note) > MAX_NOTE_LENGTH:
        raise Invalid("note", f"It may have at most {MAX_NOTE_LENGTH} characters.")
    locks.hold(locks.session(session.pk))
    operations.require_not_ended(session)
    operations.require_not_quarantined(session)
    if not session.generation:
        raise Conflict("session_not_started", "The session has not run yet, so it has nothing to publish.")
    seeds.require_none(session)
    admission.readmit(session)
    if session.publications.filter(state=State.IMPORTING).count() >= MAX_IMPORTING:
        raise TooMany(
            "too_many_publications", f"The session has {MAX_IMPORTING} imports under way. Wait for one."
        )
    most_pending = MAX_PENDING_PUBLICATIONS * settings.MAX_PUBLISHED_FILES
    if session.artifacts.filter(state=Artifact.State.PENDING).count() >= most_pending:
        raise TooMany(
            "too_many_pending", f"The session has {most_pending} artifacts waiting. Have them reviewed first."
        )
    publication = session.publications.create(
        generation=session.generation,
        actor=actor.name,
        paths=None if paths is None else _tidy_paths(paths),
        note=note,
        copy_bytes=0,
    )
    audit.record("publication_requested", session, actor=actor, publication=str(publication.id))
    transaction.on_commit(partial(wake_importer, publication), robust=True)
    return publication


def publish(
    session: Session,
    *,
    actor: Actor,
    paths: list[str] | None = None,
    note: str = "",
    once: Once | None = None,
    wait_seconds: float = operations.WAIT_SECONDS,
) -> Publication:
    """Works on a running or a suspended session, and wakes neither."""
    deadline = time.monotonic() + wait_seconds
    operations.settle(session, operations.WAKE_SECONDS)
    require_not_stranded(session)
    if session.state in (Session.State.STARTING, Session.State.RESUMING):
        raise Conflict("session_busy", f"The session is still {session.state}. Try again in a moment.")
    # Not for a job, whose files must not be lost for this: its import fails, and its session is kept.
    storage.require_room(session.tenant)
    create = partial(record_publication, session, actor=actor, paths=paths, note=note)
    publication, new = (once or without_key(actor)).make(Publication, create)
    if new:
        # Now, not when a worker is free, so that the caller's next command comes after the copy.
        with suppress(Refusal):
            copy_output(publication, timeout=max(deadline - time.monotonic(), MAX_POLL_SECONDS))
    return wait_for(publication, deadline - time.monotonic())


def wait_for(publication: Publication, seconds: float) -> Publication:
    began = time.monotonic()
    importing = Publication.objects.filter(pk=publication.pk, state=State.IMPORTING)
    while publication.state == State.IMPORTING and not slots.client_gone():
        if (waited := time.monotonic() - began) >= seconds:
            break
        # The wait runs over by a tenth at most, and a long one costs little.
        slots.pause(min(max(waited / 10, MIN_POLL_SECONDS), MAX_POLL_SECONDS))
        if not importing.exists():
            publication.refresh_from_db()
    return publication


def copy_output(publication: Publication, *, timeout: float) -> CopySummary:
    """Whatever wakes or suspends the session meanwhile: the node takes it between two orders."""
    session, budget = publication.session, Budget(settings.MAX_PUBLISHED_FILES, settings.MAX_PUBLISHED_BYTES)
    request = CopyOutput(session.id, publication.id, publication.paths, budget)
    row = Publication.objects.filter(pk=publication.pk)
    if publication.node_id:
        summary = node_named(publication.node_id).call(request, timeout)
    else:
        summary = fetching.read(
            session, lambda client: client.call(request, timeout), whole=True, timeout=timeout
        )
        publication.node_id = session.node_id
        row.filter(node=None).update(node=session.node_id)
    taken = {"copy_bytes": summary.size, "generation": summary.generation or publication.generation}
    if not row.filter(state=State.IMPORTING).update(**taken):
        # The worker was quicker. If it had dropped its copy already, this call has made another.
        row.filter(copy_bytes=None).update(copy_bytes=0)
    return summary


def wake_importer(publication: Publication) -> None:
    """While the broker is away, the reconciler tries again on each pass."""
    with suppress(OperationalError):
        current_app.send_task("sessions.tasks.import_publication", [publication.id.hex], expires=3)
