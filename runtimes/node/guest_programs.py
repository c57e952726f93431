"""Stockade's own programs, run in a sandbox. What they say is as untrusted as the sandbox."""

import asyncio
import inspect
import json
from pathlib import Path
from types import ModuleType
from typing import Any

from runtimes.base.errors import HalfOpenSockets, HoldsDeletedFiles, RuntimeFailure
from runtimes.channel.flow import ERRORS, OUTPUT
from runtimes.channel.frames import CHUNK_BYTES, ProtocolError
from runtimes.drivers.streams import GuestMessage, Transfer, checked, guest_text
from runtimes.guest import holders, listeners, proxy, rescue, root_layer
from runtimes.images.agents import GUEST_PATH, PYTHON_ARGV
from runtimes.node.session import Session
from runtimes.protocol.errors import NodeError
from runtimes.protocol.ports import Listener
from runtimes.protocol.records import Holder
from runtimes.protocol.specs import has_lasting_root
from runtimes.storage.volumes import DURABLE_FOLDERS

MAX_ANSWER_BYTES = 1024 * 1024
RESCUE_SECONDS = 600
_OUTSIDE_ROOT = ["/proc", "/sys", "/dev", "/tmp", "/run", "/input", GUEST_PATH, *DURABLE_FOLDERS.values()]


class _Program(Transfer):
    lanes = (OUTPUT, ERRORS)

    def __init__(self) -> None:
        super().__init__()
        self.printed = {lane: bytearray() for lane in self.lanes}

    def on_data(self, lane: int, offset: int, data: bytes) -> None:
        self.printed[lane] += data[: MAX_ANSWER_BYTES - len(self.printed[lane])]
        self.consumed(lane, len(data))


async def run(
    session: Session, program: ModuleType, request: GuestMessage, seconds: float, *, as_user: bool = False
) -> Any:
    if not session.link:
        raise RuntimeFailure("Its agent is gone.")
    argv, running = [*PYTHON_ARGV, "-c", inspect.getsource(program)], _Program()
    data = json.dumps(request).encode()
    # A sandbox whose root filesystem is read-only has no root.
    user = "root" if session.driver.writable_root and not as_user else "user"
    try:
        async with asyncio.timeout(seconds):
            session.link.open(
                running, {"type": "command", "argv": argv, "user": user, "cwd": "/", "stdin": True}
            )
            for start in range(0, len(data), CHUNK_BYTES):
                await running.write(data[start : start + CHUNK_BYTES], None)
            running.end_input()
            if (await running.result()).get("exit_code"):
                raise RuntimeFailure(
                    guest_text(running.printed[ERRORS][-300:].decode(errors="replace").strip())
                )
        return json.loads(running.printed[OUTPUT])
    except TimeoutError:
        raise RuntimeFailure(f"It did not finish in {seconds:.0f} s.") from None
    except (NodeError, ValueError, RecursionError) as error:
        raise RuntimeFailure(guest_text(error)) from None
    finally:
        running.release()


async def find_holders(
    session: Session, failure: Exception, *, end: bool = False, wait_seconds: float = 0
) -> list[Holder]:
    """The processes that caused this failure of a snapshot, as far as the sandbox says.

    Handshakes are given `wait_seconds` to end.
    """
    request: GuestMessage
    if isinstance(failure, HoldsDeletedFiles):
        under = ["/"] if has_lasting_root(session.record.origin) else list(DURABLE_FOLDERS.values())
        request = {"of": "files", "under": under, "tolerated_bytes": failure.tolerated_bytes}
    elif isinstance(failure, HalfOpenSockets):
        request = {"of": "sockets", "wait_seconds": wait_seconds}
    else:
        return []
    try:
        found = await run(
            session, holders, request | {"end": end}, wait_seconds + session.settings.agent_seconds
        )
        return [
            Holder(
                pid=checked(holder, "pid", int),
                command=guest_text(checked(holder, "command", str)),
                path=guest_text(checked(holder, "path", str)),
            )
            for holder in checked({"holders": found}, "holders", list)[: holders.MAX_NAMED]
        ]
    except (RuntimeFailure, ProtocolError):
        return []


async def find_listeners(session: Session) -> list[Listener]:
    found = await run(session, listeners, {"hidden": [proxy.PORT]}, session.settings.agent_seconds)
    commands = {
        checked(each, "port", int): guest_text(checked(each, "command", str), listeners.MAX_COMMAND_BYTES)
        for each in checked({"ports": found}, "ports", list)[: listeners.MAX_PORTS]
    }
    return [Listener(port, commands[port]) for port in sorted(commands) if 0 < port < 65536]


async def rescue_root(session: Session) -> None:
    digest = session.record.origin["image"]
    if (image := session.images.by_digest(digest)) is None:
        raise RuntimeFailure("Its image is not on this node.")
    request = {
        "image": await asyncio.to_thread(_signatures, image.rootfs),
        "left_out": _OUTSIDE_ROOT,
        "layer": f"{DURABLE_FOLDERS['home']}/{root_layer.RESCUED}{digest.removeprefix('sha256:')}",
        "removed": root_layer.REMOVED,
    }
    await run(session, rescue, request, RESCUE_SECONDS)


def _signatures(rootfs: Path) -> dict[str, list[object]]:
    found, unread = {}, [rootfs]
    while unread:
        for path in unread.pop().iterdir():
            if (name := f"/{path.relative_to(rootfs)}") not in _OUTSIDE_ROOT:
                found[name] = rescue.signature(str(path))
                if path.is_dir() and not path.is_symlink():
                    unread.append(path)
    return found
