"""The microVM driver."""

import asyncio
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from runtimes.base import cpu_features
from runtimes.base.durable import read_json, sync_path
from runtimes.base.errors import OriginGone, RuntimeFailure, Unsupported
from runtimes.base.importer import Budget
from runtimes.base.layout import CHECKPOINTS, Layout
from runtimes.base.sizes import MIB, allocated_bytes
from runtimes.base.tools import SetupError
from runtimes.base.waiting import uninterruptible
from runtimes.drivers import cgroup_tree, cgroups, fifos, with_defaults
from runtimes.drivers.contract import ByteStream, Inspection
from runtimes.drivers.microvm import control, disks, initramfs, output, prewarm, qemu
from runtimes.drivers.microvm.builds import BuildStore
from runtimes.drivers.microvm.machine import Machine, Plan
from runtimes.images.agents import AgentStore
from runtimes.images.image_store import ImageStore
from runtimes.protocol.specs import (
    LASTING_ROOT,
    LIMIT_NAMES,
    BuildInfo,
    Capabilities,
    Options,
    Origin,
    Spec,
    has_lasting_root,
    host_memory_mb,
)
from runtimes.storage.clones import Clones
from runtimes.storage.pool import Pool
from runtimes.storage.volumes import VolumeFile

STOP_SECONDS = 30
# How long a guest may put off a freeze or a stop, and a fence or a snapshot, while it writes out its cache.
FLUSH_SECONDS, HOLD_SECONDS = 2, 10
# QEMU's threads for the disks and for itself. Each processor adds one.
HOST_TASKS = 256


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SetupError) as error:
        raise RuntimeFailure(f"{what}: {error}") from error


def _runs_docker(options: Options) -> bool:
    return with_defaults("microvm", options)["docker"] == "on"


class MicrovmRuntime:
    name = "microvm"

    def __init__(self, layout: Layout) -> None:
        self._root, self._store = layout.node / self.name, layout.images
        self._pool = Pool(layout.node)
        self._clones, self._checkpoints = Clones(layout.node, host_mounts=False), layout.node / CHECKPOINTS
        self._cgroups = cgroup_tree.tree_of(layout.node)
        self._images, self._builds = ImageStore(layout.images), BuildStore(layout.images)
        self._agents = AgentStore(layout.images)
        self._build, self._agent = self._builds.current(), self._agents.ensure_current()

    async def capabilities(self, options: Options) -> Capabilities:
        isolates = qemu.accelerator() == "kvm"
        if _runs_docker(options) and self._build and not self._build.runs_docker:
            raise Unsupported(
                "The guest kernel has no modules for Docker. Start Stockade again to fetch them."
            )
        return Capabilities(
            keeps_memory=True,
            enforces=LIMIT_NAMES,
            overhead_mb=qemu.KERNEL_MB + qemu.QEMU_MB,
            boundary="A KVM virtual machine with its own kernel" if isolates else qemu.EMULATION_BOUNDARY,
            isolates=isolates,
        )

    def builds(self) -> list[BuildInfo]:
        kept = sorted(self._builds.all(), key=lambda build: build != self._build)
        return [BuildInfo(build.digest, build.version) for build in kept]

    async def recover(self) -> None:
        """Nothing is left to wait for: no disk is mounted, and QEMU starts only once it is in its cgroup."""
        await self._cgroups.hold()
        await asyncio.to_thread(self._pool.attach)

    async def sessions(self) -> list[str]:
        return await asyncio.to_thread(lambda: [folder.name for folder in self._root.glob("*")])

    async def stored_bytes(self, session: str) -> int:
        machine = self._machine(session)
        if not machine.home.exists():
            return 0
        return sum(map(allocated_bytes, (machine.volume, machine.overlay, machine.home / disks.INPUT)))

    async def create(self, session: str, spec: Spec, origin: Origin | None = None, *, inputs: Path) -> Origin:
        machine, limits, accelerator = self._machine(session), spec.limits, qemu.accelerator()
        if machine.folder.exists() or machine.cgroup.pids():
            raise RuntimeFailure("The session's last sandbox has not been seen to stop.")
        boots, origin = origin is None, origin or self._fresh_origin(spec)
        build, rootfs, agent = self._locate(origin)
        if (docker := _runs_docker(spec.options)) and not spec.allow_root:
            raise RuntimeFailure("Docker would give root to a session that may not have it.")

        def disk(key: str, make: Callable[[], Path]) -> str:
            # A snapshot from another node knows the layout of that node's.
            found = disks.by_digest(self._store, origin.get(key, "")) or make()
            if boots:
                origin[key] = disks.digest_in(self._store, found)
            return str(found)

        def lay_out() -> None:
            read_only = {
                "image": disk("image_disk", partial(disks.of_image, rootfs)),
                "agent": disk("agent_disk", partial(disks.of_agent, agent)),
                "input": str(disks.ensure_copy(inputs, machine.home / disks.INPUT)),
            }
            machine.initramfs.write_bytes(initramfs.assemble(build, origin["image"], limits, docker=docker))
            machine.initramfs.chmod(0o444)
            machine.lay_out(
                Plan(accelerator, limits, str(build), read_only, overlay=not has_lasting_root(origin))
            )

        with _failing_as("The sandbox could not be set up"):
            machine.folder.mkdir(parents=True)
            await self._cgroups.hold()
            await self._volume(session).ensure(
                limits.disk_mb, features=disks.VOLUME_FEATURES, host_mounts=False
            )
            if boots:
                self._volume(session).extend(limits.disk_mb)
            await uninterruptible(asyncio.to_thread(lay_out))
            memory_bytes = host_memory_mb(limits.memory_mb, spec.overhead_mb) * MIB
            machine.cgroup.create(
                cpus=limits.cpus, memory_bytes=memory_bytes, tasks=HOST_TASKS + int(limits.cpus)
            )
        return origin

    def _fresh_origin(self, spec: Spec) -> Origin:
        image = self._images.pinned(spec.image, spec.image_digest)
        if image is None:
            raise RuntimeFailure(f"The image {spec.image} is not on this node.")
        if self._build is None:
            raise RuntimeFailure("QEMU has not been fetched. Start Stockade again.")
        origin = {"build": self._build.digest, "agent": self._agent, "image": image.digest} | LASTING_ROOT
        # Under KVM the guest has the host's own CPU. An emulated one is the same everywhere.
        return origin | cpu_features.for_origin(cpu_features.of_host() if qemu.accelerator() == "kvm" else [])

    def _locate(self, origin: Origin) -> tuple[Path, Path, Path]:
        if (build := self._builds.by_digest(origin["build"])) is None:
            raise OriginGone("The QEMU build that it was taken with is gone.")
        if (image := self._images.by_digest(origin["image"])) is None:
            raise OriginGone("The image that it was taken with is gone.")
        if (agent := self._agents.by_digest(origin["agent"])) is None:
            raise OriginGone("The agent that it was taken with is gone.")
        return build.files, image.rootfs, agent

    async def start(self, session: str) -> None:
        machine = self._machine(session)
        with _failing_as("The sandbox could not be started"):
            if machine.plan.accelerator == "kvm":
                await machine.boot()
            elif prewarm.touch(saved := prewarm.path_for(self._store, machine)):
                await machine.load(saved)
            else:
                await machine.boot()
                await machine.save(draft := prewarm.new_draft(saved))
                await machine.unpause()
                await asyncio.to_thread(prewarm.keep, draft, saved)
            await machine.wake()

    async def restore(self, session: str, folder: Path) -> None:
        machine = self._machine(session)
        with _failing_as("The snapshot could not be loaded"):
            taken_with = read_json(folder / "machine.json")
            for name, value in machine.plan.identity().items():
                if taken_with.get(name) != value:
                    raise RuntimeFailure(f"The snapshot was taken with another {name}.")
            await machine.load(folder)
            await machine.wake()

    async def connect(self, session: str) -> ByteStream:
        return await fifos.connect(self._machine(session).folder)

    async def inspect(self, session: str) -> Inspection:
        machine = self._machine(session)
        cgroup = machine.cgroup
        try:
            use = (cgroup.cpu_seconds(), cgroup.memory_bytes())
            return Inspection(bool(cgroup.pids()), *use, cgroup.oom_kills() > 0, machine.disk_has_failed())
        except (FileNotFoundError, ValueError):
            return Inspection(alive=False)

    async def set_cpu_weight(self, session: str, weight: float) -> None:
        self._cgroups.set_cpu_weight(session, weight)

    async def resize(self, session: str, spec: Spec) -> None:
        self._machine(session).cgroup.set_cpus(spec.limits.cpus)

    async def freeze(self, session: str) -> None:
        machine = self._machine(session)
        try:
            # A frozen guest is never run again only to write out its cache.
            await self._request_if_awake(machine, "flush", FLUSH_SECONDS)
        finally:
            # Waited for, or the next call would ask something of a guest that is about to freeze.
            with suppress(RuntimeFailure):
                await cgroups.confirm_frozen(machine.cgroup)

    async def thaw(self, session: str) -> None:
        machine = self._machine(session)
        if machine.running.exists():
            control.send(machine.folder, "wake")
        with suppress(FileNotFoundError):
            machine.cgroup.set_frozen(False)

    async def _request_if_awake(self, machine: Machine, action: str, seconds: float) -> None:
        if machine.is_awake():
            await control.call(machine.folder, action, seconds)

    async def flush(self, session: str) -> None:
        machine = self._machine(session)
        await self._request_if_awake(machine, "hold", HOLD_SECONDS)
        await cgroups.confirm_frozen(machine.cgroup)

    async def copy_output(self, session: str, draft: Path, paths: list[str] | None, budget: Budget) -> None:
        machine = self._machine(session)
        if fenced := machine.folder.exists() or bool(machine.cgroup.pids()):
            await self.flush(session)
        await output.copy(machine.volume, draft, paths, budget)
        if fenced and not machine.cgroup.is_frozen():
            raise RuntimeFailure("The sandbox was thawed while its files were read.")

    async def snapshot(self, session: str, folder: Path) -> None:
        machine = self._machine(session)
        await self.thaw(session)
        await self._request_if_awake(machine, "hold", HOLD_SECONDS)
        with _failing_as("The snapshot could not be written"):
            await machine.save(folder)
            await asyncio.to_thread(sync_path, machine.volume)

    async def check_snapshot(self, session: str, folder: Path) -> None:
        """Any state of a machine can be restored."""

    async def proceed(self, session: str) -> None:
        machine = self._machine(session)
        await self.thaw(session)
        with _failing_as("The sandbox cannot go on"):
            await machine.unpause()
        await self.thaw(session)

    async def stop(self, session: str) -> None:
        machine = self._machine(session)
        await self._request_if_awake(machine, "hold", FLUSH_SECONDS)
        await self._kill(machine.cgroup)
        with suppress(FileNotFoundError):
            # Its user's number will be another's.
            os.chown(machine.volume, 0, 0)
        with suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.rmtree, machine.folder)
        self._cgroups.remove_if_empty()

    async def _kill(self, cgroup: cgroups.Cgroup) -> None:
        deadline = time.monotonic() + STOP_SECONDS
        while time.monotonic() < deadline:
            for pid in (pids := cgroup.pids()):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            with suppress(FileNotFoundError):
                # Only after the kill, so that a frozen guest runs no further.
                cgroup.set_frozen(False)
            if not pids:
                with suppress(OSError):
                    cgroup.remove()
                    return
            await asyncio.sleep(0.003)
        raise RuntimeFailure(f"QEMU was still there {STOP_SECONDS} s after the kill.")

    async def destroy(self, session: str) -> None:
        await self._kill(self._machine(session).cgroup)
        await self.stop(session)
        if (self._root / session).exists():
            await asyncio.to_thread(self._volume(session).erase)
            await asyncio.to_thread(shutil.rmtree, self._root / session)

    async def copy_volume(self, session: str, checkpoint: str) -> None:
        with _failing_as("The volume could not be copied"):
            await asyncio.to_thread(disks.share_input, self._root / session, self._checkpoints / checkpoint)
            await self._clones.copy(self._volume(session), checkpoint)

    async def seal_checkpoint(self, checkpoint: str) -> None:
        await self._clones.seal(checkpoint)

    async def replace_volume(self, session: str, checkpoint: str) -> None:
        machine = self._machine(session)
        if machine.folder.exists() or machine.cgroup.pids():
            raise RuntimeFailure("The session's last sandbox has not been seen to stop.")
        with _failing_as("The checkpoint's volume could not be copied"):
            await asyncio.to_thread(disks.share_input, self._checkpoints / checkpoint, machine.home)
            await self._clones.restore(checkpoint, self._volume(session))

    async def erase_checkpoint(self, checkpoint: str) -> None:
        await self._clones.erase(checkpoint)

    async def checkpoint_bytes(self, checkpoint: str) -> int:
        return self._clones.size(checkpoint)

    def _volume(self, session: str) -> VolumeFile:
        return VolumeFile(self._pool, self._root / session)

    def _machine(self, session: str) -> Machine:
        return Machine(self._root / session, self._volume(session).path, self._cgroups.group(session))
