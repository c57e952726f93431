"""Queries whose SQL is written once. Django takes ten times longer to write it than the database to run it.

Only the text is kept: every call reads the database, so nothing here can outlive a revocation.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Expression, Field, QuerySet, UUIDField

Row = TypeVar("Row")

MAX_FORMS = 1000
_IDS: Any = UUIDField()


class _Slot(Expression):
    def __init__(self, position: int) -> None:
        super().__init__(output_field=Field())
        self.position = position

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        return "%s", [self]


def _like(original: Any, **changes: Any) -> Any:
    """Not `copy`, which would run a queryset."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **changes)
    return twin


def query(build: Callable[..., QuerySet[Any, Row]]) -> Callable[..., list[Row]]:
    """Makes a function that returns a queryset return its rows.

    Its positional arguments are numbers, strings or UUIDs, which it may only hand to filters. It is called
    once for each choice of its keyword arguments, and may depend on nothing else.
    """

    @lru_cache(MAX_FORMS)
    def written(count: int, **form: Any) -> tuple[Any, ...]:
        rows = build(*map(_Slot, range(count)), **form)
        compiler = rows.query.get_compiler(DEFAULT_DB_ALIAS)
        return (rows, compiler, *compiler.as_sql())

    @wraps(build)
    def run(*values: object, **form: Any) -> list[Row]:
        rows, compiler, sql, slots = written(len(values), **form)
        # Each thread has a connection of its own.
        connection = connections[DEFAULT_DB_ALIAS]
        given = [
            _IDS.get_db_prep_value(each, connection) if isinstance(each, UUID) else each for each in values
        ]
        filled = [given[slot.position] if isinstance(slot, _Slot) else slot for slot in slots]
        ready = _like(compiler, connection=connection, as_sql=lambda: (sql, filled))
        return list(
            rows._iterable_class(_like(rows, _query=_like(rows.query, get_compiler=lambda *_, **__: ready)))
        )

    return run
