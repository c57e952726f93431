"""A use of the locks that could deadlock on PostgreSQL fails on SQLite too."""

from uuid import UUID

import pytest
from django.db import transaction

from sessions.core import locks

FIRST, SECOND = (locks.session(UUID(int=number)) for number in (1, 2))


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        (FIRST, locks.ADMISSION),
        (SECOND, FIRST),
        (locks.tenant(1, shared=True), locks.tenant(1)),
        (locks.PEOPLE, locks.EVERYTHING),
    ],
)
def test_locks_are_taken_in_one_order(db, earlier, later):
    with transaction.atomic():
        locks.hold(later)
        locks.hold(earlier, later)
    with transaction.atomic():
        locks.hold(earlier)
        with pytest.raises(RuntimeError, match="could deadlock"):
            locks.hold(later)


def test_a_lock_that_was_rolled_back_is_no_longer_held(db):
    with transaction.atomic():
        with transaction.atomic():
            locks.hold(FIRST)
            transaction.set_rollback(True)
        locks.hold(SECOND)
        with pytest.raises(RuntimeError, match="could deadlock"):
            locks.hold(FIRST)


def test_a_lock_needs_a_transaction():
    with pytest.raises(RuntimeError, match="only in a transaction"):
        locks.hold(locks.ADMISSION)
