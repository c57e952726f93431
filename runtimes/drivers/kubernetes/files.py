"""Copies /input into a session's volume, and a copy of /output out of it."""

import json
import os
import stat
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from websockets.asyncio.client import ClientConnection

from runtimes.base import importer
from runtimes.base.durable import write_json
from runtimes.base.errors import RuntimeFailure
from runtimes.drivers.kubernetes import execs

# Of the list, for each file or skipped entry. JSON spells a byte in up to six, and the list is quoted twice.
_LISTED_BYTES = 8 * importer.MAX_PATH_BYTES


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _packed(folder: Path) -> Iterator[bytes]:
    """No link is followed."""
    waiting = list(folder.iterdir())
    for path in waiting:
        name, status = str(path.relative_to(folder)), path.lstat()
        if stat.S_ISLNK(status.st_mode):
            yield _line({"path": name, "target": os.readlink(path)})
        elif stat.S_ISDIR(status.st_mode):
            waiting += path.iterdir()
            yield _line({"path": name})
        else:
            yield _line({"path": name, "size": status.st_size, "executable": bool(status.st_mode & 0o100)})
            with open(path, "rb") as file:
                while chunk := file.read(execs.CHUNK_BYTES):
                    yield chunk
    yield _line({})


async def send_input(filler: ClientConnection, folder: Path) -> None:
    (await execs.finish(filler, _packed(folder))).require_success("store /input")


async def fetch_output(
    reader: ClientConnection, draft: Path, paths: list[str] | None, budget: importer.Budget
) -> None:
    """The importer runs beside the volume, on a machine that sandboxes share, so its output is checked."""
    with open(draft / "pack", "wb") as pack:

        def keep(data: bytes) -> None:
            if pack.write(data) and pack.tell() > budget.bytes:
                raise RuntimeFailure("The reader sent more than a publication may hold.")

        request = _line({"paths": paths, "budget": asdict(budget)})
        max_bytes = (budget.files + 2 * importer.MAX_SKIPPED_LISTED) * _LISTED_BYTES
        reported = (await execs.finish(reader, [request], keep, max_bytes)).require_success("read /output")
        size = pack.tell()
    try:
        listing, summary = json.loads(reported)
        write_list(draft, list(map(json.loads, listing.splitlines())), summary, size, budget)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise RuntimeFailure(f"The reader's copy of /output is not whole: {error!r:.200}") from error


def write_list(draft: Path, entries: list[dict], summary: dict, size: int, budget: importer.Budget) -> None:
    files = [
        {"path": str(e["path"]), "size": int(e["size"]), "executable": bool(e["executable"])} for e in entries
    ]
    names, sizes = [str(e["path"]) for e in entries], [int(e["size"]) for e in entries]
    importer.check_paths(names)
    if any(len(name.encode()) > importer.MAX_PATH_BYTES or "\0" in name for name in names):
        raise ValueError("A path cannot be a file's.")
    if sum(sizes) != size or min(sizes, default=0) < 0 or not len(set(names)) == len(names) <= budget.files:
        raise ValueError("Its list does not match its bytes.")
    (draft / "files.jsonl").write_bytes(b"".join(map(_line, files)))
    skipped = [{"path": str(e["path"]), "reason": str(e["reason"])} for e in summary["skipped"]]
    counted = {"format": 1, "skipped": skipped, "skipped_count": int(summary["skipped_count"])}
    write_json(draft / "summary.json", counted, sync=False)


def write_empty(draft: Path, budget: importer.Budget) -> None:
    (draft / "pack").touch()
    write_list(draft, [], {"skipped": [], "skipped_count": 0}, 0, budget)
