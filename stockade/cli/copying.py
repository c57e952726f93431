"""`stockade cp`."""

import os
import posixpath
import sys
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tqdm import tqdm

from stockade import Client, Entry, NotFound, Session
from stockade.cli.common import Failure, print_json, warn, with_client
from stockade.cli.local_paths import inside

AT_ONCE = 8
# A sandbox can make up folders without end.
MAX_ENTRIES, MAX_DEPTH = 1_000_000, 100


@dataclass
class Plan:
    folders: list[Callable[[], object]] = field(default_factory=list)
    # Each with its size. It takes `progress`.
    files: list[tuple[int, Callable[..., object]]] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)

    def skip(self, path: object, reason: str) -> None:
        self.skipped.append({"path": str(path), "reason": reason})


def _split(argument: str) -> tuple[str | None, str]:
    session, colon, path = argument.partition(":")
    return (session, path or ".") if colon and session and "/" not in session else (None, argument)


@with_client()
def cp(client: Client, arguments: Namespace) -> None:
    (out_of, source), (into, target) = _split(arguments.source), _split(arguments.destination)
    if bool(out_of) == bool(into):
        raise Failure("One of the two must be SESSION:PATH. Write a path here that has a colon as ./PATH.")
    plan, session = Plan(), client.session(out_of or into or "")
    (_plan_download if out_of else _plan_upload)(plan, session, source, target)
    total = sum(size for size, _ in plan.files)
    quiet = arguments.json or not sys.stderr.isatty()
    with tqdm(total=total, unit="B", unit_scale=True, disable=quiet, leave=False) as bar:
        _carry_out(plan, bar.update)
    if arguments.json:
        print_json({"files": len(plan.files), "bytes": total, "skipped": plan.skipped})
        return
    for each in plan.skipped:
        warn(f"Left out {each['path']}: {each['reason']}.")


def _carry_out(plan: Plan, advance: Callable[[int], object]) -> None:
    def copy(size: int, transfer: Callable[..., object]) -> None:
        told = 0

        def progress(done: int) -> None:
            nonlocal told
            advance(done - told)
            told = done

        transfer(progress=progress)

    for make in plan.folders:
        make()
    threads = ThreadPoolExecutor(AT_ONCE)
    try:
        list(threads.map(lambda file: copy(*file), plan.files))
    finally:
        threads.shutdown(cancel_futures=True)


def _contents_only(source: str) -> bool:
    """As with cp, `folder/.` stands for what is in it."""
    return posixpath.basename(source.rstrip("/")) in ("", ".", "..", "~")


def _plan_upload(plan: Plan, session: Session, source: str, target: str) -> None:
    top = Path(source)
    top.stat()
    try:
        # With the slash, a link to a folder counts as one.
        is_folder = target.endswith("/") or session.entry(target).type == "directory"
    except NotFound:
        is_folder = False
    if is_folder and not _contents_only(source):
        target = posixpath.join(target, top.name)
    waiting = [(top, target)]
    for path, there in waiting:
        if not there.isprintable() and there.encode(errors="replace").decode() != there:
            plan.skip(ascii(str(path)), "its name is not UTF-8")
        elif path.is_symlink() and path != top:
            plan.skip(path, "it is a symbolic link")
        elif path.is_dir():
            names = sorted(os.listdir(path))
            waiting += [(path / name, posixpath.join(there, name)) for name in names]
            plan.folders += [] if names else [partial(session.make_directory, there)]
        elif path.is_file():
            plan.files.append((path.stat().st_size, partial(session.upload, path, there)))
        else:
            plan.skip(path, "it is not a regular file")


def _plan_download(plan: Plan, session: Session, source: str, target: str) -> None:
    top, here = session.entry(source), Path(target)
    if (target.endswith("/") or here.is_dir()) and not _contents_only(source):
        plan.folders.append(partial(here.mkdir, parents=True, exist_ok=True))
        here = inside(here, posixpath.basename(source.rstrip("/")))
    if top.type != "directory":
        plan.files.append((top.size, partial(_fetch, session, top, here)))
        return
    waiting = [(top, here, 0)]
    for entry, path, depth in waiting:
        if depth > MAX_DEPTH or len(waiting) > MAX_ENTRIES:
            raise Failure(f"A folder may hold {MAX_ENTRIES} entries, {MAX_DEPTH} deep.", "too_large")
        if entry.type == "directory":
            plan.folders.append(partial(path.mkdir, exist_ok=True))
            waiting += [(each, inside(path, each.name), depth + 1) for each in session.entries(entry.path)]
        elif entry.type == "file":
            plan.files.append((entry.size, partial(_fetch, session, entry, path)))
        else:
            plan.skip(entry.path, "it is a symbolic link" if entry.target else "it is not a regular file")


def _fetch(session: Session, entry: Entry, path: Path, progress: Callable[[int], object]) -> None:
    session.download(entry.path, path, progress=progress)
    if entry.type == "file" and entry.mode & 0o100:
        mode = path.stat().st_mode
        path.chmod(mode | (mode & 0o444) >> 2)
