"""Which snapshots this release could not restore, and what the others need kept. It changes nothing."""

import os
import re
import sqlite3
import uuid
from collections import defaultdict
from pathlib import Path

from runtimes import channel
from runtimes.base import databases
from runtimes.base.durable import read_json
from runtimes.base.findings import Finding
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.drivers import DRIVERS, Driver
from runtimes.images.agents import AgentStore
from runtimes.images.digest_store import DigestStore
from runtimes.images.image_store import ImageStore
from runtimes.protocol import records
from runtimes.protocol.records import LIVE_PHASES, Record
from runtimes.protocol.specs import Spec
from runtimes.storage import snapshots
from runtimes.storage.checkpoints import StoredCheckpoint

NAMES = {"build": "runtime build", "image": "image", "agent": "agent copy"}
SESSIONS_NAMED = 20
OTHERWISE = "Otherwise it wakes with its files, and without its memory."
WITHOUT_IMAGE = "Otherwise revoke the image: the session then wakes on its replacement, with only its files."
OTHER_RELEASE = "Wake it with the release that suspended it, or a later one."

# What is wrong, and the fix.
Problem = tuple[str, str]


def examine_snapshots(layout: Layout) -> list[Finding]:
    try:
        return _examine(layout)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except PermissionError:
        fix = f"Run this as root, with STOCKADE_DATA={layout.data} and STOCKADE_IMAGES={layout.images}."
        return [Finding("snapshots", "warn", "Not checked: only root may look at them.", fix)]
    except sqlite3.Error as error:
        return [Finding("snapshots", "warn", f"Not checked: {layout.database} cannot be read: {error}.")]


def _examine(layout: Layout) -> list[Finding]:
    folder, findings = layout.node / "sessions", []
    names = sorted(name for name in os.listdir(folder) if re.fullmatch(r"[0-9a-f]{32}", name))
    revoked = _revoked_digests(layout)
    users: dict[tuple[str, Path], list[str]] = defaultdict(list)
    origins = {str(uuid.UUID(name)): _origin_of(folder / name) for name in names}
    for each in StoredCheckpoint.all(layout.node):
        origins[f"checkpoint {uuid.UUID(each.id)}"] = _origin_of_checkpoint(each)
    for user, (driver, origin, problems) in origins.items():
        for kind, digest in origin.items():
            entry = _entry(layout, driver, kind, digest)
            if problem := _problem_with(layout, kind, digest, entry, revoked):
                problems.append(problem)
            elif entry:
                users[kind, entry].append(user)
        for what, fix in problems:
            whose = user if user.startswith("checkpoint") else f"session {user}"
            detail = f"The snapshot of {whose} is stranded: {what}."
            otherwise = WITHOUT_IMAGE if what.startswith("its image") and "revoked" not in what else OTHERWISE
            findings.append(Finding("snapshot", "warn", detail, f"{fix} {otherwise}"))
    if not findings:
        detail = "None is stranded." if users else "There are none."
        findings.append(Finding("snapshots", "ok", detail))
    for (kind, entry), sessions in sorted(users.items()):
        more = f" and {len(sessions) - SESSIONS_NAMED} more" if len(sessions) > SESSIONS_NAMED else ""
        detail = f"Keep {entry} for {', '.join(sessions[:SESSIONS_NAMED])}{more}"
        findings.append(Finding(NAMES[kind], "ok", detail))
    return findings


def _revoked_digests(layout: Layout) -> set[str]:
    if not layout.database.exists():
        return set()
    with databases.read_only(layout.database) as database:
        return {digest for (digest,) in database.execute("SELECT digest FROM sandboxes_revokeddigest")}


def _origin_of(folder: Path) -> tuple[Driver, dict[str, str], list[Problem]]:
    """A running session counts too: the stop before an upgrade makes it a snapshot."""
    driver = DRIVERS[Spec.driver]
    try:
        if (found := read_json(folder / records.RECORD)["format"]) != records.FORMAT:
            return driver, {}, [(f"its record has format {found}, which is unknown here", OTHER_RELEASE)]
        record = Record.load(folder)
        driver = DRIVERS[record.spec.driver] if record.spec else driver
        if record.phase in LIVE_PHASES:
            origin = record.origin if record.spec and record.spec.keeps_memory else {}
        else:
            manifest = read_json(folder / "snapshot.json")
            if (found := manifest["format"]) not in snapshots.ALGORITHMS:
                return driver, {}, [(f"it has format {found}, which is unknown here", OTHER_RELEASE)]
            origin = dict(manifest["origin"])
        return driver, {kind: str(digest) for kind, digest in origin.items() if kind in NAMES}, []
    except FileNotFoundError:
        return driver, {}, []
    except (ValueError, LookupError, TypeError):
        return driver, {}, [(f"a manifest in {folder} is damaged", "Restore the installation from a backup.")]


def _origin_of_checkpoint(checkpoint: StoredCheckpoint) -> tuple[Driver, dict[str, str], list[Problem]]:
    try:
        taken = checkpoint.read()
    except snapshots.Damaged:
        damaged = (f"{checkpoint.folder} is damaged, or of a later release", "Restore it from a backup.")
        return DRIVERS[Spec.driver], {}, [damaged] if checkpoint.is_whole else []
    needed = NAMES if taken.memory else ("image",)
    origin = {kind: digest for kind, digest in taken.origin.items() if kind in needed}
    return DRIVERS[taken.spec.driver], origin, []


def _entry(layout: Layout, driver: Driver, kind: str, digest: str) -> Path | None:
    """None for a build that is not kept in the store."""
    folder = driver.build_folder if kind == "build" else f"{kind}s"
    return layout.images / folder / digest.removeprefix("sha256:") if folder else None


def _problem_with(
    layout: Layout, kind: str, digest: str, entry: Path | None, revoked: set[str]
) -> Problem | None:
    name = NAMES[kind]
    if digest in revoked:
        return f"its {name} {digest} is revoked", f"If the {name} is safe, reinstate it before the next wake."
    if entry is None:
        return None
    put_back = f"Put {entry} back, from a backup or the earlier store, before the next wake."
    find = {
        "build": DigestStore(entry.parent).manifest,
        "image": ImageStore(layout.images).by_digest,
        "agent": AgentStore(layout.images).by_digest,
    }
    try:
        if find[kind](digest) is None:
            return f"its {name} {digest} is missing from the store", put_back
    except SetupError as error:
        return f"its {name} cannot be used. {str(error).removesuffix('.')}", put_back
    if kind == "agent":
        version = _channel_version(entry)
        if version is None:
            return f"its {name} {digest} is damaged", put_back
        if not 1 <= version <= channel.VERSION:
            speaks = f"its agent speaks channel version {version}, and this release up to {channel.VERSION}"
            return speaks, OTHER_RELEASE
    return None


def _channel_version(agent: Path) -> int | None:
    try:
        source = (agent / "runtimes/channel/__init__.py").read_bytes()
    except FileNotFoundError:
        return None
    found = re.search(rb"^VERSION = (\d+)$", source, re.MULTILINE)
    return int(found[1]) if found else None
