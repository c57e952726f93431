"""The locks that keep what a transaction has read true until it commits.

SQLite runs one write transaction at a time, so there these cost nothing. On PostgreSQL transactions run side
by side, and each statement sees whatever has been committed by then. So:

1. One conditional update needs no lock, and neither does an insert that depends on nothing that was read.
   `filter(...).delete()` is not conditional if other rows can refer to these: Django reads them first.
2. Otherwise `hold` what the change concerns, and only then read it. An object from before may be out of date.
3. Take locks in the order of `Kind`, several of one kind in one call, and the exclusive one before the shared
   one. Asking again for a lock that is held is free, so the outermost function names all that it will need.
4. An UPDATE or a DELETE locks its rows too. Hold a row's lock before changing it together with another row.
   A session's grants and checkpoints are under its tenant's lock, or under that shared and its own.
5. Call no node, bucket or other server while holding one. Use `transaction.on_commit`.

A row that the transaction has made itself may be locked at any time, since no other can see it.
With STOCKADE_STRICT_LOCKS, as in the tests, a breach of rule 3 raises, on SQLite too.
"""

import enum
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple
from uuid import UUID

from django.db import connection, transaction
from django.db.models import QuerySet
from django.db.models.signals import post_save
from django.dispatch import receiver

from runtimes.base.databases import advisory_number
from sessions.models import Node, Session, Tenant, User

STRICT = bool(os.environ.get("STOCKADE_STRICT_LOCKS"))

log = logging.getLogger(__name__)


class Kind(enum.IntEnum):
    # What makes two requests the same one, such as an idempotency key.
    REQUEST = enum.auto()
    # For an operator's rare change that reaches everywhere. Every later kind holds it shared.
    EVERYTHING = enum.auto()
    # Which accounts and tenants there are, and who has which role.
    PEOPLE = enum.auto()
    # One account's password, second factor, identity, links and tokens.
    PERSON = enum.auto()
    # Its members, rules, credentials, templates, images, webhooks and content. Shared to use them.
    TENANT = enum.auto()
    # How many sessions one tenant has. Counting them takes too long to do under the next lock.
    SESSION_COUNT = enum.auto()
    # Whatever raises a charge, places a session, or changes what may be admitted or where.
    ADMISSION = enum.auto()
    SESSION = enum.auto()
    # A tenant's states in the bucket, against their erasure.
    STORED = enum.auto()
    NAMED = enum.auto()
    NODE = enum.auto()


class Lock(NamedTuple):
    kind: Kind
    key: str = ""
    shared: bool = False

    @property
    def number(self) -> int:
        """Among PostgreSQL's advisory locks."""
        return advisory_number(self.kind.name, self.key)


EVERYTHING, PEOPLE, ADMISSION = Lock(Kind.EVERYTHING), Lock(Kind.PEOPLE), Lock(Kind.ADMISSION)
# Enough to seal and unseal, as is any later lock: the vault's key is rotated under EVERYTHING.
VAULT = Lock(Kind.EVERYTHING, shared=True)

# Their own rows, so that an UPDATE takes the same lock, and any number can be held.
# NO KEY lets others go on inserting rows that refer to them.
_ROWS = {
    Kind.SESSION: "SELECT FROM sandboxes_session WHERE id = ANY(%s::uuid[]) ORDER BY id FOR NO KEY UPDATE",
    Kind.NODE: 'SELECT FROM sandboxes_node WHERE name = ANY(%s) ORDER BY name COLLATE "C" FOR NO KEY UPDATE',
}


def request(key: str) -> Lock:
    return Lock(Kind.REQUEST, key)


def person(user_id: int, *, shared: bool = False) -> Lock:
    return Lock(Kind.PERSON, str(user_id), shared)


def tenant(tenant_id: int, *, shared: bool = False) -> Lock:
    return Lock(Kind.TENANT, str(tenant_id), shared)


def session_count(tenant_id: int) -> Lock:
    return Lock(Kind.SESSION_COUNT, str(tenant_id))


def session(session_id: UUID | str) -> Lock:
    return Lock(Kind.SESSION, UUID(str(session_id)).hex)


def stored(tenant_id: int | None, *, shared: bool = False) -> Lock:
    """With no tenant, the installation's own states."""
    return Lock(Kind.STORED, str(tenant_id), shared)


def named(name: str) -> Lock:
    """For a subject that has no other lock."""
    return Lock(Kind.NAMED, name)


def node(name: str) -> Lock:
    return Lock(Kind.NODE, name)


@dataclass(frozen=True)
class _Held:
    """Kept among the callbacks for the commit, which Django drops just when PostgreSQL drops the locks."""

    locks: frozenset[Lock]
    # None for a row that the transaction has made.
    last: Lock | None

    def __call__(self) -> None:
        pass


def _held() -> list[_Held]:
    return [entry[1] for entry in connection.run_on_commit if isinstance(entry[1], _Held)]


def _is_among(lock: Lock, held: list[_Held]) -> bool:
    enough = {lock, lock._replace(shared=False), EVERYTHING}
    return any(not enough.isdisjoint(each.locks) for each in held)


def hold(*locks: Lock) -> None:
    """Wait for these, given in any order, and keep them until the transaction ends."""
    if not connection.in_atomic_block:
        raise RuntimeError("A lock can be held only in a transaction.")
    if connection.vendor == "sqlite" and not STRICT:
        return
    implied = [VAULT] if any(lock.kind > Kind.EVERYTHING for lock in locks) else []
    held = _held()
    if not (wanted := sorted(lock for lock in {*locks, *implied} if not _is_among(lock, held))):
        return
    last = max((each.last for each in held if each.last), default=None)
    if last and wanted[0][:2] <= last[:2]:
        misuse = f"{wanted[0]} is wanted after {last}, which could deadlock."
        if STRICT:
            raise RuntimeError(misuse)
        log.warning(misuse, stack_info=True)
    if connection.vendor == "postgresql":
        _take(wanted)
    transaction.on_commit(_Held(frozenset(wanted), wanted[-1]))


def hold_sessions(sessions: QuerySet[Session]) -> QuerySet[Session]:
    """Hold those that match now. The result leaves out any that come to match later."""
    hold(*map(session, ids := list(sessions.values_list("pk", flat=True))))
    return sessions.filter(pk__in=ids)


@contextmanager
def snapshot() -> Iterator[None]:
    """A transaction that only reads, in which every statement sees the same instant. It may unseal."""
    with transaction.atomic():
        if connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        hold(VAULT)
        yield


def _take(locks: list[Lock]) -> None:
    statements, parameters = [], list[Any]()
    for kind, of_kind in groupby(locks, lambda lock: lock.kind):
        if kind in _ROWS:
            statements.append(_ROWS[kind])
            parameters.append([lock.key for lock in of_kind])
            continue
        for lock in of_kind:
            statements.append(f"SELECT pg_advisory_xact_lock{'_shared' if lock.shared else ''}(%s)")
            parameters.append(lock.number)
    with connection.cursor() as cursor:
        cursor.execute("; ".join(statements), parameters)


@receiver(post_save, sender=User)
@receiver(post_save, sender=Tenant)
@receiver(post_save, sender=Session)
@receiver(post_save, sender=Node)
def _note_new_row(sender: Any, instance: Any, created: bool, **signal_arguments: Any) -> None:
    if created and connection.in_atomic_block:
        lock_of: Any = {User: person, Tenant: tenant, Session: session, Node: node}[sender]
        transaction.on_commit(_Held(frozenset([lock_of(instance.pk)]), None))
