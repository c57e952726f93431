"""Calling `runsc` for one sandbox."""

import asyncio
import json
import re
from contextlib import suppress
from pathlib import Path

from runtimes import programs
from runtimes.contract import RuntimeFailure

# Long enough to save or load the largest session on a slow disk.
TRANSFER_SECONDS = 600


class Runsc:
    """Each sandbox has a state folder of its own, since runsc matches ids by prefix within one."""

    def __init__(self, folder: Path, sandbox_id: str) -> None:
        self._folder, self._id = folder, sandbox_id

    def use(self, binary: Path, flags: list[str]) -> None:
        # Kept on disk: after an upgrade, a running sandbox must still be driven by the build that made it.
        (self._folder / "runsc").symlink_to(binary)
        (self._folder / "flags").write_text(" ".join(flags))

    async def __call__(
        self, *arguments: str | Path, seconds: float = 60, stdio: tuple[int, int] | None = None
    ) -> str:
        log = self._folder / "runsc.log"
        log.unlink(missing_ok=True)
        flags = [
            f"--root={self._folder}/state",
            f"--log={log}",
            "--log-format=json",
            f"--overlay2=root:dir={self._folder}/scratch",
        ]
        try:
            flags += (self._folder / "flags").read_text().split()
            argv = [self._folder / "runsc", *flags, *arguments, self._id]
            return await programs.run(argv, seconds=seconds, stdio=stdio)
        except (RuntimeFailure, FileNotFoundError) as failure:
            raise RuntimeFailure(_explain(_last_error(log) or str(failure))) from None

    async def status(self) -> str:
        return str(json.loads(await self("state"))["status"])

    def remove_socket(self) -> None:
        # Where runsc puts it when the state folder's path is too long for a socket.
        for folder in ("/var/run", "/run", "/tmp"):
            Path(folder, f"runsc-{self._id}.sock").unlink(missing_ok=True)


def _last_error(log: Path) -> str:
    with suppress(OSError, ValueError, LookupError):
        return str(json.loads(log.read_text().splitlines()[-1])["msg"])
    return ""


def _explain(error: str) -> str:
    if deleted := re.search(r'gofer\.\w+\("(.*?)"\)\.beforeSave: deleted', error):
        return f"A process still holds {deleted[1]}, which has been deleted or replaced."
    if "no space left on device" in error:
        return "The host's disk is full."
    return error.partition("\n")[0][:500]


async def wait_for_calls_under(folder: Path) -> None:
    """Let the calls of a killed node finish. Ending one half way would leave runsc's record wrong."""
    flag = f"--root={folder}/".encode()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, TimeoutError):
            argv = (process / "cmdline").read_bytes().split(b"\0")
            if argv[0].endswith(b"/runsc") and argv[1].startswith(flag):
                await asyncio.wait_for(programs.wait_for_exit(int(process.name)), TRANSFER_SECONDS)
