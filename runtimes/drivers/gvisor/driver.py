"""The gVisor driver."""

import asyncio
import hashlib
import json
import shutil
import sys
from collections.abc import AsyncIterator, Awaitable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import cache
from pathlib import Path

from runtimes.base import importer, programs, syscalls
from runtimes.base.durable import read_json, write_json
from runtimes.base.errors import HalfOpenSockets, HoldsDeletedFiles, OriginGone, RuntimeFailure
from runtimes.base.layout import Layout
from runtimes.base.sizes import MIB, allocated_bytes
from runtimes.base.waiting import in_background
from runtimes.drivers import cgroup_tree, cgroups, fifos, with_defaults
from runtimes.drivers.contract import ByteStream, Inspection
from runtimes.drivers.gvisor import bundle, cpu_pinning, flags, handshakes, memory_bursts, processes, root
from runtimes.drivers.gvisor.features import UPGRADE_ADVICE, Feature, features_of, warning_for
from runtimes.drivers.gvisor.runsc import TRANSFER_SECONDS, Runsc, wait_for_calls_under
from runtimes.images.agents import BOOT_ARGV, AgentStore
from runtimes.images.builds import Build, BuildStore
from runtimes.images.image_store import Image, ImageStore
from runtimes.protocol.specs import (
    LASTING_ROOT,
    LIMIT_NAMES,
    BuildInfo,
    Capabilities,
    Limits,
    Options,
    Origin,
    Spec,
    has_lasting_root,
    host_memory_mb,
)
from runtimes.storage import bind_mounts, loop
from runtimes.storage.clones import Clones
from runtimes.storage.pool import Pool
from runtimes.storage.volumes import Volume

# In the node's folder: the digest of a build that was installed while the node ran.
UPGRADE_FILE = "gvisor-upgrade.json"
# A checkpoint copies each deleted file that is still open, slowly and at many times its size in memory.
MAX_DELETED_BYTES, HEAP_PER_DELETED_BYTE = 64 * MIB, 40
# For the rest of a sandbox's state.
CHECKPOINT_HEAP_BYTES, LARGE_HEAP_BYTES = 1024 * MIB, 128 * MIB
# A restore that takes longer than these allow, for each whole CPU, has hung.
RESTORE_SECONDS, SLOWEST_RESTORE_BYTES_PER_SECOND = 90, 2 * MIB
STATE_FILE = "checkpoint.img"


def host_tasks(limits: Limits) -> int:
    """A guest process takes up to four host tasks, and root and the user each have their own count."""
    return 2 * 4 * limits.processes + 256


async def _gather_all(*steps: Awaitable[object]) -> None:
    """Run steps together and wait for every one, so that none is still at work during the clean-up."""
    for outcome in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


class GvisorRuntime:
    name = "gvisor"

    def __init__(self, layout: Layout, build: Build) -> None:
        self._root, self._pool = layout.node / "gvisor", Pool(layout.node)
        self._installation = hashlib.sha256(bytes(layout.node)).hexdigest()[:12]
        self._cgroups = cgroup_tree.tree_of(layout.node)
        self._images, self._builds = ImageStore(layout.images), BuildStore(layout.images)
        self._agents = AgentStore(layout.images)
        self._chosen, self._agent = build, self._agents.ensure_current()
        self._upgrade_file = layout.node / UPGRADE_FILE
        self._features_of = cache(self._read_features)
        self._clones = Clones(layout.node, host_mounts=True)
        self._bursts = memory_bursts.MemoryBursts()
        self._creating = 0

    @property
    def _build(self) -> Build:
        with suppress(FileNotFoundError):
            return self._builds.by_digest(read_json(self._upgrade_file)) or self._chosen
        return self._chosen

    async def capabilities(self, options: Options) -> Capabilities:
        await flags.for_options(self._build.binary, with_defaults(self.name, options))
        return Capabilities(
            keeps_memory=True, enforces=LIMIT_NAMES, overhead_mb=192, boundary="gVisor's own kernel"
        )

    def builds(self) -> list[BuildInfo]:
        current = self._build
        warning = warning_for(current)
        others = [BuildInfo(build.digest, build.version) for build in self._builds.all() if build != current]
        return [
            BuildInfo(current.digest, current.version, f"{warning} {UPGRADE_ADVICE}" if warning else ""),
            *others,
        ]

    async def recover(self) -> None:
        # Sandboxes become our children. Under an init that reaps slowly, they would linger as zombies.
        syscalls.become_subreaper()
        self._upgrade_file.unlink(missing_ok=True)
        await self._cgroups.hold()
        await wait_for_calls_under(self._root)
        await asyncio.to_thread(self._pool.attach)
        for pid_file in self._root.glob("*/run/pid"):
            with suppress(OSError, ValueError):
                self._track_memory(pid_file.parents[1].name)
        # A node that was killed while it read a sleeping session's volume has left it mounted.
        for mount_point in self._root.glob("*/volume"):
            if not self._run_folder(mount_point.parent.name).exists():
                await self._volume(mount_point.parent.name).unmount()

    async def sessions(self) -> list[str]:
        return await asyncio.to_thread(lambda: [folder.name for folder in self._root.glob("*")])

    async def stored_bytes(self, session: str) -> int:
        return allocated_bytes(self._volume(session).file.path) if (self._root / session).exists() else 0

    async def create(self, session: str, spec: Spec, origin: Origin | None = None, *, inputs: Path) -> Origin:
        cgroup, folder, limits = self._cgroup(session), self._run_folder(session), spec.limits
        if folder.exists() or cgroup.pids():
            raise RuntimeFailure("The session's last sandbox has not been seen to stop.")
        origin = origin or self._fresh_origin(spec)
        build, image, agent = self._locate(origin)
        chosen = await flags.for_options(build.binary, with_defaults(self.name, spec.options))
        volume, runsc = self._volume(session), self._runsc(session)
        self._creating += 1
        try:
            folder.mkdir(parents=True)
            await self._cgroups.hold()
            await volume.attach(limits.disk_mb)
            # gVisor reports the limit that it finds now as the guest's MemTotal. The margin comes after.
            cgroup.create(cpus=limits.cpus, memory_bytes=limits.memory_mb * MIB, tasks=host_tasks(limits))
            bind_mounts.mount_read_only(agent, folder / bundle.AGENT)
            bind_mounts.mount_read_only(inputs, folder / bundle.INPUT)
            tmp = volume.mount_point / bundle.TMP
            with volume.using_reserved_blocks():
                root.empty_tmp(tmp)
                if has_lasting_root(origin):
                    root.mount(image, volume.mount_point, folder / bundle.ROOT)
                    configuration, overlay = json.loads(origin["configuration"]), "none"
                else:
                    bind_mounts.mount_read_only(image.rootfs, folder / bundle.ROOT)
                    configuration, overlay = bundle.of_version_1(BOOT_ARGV, limits), f"root:dir={tmp}"
            (folder / "config.json").write_text(
                json.dumps(bundle.with_paths(configuration, folder, cgroup.path))
            )
            self._store_limits(session, spec)
            runsc.use(build.binary, [*chosen, f"--overlay2={overlay}"])
            with fifos.guest_ends(folder) as stdio:
                await _gather_all(
                    runsc("create", "--bundle", folder, "--pid-file", folder / "pid", stdio=stdio),
                    asyncio.to_thread(loop.bypass_cache, volume.mount_point),
                )
            self._track_memory(session)
        except OSError as error:
            raise RuntimeFailure(f"The sandbox could not be set up: {error}") from error
        finally:
            self._creating -= 1
        return origin

    async def resize(self, session: str, spec: Spec) -> None:
        self._cgroup(session).set_cpus(spec.limits.cpus)
        self._store_limits(session, spec)
        self._track_memory(session)

    def _store_limits(self, session: str, spec: Spec) -> None:
        folder, limits = self._run_folder(session), spec.limits
        own_mb = host_memory_mb(limits.memory_mb, spec.overhead_mb)
        write_json(folder / "memory.json", [own_mb * MIB, limits.memory_mb * MIB], sync=False)
        (folder / "cpus").write_text(str(limits.cpus))

    def _track_memory(self, session: str) -> None:
        cgroup, limits_file = self._cgroup(session), self._run_folder(session) / "memory.json"
        if not limits_file.exists():
            # Adopted from release 0.1.0, which never raised the limit.
            write_json(limits_file, [cgroup.memory_limit(), cgroup.memory_limit() * 3 // 4], sync=False)
        own, guest = read_json(limits_file)
        self._bursts.open(session, cgroup, base_bytes=own, guest_bytes=guest)

    def _fresh_origin(self, spec: Spec) -> Origin:
        image = self._images.pinned(spec.image, spec.image_digest)
        if image is None:
            raise RuntimeFailure(f"The image {spec.image} is not on this node.")
        build = self._build
        origin = {"build": build.digest, "agent": self._agent, "image": image.digest}
        keep = Feature.SAVES_REPLACED_FILES not in features_of(build.version)
        configuration = bundle.for_new_sandbox(BOOT_ARGV, spec.limits, keep_replaced_files=keep)
        configuration["annotations"] |= cpu_pinning.annotations(build)
        return origin | LASTING_ROOT | cpu_pinning.for_origin() | {"configuration": json.dumps(configuration)}

    def _locate(self, origin: Origin) -> tuple[Build, Image, Path]:
        if (build := self._builds.by_digest(origin["build"])) is None:
            raise OriginGone("The runsc build that it was taken with is gone.")
        if (image := self._images.by_digest(origin["image"])) is None:
            raise OriginGone("The image that it was taken with is gone.")
        if (agent := self._agents.by_digest(origin["agent"])) is None:
            raise OriginGone("The agent that it was taken with is gone.")
        return build, image, agent

    async def start(self, session: str) -> None:
        await self._runsc(session)("start")

    async def restore(self, session: str, folder: Path) -> None:
        arguments = ("--detach", "--bundle", self._run_folder(session), "--image-path", folder)
        seconds = RESTORE_SECONDS + allocated_bytes(folder) / SLOWEST_RESTORE_BYTES_PER_SECOND
        seconds /= min(1, float((self._run_folder(session) / "cpus").read_text()))
        heap_bytes = min(
            HEAP_PER_DELETED_BYTE * allocated_bytes(folder / STATE_FILE), memory_bursts.MAX_BURST_BYTES
        )
        # It writes /tmp and its deleted files back, to a volume that they may have filled.
        with self._volume(session).using_reserved_blocks(), self._bursts.reserved(session, heap_bytes):
            await self._runsc(session)("restore", *arguments, seconds=min(seconds, TRANSFER_SECONDS))
        if heap_bytes > LARGE_HEAP_BYTES:
            in_background(self._runsc(session).collect_garbage())

    async def connect(self, session: str) -> ByteStream:
        return await fifos.connect(self._run_folder(session))

    async def inspect(self, session: str) -> Inspection:
        # Through the cgroup alone: runsc hangs on a frozen sandbox, and calls a zombie running.
        cgroup = self._cgroup(session)
        try:
            return Inspection(
                alive=int((self._run_folder(session) / "pid").read_text()) in cgroup.pids(),
                cpu_seconds=cgroup.cpu_seconds(),
                memory_bytes=cgroup.memory_bytes(),
                out_of_memory=cgroup.oom_kills() > 0 or self._bursts.is_exceeded(session),
                disk_failed=self._volume(session).has_failed(),
                freezes_when_idle=self._has(session, Feature.SURVIVES_FREEZER),
            )
        except (FileNotFoundError, ValueError):
            return Inspection(alive=False)

    async def set_cpu_weight(self, session: str, weight: float) -> None:
        self._cgroups.set_cpu_weight(session, weight)

    async def freeze(self, session: str) -> None:
        if self._has(session, Feature.SURVIVES_FREEZER):
            self._cgroup(session).set_frozen(True)
        else:
            await self._runsc(session).pause()

    async def thaw(self, session: str) -> None:
        with suppress(FileNotFoundError):
            if self._has(session, Feature.SURVIVES_FREEZER):
                self._cgroup(session).set_frozen(False)
            else:
                await self._runsc(session).resume()

    async def _confirm_frozen(self, session: str) -> None:
        if self._has(session, Feature.SURVIVES_FREEZER):
            await cgroups.confirm_frozen(self._cgroup(session))
        else:
            await self._runsc(session).pause()

    async def flush(self, session: str) -> None:
        await self._confirm_frozen(session)
        await self._volume(session).flush()

    async def copy_output(
        self, session: str, draft: Path, paths: list[str] | None, budget: importer.Budget
    ) -> None:
        async with self._fenced_output(session) as output:
            await asyncio.to_thread(importer.copy_output, output, draft, paths, budget)

    @asynccontextmanager
    async def _fenced_output(self, session: str) -> AsyncIterator[Path]:
        volume, cgroup = self._volume(session), self._cgroup(session)
        if self._run_folder(session).exists() or cgroup.pids():
            await self._confirm_frozen(session)
            yield volume.mount_point / "output"
            if not (cgroup.is_frozen() or self._runsc(session).is_paused):
                raise RuntimeFailure("The sandbox was thawed while its files were read.")
            return
        await volume.attach_read_only()
        try:
            yield volume.mount_point / "output"
        finally:
            await volume.unmount()

    async def snapshot(self, session: str, folder: Path) -> None:
        runsc = self._runsc(session)
        self._cgroup(session).set_frozen(False)
        reserve = ExitStack()

        async def pause() -> None:
            # Unpaused, it would run on after the checkpoint and repeat those writes when restored.
            await runsc.pause()
            heap_bytes = CHECKPOINT_HEAP_BYTES + await self._heap_for_deleted_files(session)
            reserve.enter_context(self._bursts.reserved(session, heap_bytes))

        # Without --leave-running, a checkpoint that fails destroys the sandbox.
        arguments = ("--leave-running", "--compression=none", "--image-path", folder)
        with reserve:
            await runsc.after(pause(), "checkpoint", *arguments, seconds=TRANSFER_SECONDS)
        await self._volume(session).flush()

    async def _heap_for_deleted_files(self, session: str) -> int:
        """Measured on the host and after the pause, so no file can be missed."""
        if not self._has(session, Feature.SAVES_DELETED_FILES):
            return 0
        size_bytes = await asyncio.to_thread(processes.deleted_bytes, self._runsc(session).pids())
        spare_bytes = max(0, memory_bursts.spare_host_bytes())
        tolerated = min(MAX_DELETED_BYTES, spare_bytes // HEAP_PER_DELETED_BYTE)
        if size_bytes > tolerated:
            raise HoldsDeletedFiles(
                f"Processes hold {size_bytes / MIB:.0f} MB of deleted or replaced files, "
                f"and a snapshot can take {tolerated / MIB:.0f} MB.",
                tolerated,
            )
        return size_bytes * HEAP_PER_DELETED_BYTE

    async def check_snapshot(self, session: str, folder: Path) -> None:
        if not self._has(session, Feature.HALF_OPEN_RESTORE):
            argv: list[str | Path] = [sys.executable, "-IS", handshakes.__file__, folder / STATE_FILE]
            if int(await programs.run(argv, seconds=TRANSFER_SECONDS)):
                raise HalfOpenSockets("A TCP connection is half open, which this gVisor cannot restore.")

    async def proceed(self, session: str) -> None:
        self._cgroup(session).set_frozen(False)
        await self._runsc(session).ensure_running()

    async def stop(self, session: str) -> None:
        folder, runsc, volume = self._run_folder(session), self._runsc(session), self._volume(session)
        self._bursts.close(session)
        await processes.kill(self._cgroup(session), runsc.pids())
        try:
            # A sandbox from a version 1 volume may have the last two.
            for name in (bundle.ROOT, "scratch", "state/null-netns"):
                await asyncio.to_thread(loop.unmount, folder / name)
            bind_mounts.remove_all(folder / "views")
        except OSError as error:
            raise RuntimeFailure(f"A folder of the sandbox is still mounted: {error}") from error
        # The snapshot has a copy, if there is one.
        await asyncio.to_thread(shutil.rmtree, volume.mount_point / bundle.TMP, ignore_errors=True)
        await volume.unmount()
        runsc.remove_socket()
        with suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.rmtree, folder)
        if not self._creating:
            self._cgroups.remove_if_empty()

    async def destroy(self, session: str) -> None:
        await self.stop(session)
        if (self._root / session).exists():
            await asyncio.to_thread(self._volume(session).file.erase)
            await asyncio.to_thread(shutil.rmtree, self._root / session)

    async def copy_volume(self, session: str, checkpoint: str) -> None:
        await self._clones.copy(self._volume(session).file, checkpoint)

    async def seal_checkpoint(self, checkpoint: str) -> None:
        # The snapshot has a copy of /tmp, if there is one.
        await self._clones.volume(checkpoint).recover(scratch=bundle.TMP)
        await self._clones.seal(checkpoint)

    async def replace_volume(self, session: str, checkpoint: str) -> None:
        if self._run_folder(session).exists() or self._cgroup(session).pids():
            raise RuntimeFailure("The session's last sandbox has not been seen to stop.")
        await self._clones.restore(checkpoint, self._volume(session).file)

    async def erase_checkpoint(self, checkpoint: str) -> None:
        await self._clones.erase(checkpoint)

    async def checkpoint_bytes(self, checkpoint: str) -> int:
        return self._clones.size(checkpoint)

    def _has(self, session: str, feature: Feature) -> bool:
        """Whether the session's own build, which need not be the current one, has the feature."""
        return feature in self._features_of(self._runsc(session).binary.parent.name)

    def _read_features(self, entry: str) -> frozenset[Feature]:
        build = self._builds.by_digest(f"sha256:{entry}")
        return features_of(build.version) if build else frozenset()

    def _run_folder(self, session: str) -> Path:
        return self._root / session / "run"

    def _volume(self, session: str) -> Volume:
        return Volume(self._pool, self._root / session)

    def _cgroup(self, session: str) -> cgroups.Cgroup:
        return self._cgroups.group(session)

    def _runsc(self, session: str) -> Runsc:
        return Runsc(self._run_folder(session), f"{self._installation}-{session}")
