"""Plain SQL, for the few questions that every start or every beat asks.

Building a query with the ORM takes ten times as long as running it. Each must work on both databases.
"""

from datetime import datetime
from typing import Any

from django.db import connection


def rows(statement: str, **parameters: Any) -> list[tuple[Any, ...]]:
    for name, value in parameters.items():
        if isinstance(value, datetime):
            parameters[name] = connection.ops.adapt_datetimefield_value(value)
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters or None)
        return cursor.fetchall()
