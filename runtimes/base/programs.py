"""Running the host's programs from the node."""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from runtimes.base import syscalls
from runtimes.base.errors import RuntimeFailure

# The node's own environment may hold secrets, and runsc would pass it on to the sandbox's process.
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}


async def wait_for_exit(pid: int) -> None:
    """Wait for any process to end, without polling and without reaping it."""
    try:
        handle = syscalls.pidfd_open(pid)
    except ProcessLookupError:
        return
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(handle, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(handle)
        os.close(handle)


async def run(
    argv: Sequence[str | Path],
    *,
    seconds: float = 60,
    stdio: tuple[int, int] | None = None,
    cwd: Path | None = None,
    env: dict[str, str] | None = None,
) -> str:
    """Run a program and return what it printed, or raise RuntimeFailure with that.

    With `stdio` it gets those two descriptors and no stderr: a sandbox inherits all three, and could fill
    the host's disk through a file.
    """
    with tempfile.TemporaryFile() as output:
        devnull = subprocess.DEVNULL
        stdin, stdout, stderr = (*stdio, devnull) if stdio else (devnull, output.fileno(), output.fileno())
        try:
            process = subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=cwd,
                env=ENVIRONMENT | (env or {}),
                start_new_session=True,
            )
        except OSError as error:
            raise RuntimeFailure(f"{Path(argv[0]).name} could not be run: {error.strerror}.") from error
        try:
            await asyncio.wait_for(wait_for_exit(process.pid), seconds)
        except TimeoutError:
            raise RuntimeFailure(f"{Path(argv[0]).name} did not finish in {seconds:.0f} s.") from None
        finally:
            # Also when the caller is cancelled, or the program would go on under whatever comes next.
            if process.poll() is None:
                process.kill()
                await wait_for_exit(process.pid)
                process.poll()
        output.seek(0)
        text = output.read(64 * 1024).decode(errors="replace").strip()
    if process.returncode:
        raise RuntimeFailure(text or f"{Path(argv[0]).name} exited with {process.returncode}.")
    return text
