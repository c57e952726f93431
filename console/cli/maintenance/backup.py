"""`stockade backup` and `restore`. They may run as root, so they must not import Django."""

import os
import pwd
import shlex
import signal
import sqlite3
import sys
import uuid
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from console.cli import data_locations
from console.cli.output import say
from console.common import data_folder
from runtimes import drivers
from runtimes.backup import archive, encryption, restoring, taking
from runtimes.backup.holding import HoldCall
from runtimes.backup.reader import Reader
from runtimes.base import packages
from runtimes.base.layout import CHECKPOINTS, Layout
from runtimes.base.tools import SetupError
from runtimes.host.snapshots import examine_snapshots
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
    layout, choices = Layout.from_environment(), ("without_store", "without_key", "force")
    flags = [f"--{name.replace('_', '-')}" for name in choices if getattr(arguments, name)]
    setting = os.environ.get(encryption.SETTING)
    recipients = [] if setting is None else encryption.recipients_in(setting)
    _require_root(layout, "backup", arguments.destination, *flags)
    if elsewhere := data_locations.recorded(layout) or data_locations.configured():
        raise SetupError(
            f"This installation keeps its {' and '.join(elsewhere)} outside {layout.data}, so a backup of "
            "the folder would be incomplete. docs/scaling.md says how to back it up."
        )
    if title := _remote_volumes(layout):
        raise SetupError(
            f"Some sessions' files are in {title} volumes, so a backup of the folder would be incomplete. "
            "docs/scaling.md says how to back them up."
        )
    if not layout.database.exists():
        raise SetupError(
            f"There is no installation in {layout.data}. Set STOCKADE_DATA to its folder; "
            "sudo drops the variable unless it is given as `sudo env STOCKADE_DATA=...`."
        )
    data_folder.create(layout)
    options = taking.Choices(
        _key_file(layout), not arguments.without_key, not arguments.without_store, recipients
    )
    with _failures_as_one_line("No backup was made"):
        destination = _destination(layout, Path(arguments.destination), encrypted=bool(recipients))
        with _backup_lock(layout), _hold_node(layout, force=arguments.force) as call:
            taken = taking.take(layout, destination, call, options, say)
    say(f"Backed up {layout.data} to {destination}")
    size_mib = destination.stat().st_size / 2**20
    say(f"Sessions: {taken.sessions}. Checkpoints: {taken.checkpoints}. Size: {size_mib:.1f} MiB.")
    for name, why in sorted(taken.without_memory.items()):
        say(f"It has the files of session {uuid.UUID(name)}, and not its memory. {why}")
    if recipients:
        say(f"It is encrypted. Recipients: {len(recipients)}. Only their secret keys can restore it.")
    else:
        say("It is not encrypted, and holds keys and every session's memory and files. Keep it private.")
        say(f"To encrypt backups, set {encryption.SETTING}.")


def restore(arguments: Namespace) -> None:
    layout = Layout.from_environment()
    with _failures_as_one_line("Nothing was restored"):
        if not arguments.check:
            flags = ["--identity", arguments.identity] if arguments.identity else []
            _require_root(layout, "restore", arguments.source, *flags)
            restoring.require_empty(layout)
        identities = encryption.identities_in(Path(arguments.identity)) if arguments.identity else []
        with open(source := _source(Path(arguments.source)), "rb") as file:
            reader = Reader(file, identities)
            say(f"{source} is intact. It was taken at {reader.header['taken_at']}.")
            if arguments.check:
                return
            caller = (int(os.environ.get("SUDO_UID") or 0), int(os.environ.get("SUDO_GID") or 0))
            if os.geteuid() != 0:
                caller = (os.geteuid(), os.getegid())
            by = _user_name(caller[0])
            if archive.POOL in reader.sizes:
                packages.install(packages.missing_packages(packages.FOR_SESSIONS), say)
            restoring.restore(layout, reader, key_file=_key_file(layout), newcomer=caller, by=by)
    say(f"Restored into {layout.data}. Run `stockade up` on it as {_user_name(layout.data.stat().st_uid)}.")
    if archive.KEY not in reader.sizes and not _key_file(layout).exists():
        say(f"The backup has no key. If it has credentials, put their key in {_key_file(layout)} first.")
    if any(finding.status != "ok" for finding in examine_snapshots(layout)):
        say("Some snapshots cannot be restored here. Run `stockade doctor` as root before you start.")
    print(RESTORE_WARNING.format(**reader.header), file=sys.stderr)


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
    command = shlex.join(["sudo", "env", *settings, *program, *arguments])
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
