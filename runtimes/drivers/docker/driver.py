"""The Docker driver."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from runtimes.base import importer
from runtimes.base.errors import OriginGone, RuntimeFailure, Unsupported
from runtimes.base.layout import Layout
from runtimes.base.sizes import allocated_bytes
from runtimes.base.waiting import in_background, uninterruptible
from runtimes.drivers import with_defaults
from runtimes.drivers.contract import ByteStream, Inspection
from runtimes.drivers.docker import attach, containers, engine_info, session_resources
from runtimes.drivers.docker.engine import Engine, Json
from runtimes.drivers.docker.image_cache import ImageCache
from runtimes.drivers.docker.jobs import Jobs
from runtimes.drivers.docker.sandbox import Sandbox
from runtimes.drivers.docker.session_resources import SessionResources
from runtimes.drivers.docker.usage import Usage
from runtimes.drivers.docker.volumes import Volumes
from runtimes.images.agents import BOOT_ARGV, GUEST_PATH, AgentStore
from runtimes.images.image_store import Image, ImageStore
from runtimes.protocol.specs import BuildInfo, Capabilities, Options, Origin, Spec

# Each of two pools, so that a crowd of slow starts cannot hold up a freeze.
THREADS = 32
INFO_SECONDS, PRUNE_SECONDS = 10, 600

Outcome = TypeVar("Outcome")
log = logging.getLogger(__name__)


class DockerRuntime:
    name = "docker"

    def __init__(self, layout: Layout, engine: Engine) -> None:
        self._layout, self._engine = layout, engine
        self._installation = session_resources.installation_of(layout)
        self._images, self._agents = ImageStore(layout.images), AgentStore(layout.images)
        self._agent = self._agents.ensure_current()
        self.image_cache = ImageCache(engine, layout.images, self._installation)
        self._jobs = Jobs(engine, self.image_cache, self._agent, self._agent_folder(self._agent))
        self._usage = Usage(engine, self._installation)
        self._fast_threads, self._slow_threads = (
            ThreadPoolExecutor(THREADS, "docker"),
            ThreadPoolExecutor(THREADS, "docker"),
        )
        self._info: Json = {}
        self._info_request: asyncio.Task[Json] | None = None
        self._refresh_at = self._prune_at = 0.0

    async def _call(
        self, threads: ThreadPoolExecutor, work: Callable[..., Outcome], *arguments: Any
    ) -> Outcome:
        def translated() -> Outcome:
            with self._engine.translating_errors():
                return work(*arguments)

        return await asyncio.get_running_loop().run_in_executor(threads, translated)

    async def _describe_engine(self) -> Json:
        now = time.monotonic()
        if self._info_request is None or (self._info_request.done() and now >= self._refresh_at):
            self._info_request = asyncio.create_task(self._call(self._fast_threads, self._engine.describe))
            self._refresh_at = now + INFO_SECONDS
        self._info = await asyncio.shield(self._info_request)
        if now >= self._prune_at:
            self._prune_at = now + PRUNE_SECONDS
            in_background(self._prune())
        return self._info

    async def _prune(self) -> None:
        try:
            await self._call(self._slow_threads, self.image_cache.prune)
        except RuntimeFailure as failure:
            log.warning("Unused images and agents were left in the engine. %s", failure)

    async def capabilities(self, options: Options) -> Capabilities:
        oci_runtime = with_defaults(self.name, options)["oci_runtime"]
        return engine_info.capabilities(await self._describe_engine(), oci_runtime)

    def builds(self) -> list[BuildInfo]:
        return [engine_info.build_of(self._info)] if self._info else []

    async def recover(self) -> None:
        # An engine that is away must not keep the node from its other drivers.
        with suppress(RuntimeFailure):
            await self._describe_engine()

    async def sessions(self) -> list[str]:
        root = session_resources.root_of(self._layout)
        return await asyncio.to_thread(lambda: [folder.name for folder in root.glob("?" * 32)])

    async def stored_bytes(self, session: str) -> int:
        resources = self._resources(session)
        if not resources.folder.exists():
            return 0
        with suppress(FileNotFoundError):
            return resources.saved_files.stat().st_blocks * 512
        return await self._usage.stored_bytes(session)

    async def create(self, session: str, spec: Spec, origin: Origin | None = None, *, inputs: Path) -> Origin:
        await self.capabilities(spec.options)
        if spec.allow_root:
            raise Unsupported("A Docker sandbox has no root.")
        build = engine_info.build_of(self._info).digest
        if origin and origin["build"] != build:
            raise OriginGone("The version of Docker that it was taken with is gone.")
        return await uninterruptible(
            self._call(self._slow_threads, self._create, session, spec, origin, inputs, build)
        )

    def _create(self, session: str, spec: Spec, origin: Origin | None, inputs: Path, build: str) -> Origin:
        resources, sandbox, volumes = self._resources(session), self._sandbox(session), self._volumes(session)
        state = sandbox.state()
        if state.get("Status", "exited") != "exited":
            raise RuntimeFailure("The session's last sandbox has not been seen to stop.")
        image, agent = self._image_for(spec, origin), origin["agent"] if origin else self._agent
        agent_folder = self._agent_folder(agent)
        oci_runtime = with_defaults(self.name, spec.options)["oci_runtime"]
        volumes.remove_unused()
        volumes.ensure()
        volumes.ensure_input(inputs)
        resources.update(disk_mb=spec.limits.disk_mb)
        if origin and state and sandbox.has_checkpoint():
            limits = containers.resource_limits(spec, oci_runtime)
            self._engine.request("POST", f"/containers/{resources.sandbox}/update", json=limits)
            return origin
        sandbox.remove()
        mounts = volumes.mounts()
        mounts.append(
            containers.mount(self.image_cache.agent(agent, agent_folder), GUEST_PATH, read_only=True)
        )
        settings = containers.sandbox(
            spec,
            oci_runtime,
            self.image_cache.image(image),
            BOOT_ARGV,
            resources.labels,
            mounts,
        )
        self._engine.api().create_container_from_config(settings, resources.sandbox)
        return origin or {"build": build, "image": image.digest, "agent": agent}

    def _image_for(self, spec: Spec, origin: Origin | None) -> Image:
        if origin:
            if image := self._images.by_digest(origin["image"]):
                return image
            raise OriginGone("The image that it was taken with is gone.")
        if image := self._images.pinned(spec.image, spec.image_digest):
            return image
        raise RuntimeFailure(f"The image {spec.image} is not on this node.")

    def _agent_folder(self, digest: str) -> Path:
        if folder := self._agents.by_digest(digest):
            return folder
        raise OriginGone("The agent that it was taken with is gone.")

    async def start(self, session: str) -> None:
        await self._call(
            self._slow_threads, lambda: self._engine.api().start(self._resources(session).sandbox)
        )

    async def restore(self, session: str, folder: Path) -> None:
        await self._call(self._slow_threads, self._sandbox(session).restore, folder)

    async def connect(self, session: str) -> ByteStream:
        version = await self._call(self._fast_threads, lambda: self._engine.api().api_version)
        stream = await attach.connect(self._engine.address, version, self._resources(session).sandbox)
        # Only afterwards: the engine attaches to a stopped container too, and waits for it to start.
        if not (await self.inspect(session)).alive:
            stream.close()
            raise RuntimeFailure("The sandbox is not running.")
        return stream

    async def inspect(self, session: str) -> Inspection:
        try:
            state = await self._call(self._fast_threads, self._sandbox(session).state)
        except RuntimeFailure:
            # The node then stops it, or quarantines it if that cannot be confirmed.
            return Inspection(alive=False)
        if not state.get("Running"):
            # While it runs, the flag means only that the kernel has killed one of its processes.
            return Inspection(alive=False, out_of_memory=bool(state.get("OOMKilled")))
        sample = self._usage.of(self._resources(session).sandbox, frozen=state["Paused"])
        return Inspection(True, sample.cpu_seconds, sample.memory_bytes)

    async def set_cpu_weight(self, session: str, weight: float) -> None:
        await self._call(self._slow_threads, self._sandbox(session).set_cpu_weight, weight)

    async def resize(self, session: str, spec: Spec) -> None:
        resources, oci_runtime = (
            self._resources(session),
            with_defaults(self.name, spec.options)["oci_runtime"],
        )

        def update() -> None:
            if oci_runtime in engine_info.NATIVE:
                limits = containers.resource_limits(spec, oci_runtime)
                self._engine.request("POST", f"/containers/{resources.sandbox}/update", json=limits)
            resources.update(disk_mb=spec.limits.disk_mb)

        await self._call(self._slow_threads, update)

    async def freeze(self, session: str) -> None:
        await self._call(self._fast_threads, self._sandbox(session).pause)

    async def thaw(self, session: str) -> None:
        await self._call(self._fast_threads, self._sandbox(session).unpause)

    async def flush(self, session: str) -> None:
        await self.freeze(session)

    async def copy_output(
        self, session: str, draft: Path, paths: list[str] | None, budget: importer.Budget
    ) -> None:
        sandbox = self._sandbox(session)

        def copy_while_paused() -> None:
            self._volumes(session).ensure()
            sandbox.pause()
            if not sandbox.is_paused_or_stopped():
                raise RuntimeFailure("The Docker engine did not pause the sandbox.")
            self._jobs.copy_output(self._resources(session), draft, paths, budget)
            if not sandbox.is_paused_or_stopped():
                raise RuntimeFailure("The sandbox was thawed while its files were read.")

        await self._call(self._slow_threads, copy_while_paused)

    async def snapshot(self, session: str, folder: Path) -> None:
        sandbox = self._sandbox(session)
        await self.freeze(session)
        oci_runtime = (await self._call(self._fast_threads, sandbox.state)).get("Runtime", "runc")
        if not (await self.capabilities({"oci_runtime": oci_runtime})).keeps_memory:
            raise RuntimeFailure(
                "The Docker engine can save memory only with runsc, and if it is experimental."
            )
        await self._call(self._slow_threads, sandbox.checkpoint, folder)
        await self._call(self._slow_threads, self._jobs.flush, self._resources(session))

    async def check_snapshot(self, session: str, folder: Path) -> None:
        """The engine's own checks are all that there are."""

    async def proceed(self, session: str) -> None:
        await self._call(self._fast_threads, self._sandbox(session).resume)

    async def stop(self, session: str) -> None:
        await self._end(session, self._sandbox(session).stop)

    async def destroy(self, session: str) -> None:
        def erase() -> None:
            self._sandbox(session).remove()
            self._volumes(session).remove()
            shutil.rmtree(self._resources(session).folder)

        await self._end(session, erase)

    async def copy_volume(self, session: str, checkpoint: str) -> None:
        sandbox, copy = self._sandbox(session), self._checkpoint(checkpoint)

        def copy_while_paused() -> None:
            sandbox.pause()
            self._copy(self._resources(session), copy)
            if not sandbox.is_paused_or_stopped():
                raise RuntimeFailure("The sandbox was thawed while its files were copied.")

        await uninterruptible(self._call(self._slow_threads, copy_while_paused))

    async def seal_checkpoint(self, checkpoint: str) -> None:
        """The copy was flushed as it was made."""

    async def replace_volume(self, session: str, checkpoint: str) -> None:
        def replace() -> None:
            source = self._checkpoint(checkpoint)
            if not (source.state().has_files or source.saved_files.exists()):
                raise RuntimeFailure("The checkpoint's files are not on this node.")
            if self._sandbox(session).state().get("Running"):
                raise RuntimeFailure("The session's last sandbox has not been seen to stop.")
            self._copy(source, self._resources(session))

        await uninterruptible(self._call(self._slow_threads, replace))

    def _copy(self, source: SessionResources, target: SessionResources) -> None:
        Volumes(self._engine, self.image_cache, target).copy_from(source, self._jobs)

    async def erase_checkpoint(self, checkpoint: str) -> None:
        if (resources := self._checkpoint(checkpoint)).folder.exists():
            await self._call(self._slow_threads, Volumes(self._engine, self.image_cache, resources).remove)
            await asyncio.to_thread(shutil.rmtree, resources.folder)

    async def checkpoint_bytes(self, checkpoint: str) -> int:
        resources = self._checkpoint(checkpoint)
        return resources.state().copied_bytes or allocated_bytes(resources.saved_files)

    def _checkpoint(self, checkpoint: str) -> SessionResources:
        return SessionResources(self._layout, self._installation, checkpoint, checkpoint=True)

    async def _end(self, session: str, how: Callable[[], None]) -> None:
        resources = self._resources(session)
        # Another driver's session must not wait for this engine.
        if resources.folder.exists():
            await self._call(self._slow_threads, self._engine.remove_container, resources.job)
            await self._call(self._slow_threads, how)
        self._usage.forget(resources.sandbox)

    def _resources(self, session: str) -> SessionResources:
        return SessionResources(self._layout, self._installation, session)

    def _sandbox(self, session: str) -> Sandbox:
        return Sandbox(self._engine, self._resources(session))

    def _volumes(self, session: str) -> Volumes:
        return Volumes(self._engine, self.image_cache, self._resources(session))
