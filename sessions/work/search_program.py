"""The program that `searching` sends into a sandbox. It may use only what the agent's own Python has."""

import fnmatch
import os
import re
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

SKIPPED = {".git", ".venv", "__pycache__", "node_modules"}
MAX_FILE_BYTES = 64 * 1024 * 1024
MAX_LINE_LENGTH = 300
MAX_OUTPUT_LENGTH = 25_000
MAX_WARNINGS = 10

_unread: list[str] = []


def ignored_by_git(folder: str) -> set[str]:
    # A repository can name a program as its monitor, and a search must run none.
    argv = "git -c core.fsmonitor=false ls-files -z --others --ignored --exclude-standard --directory"
    with suppress(OSError):
        listed = subprocess.run(argv.split(), cwd=folder, capture_output=True, check=False).stdout
        return {os.path.normpath(f"{folder}/{os.fsdecode(name)}") for name in listed.split(b"\0") if name}
    return set()


def files_under(top: str) -> Iterator[str]:
    """Regular files in name order. No link is followed, except `top`."""
    if not os.path.isdir(top):
        yield top
        return
    folders, ignored = [top], set()
    while folders:
        try:
            entries = sorted(os.scandir(folder := folders.pop()), key=lambda entry: entry.name)
        except OSError as error:
            _unread.append(f"{folder}: {error.strerror}")
            continue
        if folder == top or any(entry.name == ".git" for entry in entries):
            ignored |= ignored_by_git(folder)
        entries = [entry for entry in entries if entry.name not in SKIPPED and entry.path not in ignored]
        yield from (entry.path for entry in entries if entry.is_file(follow_symlinks=False))
        folders += [entry.path for entry in reversed(entries) if entry.is_dir(follow_symlinks=False)]


def glob_matcher(glob: str) -> Callable[[str], bool]:
    """One with no slash matches a name at any depth. It takes `**`, and one `{a,b}`."""
    head, choices, tail = (
        found.groups() if (found := re.match(r"(.*?)\{(.*?)\}(.*)", glob)) else (glob, "", "")
    )
    globs = [f"{head}{choice}{tail}".removeprefix("./") for choice in choices.split(",")]
    split = [(each if "/" in each else f"**/{each}").split("/") for each in globs]
    return lambda path: any(_matches(path.split("/"), parts) for parts in split)


def _matches(names: list[str], parts: list[str]) -> bool:
    if not (names and parts):
        return not (names or parts)
    if parts[0] == "**":
        return len(parts) == 1 or _matches(names, parts[1:]) or _matches(names[1:], parts)
    return fnmatch.fnmatchcase(names[0], parts[0]) and _matches(names[1:], parts[1:])


def text_of(path: str) -> str:
    """Nothing for a binary file."""
    with open(path, "rb") as file:
        if b"\0" in (data := file.read(8192)):
            return ""
        data += file.read(MAX_FILE_BYTES) if len(data) == 8192 else b""
    if len(data) > MAX_FILE_BYTES:
        raise OSError(0, f"It has over {MAX_FILE_BYTES:,} bytes")
    return data.decode(errors="replace").replace("\r\n", "\n")


def shortened(line: str, around: int = 0) -> str:
    start = max(0, min(around - MAX_LINE_LENGTH // 3, len(line) - MAX_LINE_LENGTH))
    end = start + MAX_LINE_LENGTH
    return "…" * (start > 0) + line[start:end] + "…" * (end < len(line))


def matching_lines(text: str, regex: re.Pattern[str], context: int) -> Iterator[tuple[bool, str]]:
    """Each line to show, as grep does, after whether it is a match."""
    before: deque[tuple[int, str]] = deque(maxlen=context)
    shown_until = 0
    for number, line in enumerate(text.removesuffix("\n").split("\n") if text else [], 1):
        if found := regex.search(line):
            yield from ((False, f"-{at}-{shortened(earlier)}") for at, earlier in before)
            yield True, f":{number}:{shortened(line, found.start())}"
            before.clear()
            shown_until = number + context
        elif number <= shown_until:
            yield False, f"-{number}-{shortened(line)}"
        else:
            before.append((number, line))


def results(top: str, regex: re.Pattern[str] | None, glob: str, context: int) -> Iterator[tuple[bool, str]]:
    wanted = glob_matcher(glob.removeprefix(f"{top}/") or "*")
    for path in files_under(top):
        if not wanted(path[len(top) :].lstrip("/") or os.path.basename(path)):
            continue
        name = os.fsencode(path).decode(errors="backslashreplace").replace("\n", "\\n")
        name = name.removeprefix("/workspace/")
        try:
            if regex:
                yield from ((hit, name + line) for hit, line in matching_lines(text_of(path), regex, context))
            else:
                yield True, f"{os.path.getsize(path)} {name}"
        except OSError as error:
            _unread.append(f"{name}: {error.strerror}")


def main(top: str, pattern: str, glob: str, ignore_case: bool, context: int, limit: int) -> int:
    try:
        regex = re.compile(pattern, re.IGNORECASE * ignore_case) if pattern else None
    except (re.error, OverflowError, RecursionError) as error:
        print(f"The pattern is not a regular expression: {error}.", file=sys.stderr)
        return 2
    if not (os.path.isdir(top) or os.path.isfile(top)):
        print(f"{top} is not a file or a folder that you may open.", file=sys.stderr)
        return 2
    room = MAX_OUTPUT_LENGTH
    for is_match, line in results(top, regex, glob, context):
        limit, room = limit - is_match, room - len(line) - 1
        if min(limit, room) < 0:
            break
        # At once, so that a search that runs out of time still shows what it found.
        print(line, flush=True)
    if _unread:
        print(f"{len(_unread)} could not be searched:", *_unread[:MAX_WARNINGS], sep="\n", file=sys.stderr)
    return 3 if min(limit, room) < 0 else 0
