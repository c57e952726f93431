"""The gVisor driver."""

import asyncio
import ctypes
import hashlib
import json
import os
import shutil
import signal
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from runtimes.contract import (
    LIMIT_NAMES,
    MIB,
    ByteStream,
    Capabilities,
    Inspection,
    Limits,
    Options,
    Origin,
    OriginGone,
    RuntimeFailure,
    Spec,
    host_memory_mb,
)
from runtimes.drivers import cgroups, fifos, with_defaults
from runtimes.drivers.gvisor import bundle, flags
from runtimes.drivers.gvisor.runsc import TRANSFER_SECONDS, Runsc, wait_for_calls_under
from runtimes.layout import Layout
from runtimes.storage import importer, views
from runtimes.storage.agents import AgentStore, boot_argv
from runtimes.storage.builds import Build, BuildStore
from runtimes.storage.images import ImageStore
from runtimes.storage.sizes import allocated_bytes
from runtimes.storage.volumes import Scratch, Volume

STOP_SECONDS = 30
_PR_SET_CHILD_SUBREAPER = 36


def host_tasks(limits: Limits) -> int:
    """A guest process takes up to four host tasks, and root and the user each have their own count."""
    return 2 * 4 * limits.processes + 256


async def _all(*steps: Awaitable[None]) -> None:
    """Run steps together and wait for every one, so that none is still at work during the clean-up."""
    for outcome in await asyncio.gather(*steps, return_exceptions=True):
        if outcome is not None:
            raise outcome


class GvisorRuntime:
    name = "gvisor"

    def __init__(self, layout: Layout, build: Build) -> None:
        self._root = layout.node / "gvisor"
        self._installation = hashlib.sha256(bytes(layout.node)).hexdigest()[:12]
        self._hierarchy = cgroups.detect()
        self._images, self._builds = ImageStore(layout.images), BuildStore(layout.images)
        self._agents = AgentStore(layout.images)
        self._current = {"build": build.digest, "agent": self._agents.ensure_current()}
        self._binary, self._creating = build.binary, 0

    async def capabilities(self, options: Options) -> Capabilities:
        await flags.for_options(self._binary, with_defaults(self.name, options))
        return Capabilities(
            keeps_memory=True, enforces=LIMIT_NAMES, overhead_mb=192, boundary="gVisor's own kernel"
        )

    def builds(self) -> list[dict[str, str]]:
        kept = sorted(self._builds.all(), key=lambda build: build.digest != self._current["build"])
        return [{"digest": build.digest, "version": build.version} for build in kept]

    async def recover(self) -> None:
        # Sandboxes become our children. Under an init that reaps slowly, they would linger as zombies.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        await wait_for_calls_under(self._root)
        # A node that was killed while it read a sleeping session's volume has left it mounted.
        for mount_point in self._root.glob("*/volume"):
            if not self._run_folder(mount_point.parent.name).exists():
                await Volume(mount_point.parent).unmount()

    async def sessions(self) -> list[str]:
        return await asyncio.to_thread(lambda: [folder.name for folder in self._root.glob("*")])

    async def stored_bytes(self, session: str) -> int:
        disks = (Volume(self._root / session), Scratch(self._run_folder(session)))
        return sum(allocated_bytes(disk.image) for disk in disks)

    async def create(self, session: str, spec: Spec, origin: Origin | None = None, *, inputs: Path) -> Origin:
        cgroup, folder, limits = self._cgroup(session), self._run_folder(session), spec.limits
        if folder.exists() or cgroup.pids():
            raise RuntimeFailure("The session's last sandbox has not been seen to stop.")
        origin = origin or self._fresh_origin(spec)
        binary, rootfs, agent = self._locate(origin)
        chosen = await flags.for_options(binary, with_defaults(self.name, spec.options))
        volume = Volume(folder.parent)
        self._creating += 1
        try:
            folder.mkdir(parents=True)
            await _all(volume.attach(limits.disk_mb), Scratch(folder).attach(limits.disk_mb))
            # gVisor reports the limit that it finds now as the guest's MemTotal. The margin comes after.
            cgroup.create(cpus=limits.cpus, memory_bytes=limits.memory_mb * MIB, tasks=host_tasks(limits))
            configuration = bundle.configuration(
                rootfs=rootfs,
                argv=boot_argv(agent),
                agent=views.mount_read_only(agent, folder / "views/agent"),
                volume=volume.mount_point,
                inputs=views.mount_read_only(inputs, folder / "views/input"),
                cgroup=cgroup.path,
                limits=limits,
            )
            (folder / "config.json").write_text(json.dumps(configuration))
            runsc = self._runsc(session)
            runsc.use(binary, chosen)
            with fifos.guest_ends(folder) as stdio:
                await runsc("create", "--bundle", folder, "--pid-file", folder / "pid", stdio=stdio)
            cgroup.raise_memory(host_memory_mb(limits.memory_mb, spec.overhead_mb) * MIB)
        except OSError as error:
            raise RuntimeFailure(f"The sandbox could not be set up: {error}") from error
        finally:
            self._creating -= 1
        return origin

    def _fresh_origin(self, spec: Spec) -> Origin:
        image = self._images.pinned(spec.image, spec.image_digest)
        if image is None:
            raise RuntimeFailure(f"The image {spec.image} is not on this node.")
        return self._current | {"image": image.digest}

    def _locate(self, origin: Origin) -> tuple[Path, Path, Path]:
        if (build := self._builds.by_digest(origin["build"])) is None:
            raise OriginGone("The runsc build that it was taken with is gone.")
        if (image := self._images.by_digest(origin["image"])) is None:
            raise OriginGone("The image that it was taken with is gone.")
        if (agent := self._agents.by_digest(origin["agent"])) is None:
            raise OriginGone("The agent that it was taken with is gone.")
        return build.binary, image.rootfs, agent

    async def start(self, session: str) -> None:
        await self._runsc(session)("start")

    async def restore(self, session: str, folder: Path) -> None:
        arguments = ("--detach", "--bundle", self._run_folder(session), "--image-path", folder)
        await self._runsc(session)("restore", *arguments, seconds=TRANSFER_SECONDS)

    async def connect(self, session: str) -> ByteStream:
        return await fifos.connect(self._run_folder(session))

    async def inspect(self, session: str) -> Inspection:
        # Through the cgroup alone: runsc hangs on a frozen sandbox, and calls a zombie running.
        cgroup = self._cgroup(session)
        try:
            alive = int((self._run_folder(session) / "pid").read_text()) in cgroup.pids()
            use = (cgroup.cpu_seconds(), cgroup.memory_bytes())
            return Inspection(alive, *use, cgroup.oom_kills() > 0, Volume(self._root / session).has_failed())
        except (FileNotFoundError, ValueError):
            return Inspection(alive=False)

    async def freeze(self, session: str) -> None:
        self._cgroup(session).set_frozen(True)

    async def thaw(self, session: str) -> None:
        with suppress(FileNotFoundError):
            self._cgroup(session).set_frozen(False)

    async def copy_output(
        self, session: str, draft: Path, paths: list[str] | None, budget: importer.Budget
    ) -> None:
        async with self._fenced_output(session) as output:
            await asyncio.to_thread(importer.copy_output, output, draft, paths, budget)

    @asynccontextmanager
    async def _fenced_output(self, session: str) -> AsyncIterator[Path]:
        volume, cgroup = Volume(self._root / session), self._cgroup(session)
        if self._run_folder(session).exists() or cgroup.pids():
            await cgroups.confirm_frozen(cgroup)
            yield volume.mount_point / "output"
            if not cgroup.is_frozen():
                raise RuntimeFailure("The sandbox was thawed while its files were read.")
            return
        await volume.attach_to_read()
        try:
            yield volume.mount_point / "output"
        finally:
            await volume.unmount()

    async def snapshot(self, session: str, folder: Path) -> None:
        runsc = self._runsc(session)
        await self.thaw(session)
        # Unpaused, it would run on after the checkpoint and repeat those writes when restored.
        await runsc("pause")
        # Without --leave-running, a checkpoint that fails destroys the sandbox.
        arguments = ("--leave-running", "--compression=none", "--image-path", folder)
        await runsc("checkpoint", *arguments, seconds=TRANSFER_SECONDS)
        await Volume(self._root / session).flush()

    async def proceed(self, session: str) -> None:
        await self.thaw(session)
        runsc = self._runsc(session)
        status = await runsc.status()
        if status == "paused":
            await runsc("resume")
        elif status != "running":
            raise RuntimeFailure(f"The sandbox is {status}, and cannot go on.")

    async def stop(self, session: str) -> None:
        folder = self._run_folder(session)
        await self._kill(session)
        await _all(Scratch(folder).unmount(), Volume(folder.parent).unmount())
        try:
            views.remove_all(folder / "views")
        except OSError as error:
            raise RuntimeFailure(f"A folder of the sandbox is still mounted: {error}") from error
        self._runsc(session).remove_socket()
        with suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.rmtree, folder)
        if not self._creating:
            self._cgroup(session).remove_parent_if_empty()

    async def _kill(self, session: str) -> None:
        # Not `runsc kill`, which refuses a paused sandbox.
        cgroup, killed = self._cgroup(session), self._recorded_pids(session)
        deadline = time.monotonic() + STOP_SECONDS
        while time.monotonic() < deadline:
            pids = cgroup.pids()
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            # Only after the kill, so that a frozen guest runs no further.
            await self.thaw(session)
            killed = {pid for pid in killed.union(pids) if _is_unreaped_child(pid)}
            if not pids and not killed and not _reap_stubs():
                with suppress(OSError):
                    cgroup.remove()
                    return
            await asyncio.sleep(0.003)
        raise RuntimeFailure(f"The sandbox's processes were still there {STOP_SECONDS} s after the kill.")

    def _recorded_pids(self, session: str) -> set[int]:
        """The sandbox and its gofer. Once dead they are in no cgroup, but must still be reaped."""
        for path in self._run_folder(session).glob("state/*.state"):
            with suppress(OSError, ValueError, LookupError, TypeError):
                state = json.loads(path.read_bytes())
                return {pid for pid in (state["sandbox"]["pid"], state["goferPid"]) if _is_runsc(pid)}
        return set()

    async def destroy(self, session: str) -> None:
        await self.stop(session)
        with suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.rmtree, self._root / session)

    def _run_folder(self, session: str) -> Path:
        return self._root / session / "run"

    def _cgroup(self, session: str) -> cgroups.Cgroup:
        return self._hierarchy.group(f"/stockade-{self._installation}/{session}")

    def _runsc(self, session: str) -> Runsc:
        return Runsc(self._run_folder(session), f"{self._installation}-{session}")


def _is_runsc(pid: int) -> bool:
    """After a reboot a recorded pid may be anyone's. runsc starts its two processes as /proc/self/exe."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text() == "exe\n"
    return False


def _is_unreaped_child(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == 0
    except ChildProcessError:
        return False


def _reap_stubs() -> bool:
    """A sandbox's stubs become our children only as it dies, and by then no cgroup lists them."""
    found = False
    for children in Path("/proc/self/task").glob("*/children"):
        with suppress(OSError):
            for pid in map(int, children.read_text().split()):
                found |= _is_runsc(pid) and not _is_unreaped_child(pid)
    return found
