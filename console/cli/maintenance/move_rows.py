"""Copying every row from SQLite into an empty PostgreSQL database, in one transaction."""

import hashlib
import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from django.apps import apps
from django.core.management.color import no_style
from django.db import DEFAULT_DB_ALIAS, connection, connections, transaction
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Model

from runtimes.base.tools import SetupError
from sessions.core.postgres.base import storable
from sessions.models import User

SOURCE = "embedded"


def copy_rows(embedded: dict[str, Any]) -> int:
    """Return the number of rows. Succeeds if an earlier run has already copied the same rows."""
    connections.settings[SOURCE] = connections.configure_settings({DEFAULT_DB_ALIAS: embedded})[
        DEFAULT_DB_ALIAS
    ]
    models = apps.get_models(include_auto_created=True)
    try:
        _require_same_release()
        with transaction.atomic(), connection.cursor() as cursor:
            # A large table takes long to read out of SQLite.
            cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            if was_empty := not User.objects.exists():
                _fill(cursor, models)
            total = 0
            for model in models:
                if (found := _summary(model, SOURCE)) != _summary(model, DEFAULT_DB_ALIAS):
                    raise SetupError(
                        f"The table {model._meta.db_table} differs after copying. Nothing was moved."
                        if was_empty
                        else "The PostgreSQL database holds another installation. Move into an empty one."
                    )
                total += found[0]
            return total
    finally:
        connections[SOURCE].close()


def _require_same_release() -> None:
    here, there = (set(MigrationRecorder(connections[name]).applied_migrations()) for name in connections)
    if here != there:
        raise SetupError(
            "Another release made this database. Start and stop this one on it, without the URLs."
        )


def _fill(cursor: Any, models: list[type[Model]]) -> None:
    quoted = connection.ops.quote_name
    # Migrating has made permissions and content types, perhaps under other ids.
    cursor.execute(f"TRUNCATE {', '.join(quoted(model._meta.db_table) for model in models)}")
    for model in models:
        fields = model._meta.concrete_fields
        columns = ", ".join(quoted(str(field.column)) for field in fields)
        # Not bulk_create, which would stamp every auto_now_add field afresh.
        with cursor.copy(f"COPY {quoted(model._meta.db_table)} ({columns}) FROM STDIN") as copy:
            for row in _rows(model, SOURCE):
                copy.write_row(
                    [
                        field.get_db_prep_save(value, connection)
                        for field, value in zip(fields, row, strict=True)
                    ]
                )
    for statement in connection.ops.sequence_reset_sql(no_style(), models):
        cursor.execute(statement)
    _preserve_sequences(cursor)
    cursor.execute("ANALYZE")


def _preserve_sequences(cursor: Any) -> None:
    """Without this, a new tenant could get a deleted one's id, and with it any uncollected blobs."""
    with connections[SOURCE].cursor() as source:
        source.execute("SELECT name, seq FROM sqlite_sequence WHERE seq > 0 AND name != 'django_migrations'")
        for table, last in source.fetchall():
            cursor.execute("SELECT setval(pg_get_serial_sequence(%s, 'id'), %s)", [table, last])


def _rows(model: type[Model], alias: str) -> Iterator[list[Any]]:
    names = [field.attname for field in model._meta.concrete_fields]
    return map(storable, model._base_manager.using(alias).order_by().values_list(*names).iterator())


def _summary(model: type[Model], alias: str) -> tuple[int, int]:
    """A count and a digest that depend on neither the order of rows nor that of keys."""
    count = digest = 0
    for row in _rows(model, alias):
        # PostgreSQL writes 1e16 out in full, which then reads as an integer.
        plain = json.loads(json.dumps(row, default=str), parse_float=_number)
        count += 1
        digest += int.from_bytes(hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).digest())
    return count, digest


def _number(text: str) -> float | int:
    return int(value) if (value := Decimal(text)) == value.to_integral_value() else float(text)
