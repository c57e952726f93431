"""One upload of a session or a checkpoint: beginning it, asking the node, and recording the outcome."""

from abc import ABC, abstractmethod
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from runtimes.drivers import DRIVERS
from runtimes.protocol.bucket import StoreCheckpoint, Stored, StoreSession
from sessions.core import locks
from sessions.core.errors import Refusal
from sessions.models import Checkpoint, CheckpointCopy, Session, StoredState
from sessions.nodes import node
from sessions.stored import images, keys, spending, states

MAX_RETRY_SECONDS = 60


def _after(seconds: float) -> datetime:
    return timezone.now() + timedelta(seconds=seconds)


class Upload(ABC):
    """`row` is as it was when the upload began."""

    row: Session | Checkpoint
    session_id: UUID
    state: StoredState

    @abstractmethod
    def is_needed(self) -> bool: ...

    @abstractmethod
    def find_base(self) -> UUID | None:
        """The stored state that most likely shares its data."""

    @abstractmethod
    def send(self) -> Stored | None:
        """None if there is nothing new to store."""

    @abstractmethod
    def commit(self, stored: Stored, now: Any) -> None: ...

    def next_store_at(self, now: Any) -> datetime | None:
        """After an upload that had nothing to store."""
        return None

    @property
    def rows(self) -> QuerySet[Any]:
        return type(self.row).objects.filter(pk=self.row.pk)

    @property
    def locks(self) -> tuple[locks.Lock, ...]:
        return locks.session(self.session_id), locks.stored(self.row.tenant_id, shared=True)

    def begin(self) -> None:
        """The caller holds its locks."""
        self.base = self.find_base()
        self.state = states.begin(self.row.tenant_id, self.row.node_id, self.row.pk, self.base)
        self.rows.update(upload=self.state.pk, store_at=timezone.now() + states.CLAIM)

    def run(self) -> bool:
        """False if it failed."""
        try:
            with states.renewed(self.state):
                if stored := self.send():
                    images.store_for(self.row, stored.origin)
                    self._note_cpu_features(stored)
            self._finish(stored)
        except Refusal as refusal:
            return not self._record_failure(refusal)
        finally:
            if self.state.state == StoredState.State.UPLOADING:
                states.abandon(self.state)
        return True

    def _note_cpu_features(self, stored: Stored) -> None:
        """A snapshot from an earlier release does not say, and may need all that its node has."""
        if stored.memory and "cpu_features" not in stored.origin:
            stored.origin = stored.origin | {"cpu_features": " ".join(self.row.node.cpu_features)}

    def _current(self) -> Any:
        """Its row, if this upload is still the one that counts."""
        locks.hold(*self.locks)
        return self.rows.filter(upload=self.state.pk, node=self.row.node_id, on_node=True).first()

    @transaction.atomic
    def _finish(self, stored: Stored | None) -> None:
        if not (now := self._current()):
            return
        self.rows.update(upload=None, store_failures=0, store_error="", store_at=self.next_store_at(now))
        if stored:
            self.commit(stored, now)

    def was_overtaken(self, now: Any) -> bool:
        return False

    @transaction.atomic
    def _record_failure(self, refusal: Refusal) -> bool:
        """False if it was no failure, but an order that came between."""
        if not (now := self._current()):
            return False
        if self.was_overtaken(now):
            self.rows.update(upload=None, store_at=self.next_store_at(now))
            return False
        retry_at = _after(min(MAX_RETRY_SECONDS, 2 ** min(now.store_failures, 10)))
        failures = now.store_failures + 1
        self.rows.update(upload=None, store_failures=failures, store_error=refusal.detail, store_at=retry_at)
        return True


class SessionUpload(Upload):
    row: Session

    def __init__(self, session: Session) -> None:
        self.row, self.session_id, self.facts = session, session.pk, dict[str, Any]()

    def is_needed(self) -> bool:
        session = self.row
        return session.can_be_stored and session.generation > 0 and session.on_node and not session.in_bucket

    def find_base(self) -> UUID | None:
        if self.row.stored_id or not self.row.parent_id:
            return self.row.stored_id
        # The checkpoint of a plain fork is erased once its copies have started.
        source = Checkpoint.objects.filter(pk=self.row.parent_id).values_list("stored", "session__stored")
        return next(filter(None, source.first() or ()), None)

    def send(self) -> Stored | None:
        session, last = self.row, self.row.stored
        status = node.status_of(session)
        frozen = status.running is not None and status.running.frozen
        cpu_seconds = status.outcome.meter.cpu_seconds if frozen else None
        if last and frozen and (last.generation, last.cpu_seconds) == (status.generation, cpu_seconds):
            return None
        self.facts = {"generation": status.generation, "cpu_seconds": cpu_seconds}
        # The node's own numbers: an order that was given up has never reached it.
        request = StoreSession(
            session.id, status.generation, status.operation, keys.ref_of(self.state), self.base
        )
        try:
            return node.node_of(session).call(request, states.TRANSFER_SECONDS)
        except Refusal as refusal:
            if refusal.code == "not_on_node" and not last and not spending.has_run(session):
                return None
            raise

    def was_overtaken(self, now: Session) -> bool:
        asleep, was_asleep = now.state in Session.ASLEEP, self.row.state in Session.ASLEEP
        return (now.generation, now.operation, asleep) != (
            self.row.generation,
            self.row.operation,
            was_asleep,
        )

    def next_store_at(self, now: Session) -> datetime | None:
        if now.state in Session.ASLEEP:
            return timezone.now() if self.was_overtaken(now) else None
        return _after(settings.STORE_SECONDS)

    def commit(self, stored: Stored, now: Session) -> None:
        if now.is_deleted or now.in_bucket:
            return
        latest = now.state in Session.ASLEEP and not self.was_overtaken(now) and not stored.running
        facts = self.facts | {"spent": not latest, "root_is_in_memory": stored.root_is_in_memory}
        committed = states.commit(self.state, stored, **facts)
        if committed:
            cached_until = timezone.now() if latest else None
            self.rows.update(
                stored=self.state, stored_at=self.state.taken_at, in_bucket=latest, cached_until=cached_until
            )
            states.release(now.stored_id)
        if not committed or (now.state in Session.ASLEEP and not latest):
            self.rows.update(store_at=_after(1))


class CheckpointUpload(Upload):
    row: Checkpoint

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.row, self.session_id = checkpoint, checkpoint.session_id

    def is_needed(self) -> bool:
        is_local = DRIVERS[self.row.runtime.get("driver", "gvisor")].has_local_volumes
        return is_local and self.row.on_node and not self.row.stored_id

    def find_base(self) -> UUID | None:
        session = self.row.session
        earlier = session.checkpoints.exclude(stored=None).order_by("-created_at").first()
        if earlier and not (session.stored_at and session.stored_at > earlier.created_at):
            return earlier.stored_id
        return SessionUpload(session).find_base()

    def send(self) -> Stored:
        request = StoreCheckpoint(self.row.id, keys.ref_of(self.state), self.base)
        return node.node_named(self.row.node_id).call(request, states.TRANSFER_SECONDS)

    def was_overtaken(self, now: Checkpoint) -> bool:
        return now.state != Checkpoint.State.READY

    def commit(self, stored: Stored, now: Checkpoint) -> None:
        if self.was_overtaken(now):
            return
        if states.commit(self.state, stored, generation=now.generation):
            self.rows.update(stored=self.state)
            CheckpointCopy.objects.create(checkpoint=now, node_id=now.node_id, cached_until=timezone.now())
        else:
            self.rows.update(store_at=timezone.now())
