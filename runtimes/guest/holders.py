"""Which processes keep gVisor from taking a snapshot, and ending them.

The node also sends this file's text to be run, so that it works beside an agent of any age. So it imports
nothing of Stockade's.
"""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

DELETED = " (deleted)"
# gVisor keeps these itself, and can save them in any state.
IN_SANDBOX = re.compile(r"/(tmp|run|dev|proc)(/|$)|/memfd:|/SYSV|/\[")
MAX_NAMED = 100
GRACE_SECONDS = 2
_ESTABLISHED, _HANDSHAKING, _LISTENING = "01", ("02", "03"), "0A"


class Hold(NamedTuple):
    pid: int
    path: str
    # As its `cwd` or `exe`, by an `fd`, or in a `map`.
    how: str = "fd"
    size: int = 0


class Socket(NamedTuple):
    # As a descriptor's link gives it.
    name: str
    state: str
    port: int
    peer_port: int


@contextmanager
def _as_owner_of(pid: int) -> Iterator[None]:
    """Root has no CAP_SYS_PTRACE here, so only a process's own user may look into it."""
    with open(f"/proc/{pid}/status", "rb") as file:
        uid, gid = map(int, re.findall(rb"^[UG]id:\s+(\d+)", file.read(), re.MULTILINE))
    os.setresgid(gid, gid, 0)
    os.setresuid(uid, uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)


def _holds_of(pid: int) -> Iterator[Hold]:
    for link in ("cwd", "exe", *(f"fd/{name}" for name in os.listdir(f"/proc/{pid}/fd"))):
        with suppress(OSError):
            path = os.readlink(f"/proc/{pid}/{link}")
            size = os.stat(f"/proc/{pid}/{link}").st_size if path.endswith(DELETED) and link != "cwd" else 0
            yield Hold(pid, path, link.partition("/")[0], size)
    with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
        for fields in (line.rstrip("\n").split(None, 5) for line in maps):
            if len(fields) == 6:
                start, end = (int(address, 16) for address in fields[0].split("-"))
                yield Hold(pid, fields[5], "map", int(fields[2], 16) + end - start)


def holds(pids: list[int] | None = None) -> list[Hold]:
    """Everything that processes have open, mapped or as their directory. The caller is root."""
    found: list[Hold] = []
    for pid in pids or [int(name) for name in os.listdir("/proc") if name.isdigit()]:
        if pid not in (1, os.getpid()):
            with suppress(OSError, ValueError), _as_owner_of(pid):
                found += _holds_of(pid)
    return found


def deleted(pids: list[int] | None = None) -> list[Hold]:
    return [
        hold._replace(path=hold.path.removesuffix(DELETED))
        for hold in holds(pids)
        if hold.path.endswith(DELETED) and not IN_SANDBOX.match(hold.path)
    ]


def _largest(found: list[Hold], tolerated_bytes: int) -> list[Hold]:
    """Of as few files as leave the rest within the limit. All, if the sizes that can be seen already are."""
    sizes = {hold.path: hold.size for hold in sorted(found, key=lambda hold: hold.size)}
    left, chosen = sum(sizes.values()), set()
    for path in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if left > tolerated_bytes:
            left -= sizes[path]
            chosen.add(path)
    return [hold for hold in found if hold.path in chosen] or found


def _tcp_sockets() -> Iterator[Socket]:
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError), open(table) as file:
            for fields in map(str.split, file.readlines()[1:]):
                own, peer = (int(address.rpartition(":")[2], 16) for address in fields[1:3])
                yield Socket(f"socket:[{fields[9]}]", fields[3], own, peer)


def _handshaking_ports() -> dict[str, int]:
    return {each.name: each.port for each in _tcp_sockets() if each.state in _HANDSHAKING}


def _unaccepting_ports() -> dict[str, int]:
    """A listener's half of a handshake is in no table. It shows only as a client that has no peer."""
    sockets = list(_tcp_sockets())
    pairs = {(each.port, each.peer_port) for each in sockets}
    # Not a client whose peer has closed, which any server leaves behind.
    clients = (each for each in sockets if each.state == _ESTABLISHED)
    called = {each.peer_port for each in clients if (each.peer_port, each.port) not in pairs}
    return {each.name: each.port for each in sockets if each.state == _LISTENING and each.port in called}


def _half_open(wait_seconds: float) -> list[Hold]:
    deadline = time.monotonic() + wait_seconds
    while (ports := _handshaking_ports()) and time.monotonic() < deadline:
        time.sleep(0.05)
    # Not while the node would still try again: a listener that is merely busy looks the same.
    if not (ports or wait_seconds):
        ports = _unaccepting_ports()
    return [Hold(hold.pid, f"TCP port {ports[hold.path]}") for hold in holds() if hold.path in ports]


def _command_of(pid: int) -> str:
    """Empty once it has ended."""
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read(200).replace(b"\0", b" ").decode(errors="replace").strip()
    return ""


def _end(pids: set[int]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        for pid in filter(_command_of, pids):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        deadline = time.monotonic() + GRACE_SECONDS
        while any(map(_command_of, pids)) and time.monotonic() < deadline:
            time.sleep(0.02)


def main(request: dict[str, Any]) -> list[dict[str, Any]]:
    if request["of"] == "sockets":
        found = _half_open(request["wait_seconds"])
    else:
        found = [hold for hold in deleted() if hold.path.startswith(tuple(request["under"]))]
        if request["tolerated_bytes"] is not None:
            found = _largest(found, request["tolerated_bytes"])
    # One line for each process, or a library's holders would crowd out the rest.
    paths = {hold.pid: hold.path for hold in reversed(found)}
    named = [{"pid": pid, "command": _command_of(pid), "path": paths[pid]} for pid in sorted(paths)]
    if request["end"]:
        _end(set(paths))
    return named[:MAX_NAMED]


if __name__ == "__main__":
    json.dump(main(json.load(sys.stdin)), sys.stdout)
