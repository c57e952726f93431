"""`stockade cp`."""

import os
import posixpath
import shlex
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
from stockade.cli.local_paths import inside, make_link
from stockade.links import destinations

AT_ONCE = 8
# A sandbox can make up folders without end.
MAX_ENTRIES, MAX_DEPTH = 1_000_000, 100
# Well under the most that a command may have.
SCRIPT_CHARACTERS = 20_000
LEAVES = "it is a symbolic link that leads out of the folder, or in a circle"


@dataclass
class Plan:
    folders: list[Callable[[], object]] = field(default_factory=list)
    # Each with its size. It takes `progress`.
    files: list[tuple[int, Callable[..., object]]] = field(default_factory=list)
    # These come last, so that nothing is written through a link. Each returns how many it made.
    links: list[Callable[[], int]] = field(default_factory=list)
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
    links = sum(make() for make in plan.links)
    if arguments.json:
        print_json({"files": len(plan.files), "links": links, "bytes": total, "skipped": plan.skipped})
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
    waiting, links = [(top, target)], {}
    for path, there in waiting:
        if not _is_utf8(there):
            plan.skip(ascii(str(path)), "its name is not UTF-8")
        elif path.is_symlink() and path != top:
            links[path.relative_to(top).as_posix()] = os.readlink(path)
        elif path.is_dir():
            names = sorted(os.listdir(path))
            waiting += [(path / name, posixpath.join(there, name)) for name in names]
            plan.folders += [] if names else [partial(session.make_directory, there)]
        elif path.is_file():
            plan.files.append((path.stat().st_size, partial(session.upload, path, there)))
        else:
            plan.skip(path, "it is not a regular file")
    lines = []
    for name, destination in destinations(links).items():
        there = posixpath.join(target, name)
        if destination is None:
            plan.skip(top / name, LEAVES)
        elif not _is_utf8(links[name]):
            plan.skip(top / name, "it is a symbolic link to a name that is not UTF-8")
        else:
            lines.append((posixpath.dirname(there) or ".", posixpath.basename(there), links[name]))
    if lines:
        plan.links.append(partial(_link_in_sandbox, session, lines))


def _is_utf8(name: str) -> bool:
    return name.encode(errors="replace").decode() == name


def _link_in_sandbox(session: Session, links: list[tuple[str, str, str]]) -> int:
    """Each is a folder, a name and a target. It runs `ln`, which an agent of any age can do."""
    folders = {}
    for folder in {folder for folder, _, _ in links}:
        session.make_directory(folder)
        # In full, since a command would not read `~` as the file routes do.
        folders[folder] = session.entry(folder).path
    scripts = [""]
    for folder, name, target in links:
        if len(scripts[-1]) > SCRIPT_CHARACTERS:
            scripts.append("")
        scripts[-1] += shlex.join(["ln", "-sfT", "--", target, posixpath.join(folders[folder], name)]) + "\n"
    for script in scripts:
        done = session.run(["sh", "-ec", script])
        for notice in done.notices:
            warn(notice.detail)
        if done.exit_code != 0:
            raise Failure(f"The links could not be made: {done.stderr.strip() or done.reason}", "link_failed")
    return len(links)


def _plan_download(plan: Plan, session: Session, source: str, target: str) -> None:
    top, here = session.entry(source), Path(target)
    if (target.endswith("/") or here.is_dir()) and not _contents_only(source):
        plan.folders.append(partial(here.mkdir, parents=True, exist_ok=True))
        here = inside(here, posixpath.basename(source.rstrip("/")))
    if top.type != "directory":
        plan.files.append((top.size, partial(_fetch, session, top, here)))
        return
    waiting, links, folders = [(top, here, 0)], {}, set()
    for entry, path, depth in waiting:
        if depth > MAX_DEPTH or len(waiting) > MAX_ENTRIES:
            raise Failure(f"A folder may hold {MAX_ENTRIES} entries, {MAX_DEPTH} deep.", "too_large")
        if entry.type == "directory":
            plan.folders.append(partial(path.mkdir, exist_ok=True))
            folders.add(path)
            waiting += [
                (each, inside(path, each.name, replacing_link=each.type == "symlink"), depth + 1)
                for each in session.entries(entry.path)
            ]
        elif entry.type == "file":
            plan.files.append((entry.size, partial(_fetch, session, entry, path)))
        elif entry.type == "symlink" and entry.target:
            links[path.relative_to(here).as_posix()] = entry.target
        else:
            plan.skip(entry.path, "it is not a regular file")

    def link(name: str, destination: str | None) -> int:
        if destination is None or not make_link(here, name, links[name], destination, folders):
            plan.skip(posixpath.join(top.path, name), LEAVES)
            return 0
        return 1

    plan.links += [partial(link, *each) for each in destinations(links).items()]


def _fetch(session: Session, entry: Entry, path: Path, progress: Callable[[int], object]) -> None:
    session.download(entry.path, path, progress=progress)
    if entry.type == "file" and entry.mode & 0o100:
        mode = path.stat().st_mode
        path.chmod(mode | (mode & 0o444) >> 2)
