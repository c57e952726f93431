"""Plain SQL, for the few questions that every start or every beat asks.

Building a query with the ORM takes ten times as long as running it. Each must work on both databases.
Parameters are named, as `%(name)s`. A tuple is the list after an `IN`.
"""

from datetime import datetime
from typing import Any, TypeVar
from uuid import UUID

from django.db import connection
from django.db.models import Model
from django.db.models.query import RawQuerySet

Row = TypeVar("Row", bound=Model)


def rows(statement: str, **parameters: Any) -> list[tuple[Any, ...]]:
    """As the database gives them: an id may be text, a boolean a number, and a sum a decimal."""
    with connection.cursor() as cursor:
        cursor.execute(*_bind(statement, parameters))
        return cursor.fetchall()


def objects(model: type[Row], clauses: str, **parameters: Any) -> "RawQuerySet[Row]":
    statement = f"SELECT * FROM {model._meta.db_table} {clauses}"
    return model.objects.raw(*_bind(statement, parameters))  # type: ignore[attr-defined]


def _bind(statement: str, parameters: dict[str, Any]) -> tuple[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in parameters.items():
        if isinstance(value, tuple):
            items = {f"{name}_{number}": _stored(item) for number, item in enumerate(value)}
            # PostgreSQL refuses an empty list.
            listed = ", ".join(f"%({key})s" for key in items) or "NULL"
            statement = statement.replace(f"%({name})s", f"({listed})")
            flat |= items
        else:
            flat[name] = _stored(value)
    return statement, flat or ()


def _stored(value: Any) -> Any:
    if isinstance(value, datetime):
        return connection.ops.adapt_datetimefield_value(value)
    return value.hex if isinstance(value, UUID) else value
