"""`stockade backup` and `restore`. Without a bucket they may run as root, so they load no Django then."""

import ipaddress
import os
import pwd
import shlex
import signal
import sqlite3
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from console.cli import data_locations
from console.cli.output import say
from console.common import data_folder
from runtimes import drivers
from runtimes.backup import archive, dumps, encryption, restoring, taking
from runtimes.backup.holding import HoldCall
from runtimes.backup.reader import Reader
from runtimes.backup.services import Services
from runtimes.base import packages
from runtimes.base.layout import CHECKPOINTS, Layout
from runtimes.base.tools import SetupError
from runtimes.host.snapshots import examine_snapshots
from runtimes.protocol import tls
from runtimes.protocol.bucket import Bucket
from runtimes.protocol.client import NodeClient
from runtimes.protocol.errors import NodeError
from runtimes.protocol.node import HoldForBackup

# Longer than the node takes over anything that a session's lock is held for.
NODE_SECONDS = 3600
RESTORE_WARNING = """\
Warning: restoring revives what was revoked since {taken_at}.
Tokens, sign-ins, members, shares, credentials, network rules, approvals and images are as they were then.
Revoke each again before you let people in."""


def back_up(arguments: Namespace) -> None:
    layout, setting = Layout.from_environment(), os.environ.get(encryption.SETTING)
    recipients = [] if setting is None else encryption.recipients_in(setting)
    if has_bucket := "storage" in data_locations.configured():
        _prepare_with_bucket(layout, arguments)
    else:
        _prepare_without_bucket(layout, arguments)
    if server := _server():
        server.require_tool("pg_dump")
    choices = taking.Choices(
        _key_file(layout), not arguments.without_key, not arguments.without_store, recipients, server
    )
    with _failures_as_one_line("No backup was made"), _backup_lock(layout):
        destination = _destination(layout, Path(arguments.destination), encrypted=bool(recipients))
        if has_bucket:
            from console.cli.maintenance import backup_bucket

            with_objects = not arguments.without_objects
            taken = backup_bucket.take(
                layout, destination, choices, with_objects=with_objects, force=arguments.force
            )
        else:
            with _hold_node(layout, force=arguments.force) as call:
                taken = taking.take(layout, destination, call, choices, say)
    say(f"Backed up {'the installation' if has_bucket else layout.data} to {destination}")
    size_mib = destination.stat().st_size / 2**20
    say(f"Sessions: {taken.sessions}. Checkpoints: {taken.checkpoints}. Size: {size_mib:.1f} MiB.")
    for note in taken.notes:
        say(note)
    if recipients:
        say(f"It is encrypted. Recipients: {len(recipients)}. Only their secret keys can restore it.")
    else:
        say("It is not encrypted, and holds keys and every session's memory and files. Keep it private.")
        say(f"To encrypt backups, set {encryption.SETTING}.")


def _prepare_with_bucket(layout: Layout, arguments: Namespace) -> None:
    from console.cli import migration, startup

    if arguments.without_store:
        raise SetupError("With a bucket, the images are among its objects. --without-objects leaves out all.")
    startup.load_django(layout)
    data_locations.require_consistent(layout)
    with startup.setup_lock(layout):
        migration.require_current(layout)
    startup.start_django(layout)


def _prepare_without_bucket(layout: Layout, arguments: Namespace) -> None:
    choices = ("without_store", "without_key", "force")
    flags = [f"--{name.replace('_', '-')}" for name in choices if getattr(arguments, name)]
    if arguments.without_objects:
        raise SetupError("--without-objects is for a bucket, and STOCKADE_STORAGE_URL is not set.")
    _require_local_node("a backup here would lack every session's files")
    _require_root(layout, "backup", arguments.destination, *flags)
    data_locations.require_consistent(layout)
    if title := _remote_volumes(layout):
        raise SetupError(
            f"Some sessions' files are in {title} volumes, so a backup of the folder would be incomplete. "
            "docs/backup.md says how to back them up."
        )
    if not (layout.database.exists() or "database" in data_locations.recorded(layout)):
        raise SetupError(
            f"There is no installation in {layout.data}. Set STOCKADE_DATA to its folder; "
            "sudo drops the variable unless it is given as `sudo env STOCKADE_DATA=...`."
        )
    if data_locations.configured() and not layout.node.exists():
        raise SetupError(
            f"No node has run in {layout.data}, so a backup of it would lack every session's files. "
            "Set STOCKADE_DATA to the node's data folder."
        )
    data_folder.create(layout)


def _require_local_node(otherwise: str) -> None:
    place = tls.place_in(os.environ.get("STOCKADE_NODE_URL", "").strip())
    if not place or place[0] == "localhost" or os.environ.get("STOCKADE_NODE_LISTEN"):
        return
    with suppress(ValueError):
        if ipaddress.ip_address(place[0]).is_loopback:
            return
    raise SetupError(
        f"STOCKADE_NODE_URL names another machine, so {otherwise}. "
        "Without a bucket, run this where the node and the uploads are, with the node's settings."
    )


def _server() -> dumps.Server | None:
    return dumps.Server(os.environ[dumps.SETTING]) if "database" in data_locations.configured() else None


def restore(arguments: Namespace) -> None:
    layout = Layout.from_environment()
    as_root = [
        "restore",
        arguments.source,
        *(["--identity", arguments.identity] if arguments.identity else []),
    ]
    with _failures_as_one_line("Nothing was restored"):
        if not arguments.check:
            if "storage" not in data_locations.configured():
                _require_root(layout, *as_root)
            restoring.require_empty(layout)
        identities = encryption.identities_in(Path(arguments.identity)) if arguments.identity else []
        with open(source := _source(Path(arguments.source)), "rb") as file:
            reader = Reader(file, identities)
            say(f"{source} is intact. It was taken at {reader.header['taken_at']}.")
            if arguments.check:
                return
            services = _services_for(layout, reader, arguments)
            if not services.bucket:
                _require_root(layout, *as_root)
            caller = (int(os.environ.get("SUDO_UID") or 0), int(os.environ.get("SUDO_GID") or 0))
            if os.geteuid() != 0:
                caller = (os.geteuid(), os.getegid())
            by = _user_name(caller[0])
            if archive.POOL in reader.sizes:
                packages.install(packages.missing_packages(packages.FOR_SESSIONS), say)
            restoring.restore(layout, reader, services, key_file=_key_file(layout), newcomer=caller, by=by)
    if services.bucket:
        say("Restored. Start Stockade with these settings, and give it nodes with empty data folders.")
    else:
        owner = _user_name(layout.data.stat().st_uid)
        say(f"Restored into {layout.data}. Run `stockade up` on it as {owner}.")
    if archive.KEY not in reader.sizes and not _key_file(layout).exists():
        needs = (
            "Its sessions cannot wake without it, so put it"
            if services.bucket
            else "If it has credentials, put their key"
        )
        say(f"The backup has no key. {needs} in {_key_file(layout)} first.")
    if not services.bucket and any(finding.status != "ok" for finding in examine_snapshots(layout)):
        say("Some snapshots cannot be restored here. Run `stockade doctor` as root before you start.")
    print(RESTORE_WARNING.format(**reader.header), file=sys.stderr)


def _services_for(layout: Layout, reader: Reader, arguments: Namespace) -> Services:
    def on_lack(cause: str) -> None:
        if not arguments.force:
            raise SetupError(
                f"Nothing was restored. {cause} Put it back, or use --force to restore the rest."
            )
        say(f"Warning: {cause}")

    parts, given = reader.header["services"], data_locations.configured()
    for part, variable in data_locations.VARIABLES.items():
        if part in parts and part not in given:
            raise SetupError(
                f"The backup is of an installation that had {variable}. Set that to an empty one."
            )
        if parts and part in given and part not in parts:
            raise SetupError(
                f"The backup is of an installation without {variable}. Unset it, restore, and then run "
                "`stockade move`."
            )
    if parts == ["database"]:
        _require_local_node("the restored database would give orders to a node that is not restored")
    if (lacks_objects := "storage" in parts and not reader.header["objects"]) != arguments.adopt_objects:
        raise SetupError(
            "The backup has no objects. Point STOCKADE_STORAGE_URL at a copy of them, and add "
            "--adopt-objects. Objects will be erased there, so no other installation may use that prefix."
            if lacks_objects
            else "--adopt-objects is only for a backup that was taken with --without-objects."
        )
    bucket = _bucket(layout) if "storage" in parts else None
    return Services(layout, reader, _server() if "database" in parts else None, bucket, on_lack)


def _bucket(layout: Layout) -> Bucket:
    from django.core.exceptions import ImproperlyConfigured

    from console.common.services import blob_storage

    try:
        return Bucket.from_options(blob_storage(layout)["OPTIONS"])
    except ImproperlyConfigured as error:
        raise SetupError(str(error)) from error


def _remote_volumes(layout: Layout) -> str | None:
    """The title of a driver that has volumes which a backup cannot read."""
    for name, driver in drivers.DRIVERS.items():
        stored = [*layout.sessions_of(name), *(layout.node / name / CHECKPOINTS).glob("*")]
        if driver.volumes == "remote" and stored:
            return driver.title
    return None


def _require_root(layout: Layout, *arguments: str) -> None:
    # Without root, Docker's node leaves files that are its user's own.
    owner = layout.node.stat().st_uid if os.path.exists(layout.node) else None
    if os.geteuid() in (0, owner) or (owner is None and not drivers.need_root()):
        return
    # sudo drops the environment, and root's default data folder is another.
    settings = [f"STOCKADE_DATA={layout.data}", f"STOCKADE_IMAGES={layout.images}"]
    if os.environ.get("STOCKADE_KEY_FILE"):
        settings.append(f"STOCKADE_KEY_FILE={_key_file(layout)}")
    settings += [
        f"{name}={value}"
        for name, value in os.environ.items()
        if name.startswith(("STOCKADE_DOCKER_", encryption.SETTING))
    ]
    program = [sys.executable, "-m", "console.cli"] if sys.argv[0].endswith(".py") else [sys.argv[0]]
    # By name, since it has a password.
    kept = [f"--preserve-env={dumps.SETTING}"] if "database" in data_locations.configured() else []
    command = shlex.join(["sudo", *kept, "env", *settings, *program, *arguments])
    raise SetupError(f"This needs root, because the sessions' files belong to root. Run:\n  {command}")


def _key_file(layout: Layout) -> Path:
    return Path(os.environ.get("STOCKADE_KEY_FILE") or layout.data / archive.KEY).resolve()


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"the user with id {uid}"


def _destination(layout: Layout, given: Path, *, encrypted: bool) -> Path:
    if given.is_dir():
        given /= f"stockade-{datetime.now(UTC):%Y%m%dT%H%M%SZ}.tar{encryption.SUFFIX if encrypted else ''}"
    if os.path.lexists(given):
        raise SetupError(f"{given} already exists. Choose another name.")
    destination = given.resolve()
    if not destination.parent.is_dir():
        raise SetupError(f"There is no folder {destination.parent}. Make it first.")
    if destination.is_relative_to(layout.data) or destination.is_relative_to(layout.images):
        raise SetupError(f"{destination} is inside what is being backed up. Choose a place outside it.")
    return destination


def _source(given: Path) -> Path:
    if not given.is_dir():
        return given
    found = [*given.glob("stockade-*.tar"), *given.glob(f"stockade-*.tar{encryption.SUFFIX}")]
    if len(found) != 1:
        raise SetupError(f"{given} holds {len(found)} backups. Name the file to restore.")
    return found[0]


@contextmanager
def _failures_as_one_line(outcome: str) -> Iterator[None]:
    # The data folder's owner must be able to open the lock files. All else is given its mode.
    umask = os.umask(0o022)
    # Unwinding removes what is half written.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise SetupError(f"{outcome}: {error}") from error
    except NodeError as error:
        raise SetupError(f"{outcome}. {error.detail}") from error
    finally:
        signal.signal(signal.SIGTERM, handler)
        os.umask(umask)


@contextmanager
def _backup_lock(layout: Layout) -> Iterator[None]:
    if (lock := data_folder.take_lock(layout, "backup")) is None:
        raise SetupError(f"Another backup of {layout.data} is under way.")
    try:
        yield
    finally:
        os.close(lock)


@contextmanager
def _hold_node(layout: Layout, *, force: bool) -> Iterator[HoldCall | None]:
    """Yield the backup call to the node. If no node is running, keep one from starting instead."""
    if (lock := data_folder.take_lock(layout, "node")) is None:
        with NodeClient(layout.node_socket).open(HoldForBackup(force), timeout=NODE_SECONDS)[1] as call:
            yield call
        return
    try:
        yield None
    finally:
        os.close(lock)
