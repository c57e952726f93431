"""`stockade backup` with a bucket. It runs where web does, and reads no node's disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

from django.db import DEFAULT_DB_ALIAS, DatabaseError, connection, connections, transaction

from runtimes.backup import bucket_objects, inventory, moment, taking
from runtimes.backup.archive import DATA, INVENTORY, KEY, SQLITE
from runtimes.backup.dumps import Snapshot
from runtimes.backup.writer import Writer
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.bucket import objects
from sessions.core.errors import Refusal
from sessions.stored import backups, garbage, keys

COPY = "copy"
NAMED_IN_REFUSAL = 5


def take(
    layout: Layout, destination: Path, choices: taking.Choices, *, with_objects: bool, force: bool
) -> taking.Taken:
    notes: list[str] = []

    def on_lack(cause: str) -> None:
        _refuse_unless(force, [cause])
        notes.append(f"It lacks what the bucket has lost: {cause}")

    try:
        _refuse_unless(force, backups.unstorable())
        # The draft is the outer one, so that a hold which has lapsed leaves no backup.
        with taking.draft_of(layout, destination, choices) as (file, scratch), garbage.erasure_held():
            _refuse_unless(force, backups.store_now())
            taken_at = datetime.now(UTC)
            with (
                moment.copied(layout, choices.server, choices.key_to_copy, scratch) as copied,
                _django_on(copied) as database,
            ):
                states = backups.states_needed(database)
                items = (inventory.Item(objects.folder_of(state), size) for state, size in states)
                inventory.write(scratch / INVENTORY, chain(inventory.blobs_in(copied.view), items))
                notes += backups.gaps(database, taken_at)
                counts, builds = backups.counts(database), backups.builds_needed(database)
            services = [*(["database"] if choices.server else []), "storage"]
            writer = Writer(file, taken_at=taken_at.isoformat(), services=services, objects=with_objects)
            _add_files(writer, layout, copied, scratch)
            if with_objects:
                bucket_objects.add(writer, keys.bucket(), inventory.read(scratch / INVENTORY), on_lack)
            writer.finish()
    except Refusal as refusal:
        raise SetupError(f"No backup was made. {refusal.detail}") from refusal
    except DatabaseError as error:
        raise SetupError(f"No backup was made. The database failed: {error}") from error
    if builds:
        notes.append(f"It holds no runtime. Its snapshots need nodes with: {', '.join(sorted(builds))}")
    if not with_objects:
        notes.append(
            "It has no objects: sessions, checkpoints, uploads and artifacts are only in the bucket."
        )
    return taking.Taken(*counts, notes)


def _refuse_unless(force: bool, causes: list[str]) -> None:
    if causes and not force:
        more = [f"There are {count} more."] if (count := len(causes[NAMED_IN_REFUSAL:])) else []
        advice = "Remove the cause, or use --force to back up the rest."
        start = "No backup was made, because it would be incomplete."
        raise SetupError("\n".join([start, *causes[:NAMED_IN_REFUSAL], *more, advice]))


@contextmanager
def _django_on(copied: moment.Moment) -> Iterator[str]:
    """The alias of a connection that reads the rows that were copied."""
    if isinstance(copied.view, Snapshot):
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            cursor.execute("SET TRANSACTION SNAPSHOT %s", [copied.view.name])
            cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            yield DEFAULT_DB_ALIAS
        return
    connections.settings[COPY] = connection.settings_dict | {"NAME": copied.copies[SQLITE], "OPTIONS": {}}
    try:
        yield COPY
    finally:
        connections[COPY].close()


def _add_files(writer: Writer, layout: Layout, copied: moment.Moment, scratch: Path) -> None:
    if copied.key:
        writer.add_bytes(KEY, copied.key)
    writer.add_folder(DATA, layout.data)
    for path in (layout.data / "secret.key", layout.services_note):
        writer.add_tree(f"{DATA}/{path.name}", path.resolve())
    for name, path in (copied.copies | {INVENTORY: scratch / INVENTORY}).items():
        writer.add_tree(name, path)
