"""A smoke test of a build on this host: it starts, snapshots and restores a real sandbox."""

import asyncio
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtimes.base import cpu_features
from runtimes.base.errors import RuntimeFailure
from runtimes.base.layout import Layout
from runtimes.base.sizes import MIB
from runtimes.base.tools import SetupError
from runtimes.drivers import cgroup_tree
from runtimes.drivers.gvisor import cpu_pinning
from runtimes.drivers.gvisor.driver import GvisorRuntime
from runtimes.drivers.gvisor.features import Feature, features_of, first_release_with
from runtimes.drivers.link import Link
from runtimes.drivers.streams import Stream
from runtimes.images.builds import Build
from runtimes.images.image_store import DEFAULT_NAME
from runtimes.protocol.specs import Limits, Spec
from runtimes.storage.pool import Pool

STEP_SECONDS = 60
_SESSION = "0" * 32
_SPEC = Spec(DEFAULT_NAME, "", Limits(cpus=1, memory_mb=256, disk_mb=64, processes=64, output_mb=4), {}, True)
_TERMINAL = {"type": "terminal", "name": "trial", "argv": ["sh"], "user": "root", "cols": 200, "rows": 24}
# Each ends in a sum, which shows that the shell ran the line and did not only echo it.
_BEFORE = (
    "x=40; sleep 600 & test -t 0 && echo kept > /usr/trial && echo kept > /tmp/trial; echo $?:$((x + 1))"
)
_AFTER = "kill -0 $! && cat /usr/trial /tmp/trial; echo $?:$((x + 2))"


class _Terminal(Stream):
    durable = True

    def __init__(self) -> None:
        super().__init__()
        self._shown = b""

    def stored(self, lane: int) -> int:
        return len(self._shown)

    def on_data(self, lane: int, offset: int, data: bytes) -> None:
        self._shown += data
        self.consumed(lane, len(data))

    async def require(self, line: str, total: bytes, otherwise: str) -> None:
        self.try_write(f"{line}\n".encode())
        await self.changes.until(lambda: b":" + total in self._shown or not self.attached, STEP_SECONDS)
        if b"0:" + total not in self._shown:
            raise RuntimeFailure(f"{otherwise} {self.refusal or ''}".strip())


def run(store: Path, build: Build) -> None:
    """Raises SetupError with the step that failed. The caller holds the lock on the builds."""
    # Always the same folder, so that the next trial clears up after one that was killed.
    layout = Layout(store / "builds/trial", store)
    try:
        with _step("set up a sandbox"):
            asyncio.run(_run_and_clean_up(layout, build))
    finally:
        cgroup_tree.tree_of(layout.node).release()
        Pool(layout.node).detach()
        shutil.rmtree(layout.data, ignore_errors=True)


@contextmanager
def _step(what: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeFailure, OSError) as error:
        raise SetupError(f"It could not {what}: {str(error) or 'it took too long.'}") from error


async def _run_and_clean_up(layout: Layout, build: Build) -> None:
    runtime = GvisorRuntime(layout, build)
    await runtime.recover()
    await runtime.destroy(_SESSION)
    try:
        await _run(runtime, build, layout.data)
    finally:
        await runtime.destroy(_SESSION)


async def _run(runtime: GvisorRuntime, build: Build, folder: Path) -> None:
    inputs, snapshot, terminal = folder / "input", folder / "snapshot", _Terminal()
    for each in (inputs, snapshot):
        shutil.rmtree(each, ignore_errors=True)
        each.mkdir()
    with _step("start a sandbox"):
        origin = await runtime.create(_SESSION, _SPEC, inputs=inputs)
        await runtime.start(_SESSION)
        link = await _connect(runtime, terminal)
    try:
        with _step("run a terminal"):
            link.open(terminal, _TERMINAL)
            await terminal.require(_BEFORE, b"41", _no_terminal(build))
        if cpu_features.pinned():
            with _step(f"apply {cpu_features.SETTING}"):
                line = f"{cpu_pinning.check_in_guest()}; echo $?:$((x + 3))"
                await terminal.require(line, b"43", "The sandbox has features that are left out.")
        with _step("snapshot a sandbox"):
            await runtime.freeze(_SESSION)
            await runtime.thaw(_SESSION)
            await link.ping(STEP_SECONDS)
            await asyncio.wait_for(runtime.snapshot(_SESSION, snapshot), STEP_SECONDS)
            link.close()
            await runtime.stop(_SESSION)
        with _step("restore a sandbox"):
            await runtime.create(_SESSION, _SPEC, origin, inputs=inputs)
            await asyncio.wait_for(runtime.restore(_SESSION, snapshot), STEP_SECONDS)
            link = await _connect(runtime, terminal)
            await terminal.require(_AFTER, b"42", "Its shell, background process or files were gone.")
    finally:
        link.close()


def _no_terminal(build: Build) -> str:
    fault = "The default image's shell found no working terminal."
    if Feature.NEW_GLIBC_TERMINALS in features_of(build.version):
        return fault
    needed = first_release_with(Feature.NEW_GLIBC_TERMINALS)
    return (
        f"{fault} An image with glibc 2.42 or later needs gVisor {needed} or later. Install such a release, "
        "or replace the image with an older one: `stockade image import default SOURCE`."
    )


async def _connect(runtime: GvisorRuntime, terminal: _Terminal) -> Link:
    link = Link(
        await runtime.connect(_SESSION),
        claim=lambda _: terminal,
        accept=lambda: None,
        on_notice=lambda _: None,
        on_broken=lambda _: None,
    )
    if not await link.handshake(
        {"memory_bytes": _SPEC.limits.memory_mb * MIB, "allow_root": True}, STEP_SECONDS
    ):
        link.close()
        raise RuntimeFailure("Its agent did not answer.")
    return link
