"""Finding one row by its key, for the few queries that every request makes.

The ORM builds a query's SQL anew each time, which takes ten times as long as the database takes to answer.
"""

import json
from collections.abc import Callable, Iterator
from datetime import UTC
from itertools import islice
from typing import Any, Generic, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections, models

Row = TypeVar("Row", bound=models.Model)


def _converter(field: Any) -> Callable[[Any], Any]:
    if isinstance(field, models.JSONField):
        return json.loads
    if isinstance(field, models.DateTimeField):
        # SQLite stores no time zone.
        return lambda moment: moment.replace(tzinfo=moment.tzinfo or UTC)
    convert: Callable[[Any], Any] = (field.target_field if field.is_relation else field).to_python
    return convert


class _Table:
    """A model's part of a query, and of each row that it returns."""

    def __init__(self, model: type[models.Model], alias: str) -> None:
        self.model, self.alias = model, alias
        fields: list[Any] = [field for field in model._meta.get_fields() if field.concrete]
        fields = [field for field in fields if not field.many_to_many]
        self.source = f'"{model._meta.db_table}" "{alias}"'
        self.columns = [self.column(field) for field in fields]
        self._names = [field.attname for field in fields]
        self._converters = [_converter(field) for field in fields]

    def column(self, field: Any) -> str:
        return f'"{self.alias}"."{field.column}"'

    def take(self, values: Iterator[Any]) -> Any:
        """An instance from the next of `values`, or None where a join found nothing."""
        own = zip(self._converters, islice(values, len(self._names)), strict=True)
        converted = [None if value is None else convert(value) for convert, value in own]
        instance = self.model.from_db(DEFAULT_DB_ALIAS, self._names, converted)
        return None if instance.pk is None else instance


class Lookup(Generic[Row]):
    """Like `model.objects.select_related(*related).filter(...).first()`, for fields that are unique together.

    In `related`, a path such as `member__tenant` must follow its parent, `member`.
    """

    def __init__(self, model: type[Row], *unique: str, related: tuple[str, ...] = ()) -> None:
        root = _Table(model, "root")
        self._tables, sources = {"": root}, [root.source]
        for path in related:
            parent_path, _, name = path.rpartition("__")
            parent = self._tables[parent_path]
            link: Any = parent.model._meta.get_field(name)
            table = self._tables[path] = _Table(link.related_model, path)
            sources.append(f"{table.source} ON {table.column(link.target_field)} = {parent.column(link)}")
        self._keys: list[Any] = [model._meta.get_field(name) for name in unique]
        columns = ", ".join(column for table in self._tables.values() for column in table.columns)
        matches = " AND ".join(f"{root.column(key)} = %s" for key in self._keys)
        self._sql = f"SELECT {columns} FROM {' LEFT JOIN '.join(sources)} WHERE {matches}"

    def find(self, *key: object) -> Row | None:
        connection = connections[DEFAULT_DB_ALIAS]
        params = [
            field.get_db_prep_value(part, connection) for field, part in zip(self._keys, key, strict=True)
        ]
        with connection.cursor() as cursor:
            cursor.execute(self._sql, params)
            rows = cursor.fetchall()
        if not rows:
            return None
        values = iter(rows[0])
        found = {path: table.take(values) for path, table in self._tables.items()}
        for path, instance in found.items():
            parent_path, _, name = path.rpartition("__")
            if name and instance:
                setattr(found[parent_path], name, instance)
        row: Row = found[""]
        return row
