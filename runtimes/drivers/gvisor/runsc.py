"""Calling `runsc` for one sandbox."""

import asyncio
import json
import os
import re
import signal
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from runtimes.base import programs
from runtimes.base.errors import HoldsDeletedFiles, RuntimeFailure
from runtimes.base.sizes import MIB
from runtimes.images.builds import HELPERS
from runtimes.protocol.wire import short_address

# Long enough to save or load the largest session on a slow disk.
TRANSFER_SECONDS = 600
# runsc may start its helper programs as `nobody`, who can enter the store only as a working folder.
_HELPERS = {"GVISOR_SIDECAR_BINARIES_DIR": f"/proc/self/cwd/{HELPERS}"}
_HELD_LOG = "runsc.pipe"


class Runsc:
    """Each sandbox has a state folder of its own, since runsc matches ids by prefix within one."""

    def __init__(self, folder: Path, sandbox_id: str) -> None:
        self._folder, self._id = folder, sandbox_id

    @property
    def binary(self) -> Path:
        return (self._folder / "runsc").readlink()

    def use(self, binary: Path, flags: list[str]) -> None:
        # Kept on disk: after an upgrade, a running sandbox must still be driven by the build that made it.
        (self._folder / "runsc").symlink_to(binary)
        (self._folder / "flags").write_text(" ".join(flags))

    async def __call__(
        self, *arguments: str | Path, seconds: float = 60, stdio: tuple[int, int] | None = None
    ) -> str:
        log = self._folder / "runsc.log"
        log.unlink(missing_ok=True)
        try:
            return await self._run(log, arguments, seconds, stdio)
        except (RuntimeFailure, FileNotFoundError) as failure:
            raise _to_failure(
                _last_error(log.read_bytes() if log.exists() else b"") or str(failure)
            ) from None

    async def after(self, first: Awaitable[object], *arguments: str | Path, seconds: float) -> None:
        """A call that acts as soon as `first` has succeeded.

        runsc takes 20 ms to load, which would lengthen a pause by a third. So it loads meanwhile, and then
        waits to open its log, a named pipe.
        """
        (log := self._folder / _HELD_LOG).unlink(missing_ok=True)
        os.mkfifo(log, 0o600)
        call, logged = asyncio.create_task(self._run(log, arguments, seconds, None)), bytearray()
        try:
            await first
            with _reading(log, logged):
                await asyncio.wait([call])
        finally:
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)
        try:
            call.result()
        except (RuntimeFailure, FileNotFoundError) as failure:
            raise _to_failure(_last_error(bytes(logged)) or str(failure)) from None

    async def _run(
        self, log: Path, arguments: Sequence[str | Path], seconds: float, stdio: tuple[int, int] | None
    ) -> str:
        flags = [f"--root={self._folder}/state", f"--log={log}", "--log-format=json"]
        flags += re.split(r"\s(?=--)", (self._folder / "flags").read_text())
        argv = [self._folder / "runsc", *flags, *arguments, self._id]
        return await programs.run(argv, seconds=seconds, stdio=stdio, cwd=self.binary.parent, env=_HELPERS)

    @property
    def is_paused(self) -> bool:
        return self._state().get("status") == "paused"

    async def pause(self) -> None:
        if not self.is_paused:
            await self("pause")

    async def resume(self) -> None:
        if self.is_paused:
            await self("resume")

    async def ensure_running(self) -> None:
        if self.is_paused:
            await self("resume")
        elif (status := json.loads(await self("state"))["status"]) != "running":
            raise RuntimeFailure(f"The sandbox is {status}, and cannot go on.")

    async def collect_garbage(self) -> None:
        """The sandbox would keep a large heap for minutes. runsc has no command for this call."""
        with suppress(OSError, LookupError):
            with short_address(Path(self._state()["sandbox"]["controlSocketPath"])) as address:
                reader, writer = await asyncio.open_unix_connection(address)
            with closing(writer):
                # Go gives memory back only after the second.
                for _ in range(2):
                    writer.write(json.dumps({"method": "Usage.Reduce", "arg": {}}).encode())
                    await asyncio.wait_for(reader.read(4096), 60)

    def pids(self) -> set[int]:
        """The sandbox's process and its gofer, as recorded."""
        state = self._state()
        return {pid for pid in ((state.get("sandbox") or {}).get("pid"), state.get("goferPid")) if pid}

    def _state(self) -> dict[str, Any]:
        """runsc's own record. Asking runsc would take 30 ms, and hang on a frozen sandbox."""
        for path in self._folder.glob("state/*.state"):
            with suppress(OSError, ValueError):
                return dict(json.loads(path.read_bytes()))
        return {}

    def remove_socket(self) -> None:
        # Where runsc puts it when the state folder's path is too long for a socket.
        for folder in ("/var/run", "/run", "/tmp"):
            Path(folder, f"runsc-{self._id}.sock").unlink(missing_ok=True)


@contextmanager
def _reading(pipe: Path, content: bytearray) -> Iterator[None]:
    def read() -> None:
        with suppress(BlockingIOError):
            content.extend(os.read(descriptor, MIB))

    descriptor, loop = os.open(pipe, os.O_RDWR | os.O_NONBLOCK), asyncio.get_running_loop()
    loop.add_reader(descriptor, read)
    try:
        yield
        read()
    finally:
        loop.remove_reader(descriptor)
        os.close(descriptor)


def _last_error(log: bytes) -> str:
    with suppress(ValueError, LookupError):
        return str(json.loads(log.splitlines()[-1])["msg"])
    return ""


def _to_failure(error: str) -> RuntimeFailure:
    if held := re.search(
        r'gofer\.\w+\("(.*?)"\)\.(beforeSave: deleted|prepareSaveDead: (only|invalid))', error
    ):
        return HoldsDeletedFiles(f"A process still holds {held[1]}, which has been deleted or replaced.")
    if "no space left on device" in error:
        return RuntimeFailure("The host's disk is full.")
    return RuntimeFailure(error.partition("\n")[0][:500])


async def wait_for_calls_under(folder: Path) -> None:
    """Let the calls of a killed node finish. Ending one half way would leave runsc's record wrong."""
    flag = f"--root={folder}/".encode()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, TimeoutError):
            argv = (process / "cmdline").read_bytes().split(b"\0")
            if argv[0].endswith(b"/runsc") and argv[1].startswith(flag):
                if argv[2].endswith(_HELD_LOG.encode()) and not _has_opened_log(process):
                    # It has done nothing, and would wait for ever. See `Runsc.after`.
                    os.kill(int(process.name), signal.SIGKILL)
                await asyncio.wait_for(programs.wait_for_exit(int(process.name)), TRANSFER_SECONDS)


def _has_opened_log(process: Path) -> bool:
    return any(os.path.realpath(each).endswith(_HELD_LOG) for each in (process / "fd").iterdir())
