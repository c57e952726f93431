"""A session's named volumes."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from docker.errors import APIError, NotFound

from runtimes.base.errors import RuntimeFailure
from runtimes.base.sizes import MIB, allocated_bytes
from runtimes.drivers.docker import containers, tars
from runtimes.drivers.docker.engine import TRANSFER_SECONDS, Engine, Json
from runtimes.drivers.docker.image_cache import ImageCache
from runtimes.drivers.docker.jobs import Jobs
from runtimes.drivers.docker.session_resources import SessionResources
from runtimes.storage.volumes import DURABLE_FOLDERS, USER_ID

NAMES = (*DURABLE_FOLDERS, "input")
# The engine sends a hole as zeros, so one sparse file could otherwise hold up a backup for hours.
SAVED_PER_DISK_MB, SAVED_MARGIN_MB = 10, 1024


class Volumes:
    def __init__(self, engine: Engine, image_cache: ImageCache, resources: SessionResources) -> None:
        self._engine, self._image_cache, self._resources = engine, image_cache, resources

    def mounts(self) -> list[Json]:
        durable = [self.mount(name, target) for name, target in DURABLE_FOLDERS.items()]
        return [*durable, self.mount("input", "/input", read_only=True)]

    def mount(self, name: str, target: str, *, read_only: bool = False) -> Json:
        return containers.mount(
            self._resources.volume(name), target, read_only=read_only, labels=self._resources.labels
        )

    def ensure(self) -> None:
        """Make them if the session is new, or has come from a backup."""
        resources = self._resources
        if resources.state().has_files:
            self._ensure_holder()
        else:
            # First, so that `sessions` lists it before the engine has anything of it.
            resources.update()
            self.remove()
            self._make_holder()
            self._unpack(resources.saved_files)
            resources.update(has_files=True)
        resources.saved_files.unlink(missing_ok=True)

    def _unpack(self, saved_files: Path) -> None:
        api, holder = self._engine.api(TRANSFER_SECONDS), self._resources.holder
        api.put_archive(holder, "/files", tars.of_empty_folders(DURABLE_FOLDERS, USER_ID))
        if saved_files.exists():
            with open(saved_files, "rb") as saved:
                api.put_archive(holder, "/", saved)

    def ensure_input(self, folder: Path) -> None:
        if not self._resources.state().has_input:
            self._engine.api(TRANSFER_SECONDS).put_archive(
                self._resources.holder, "/", tars.of_folder(folder, "input")
            )
            self._resources.update(has_input=True)

    def save(self, target: Path) -> None:
        """Write the tar that `ensure` takes. Nothing on the node ever unpacks it."""
        self._ensure_holder()
        max_mb = self._resources.state().disk_mb * SAVED_PER_DISK_MB + SAVED_MARGIN_MB
        with self._engine.archive(self._resources.holder, "/files") as reply, open(target, "wb") as file:
            for chunk in reply.iter_content(MIB):
                if chunk.count(0) == len(chunk):
                    file.seek(len(chunk), os.SEEK_CUR)
                else:
                    file.write(chunk)
                if file.tell() > max_mb * MIB:
                    raise RuntimeFailure(
                        f"Its files, with any holes, are past {max_mb} MB. Remove the largest."
                    )
            file.truncate()

    def copy_from(self, source: SessionResources, jobs: Jobs) -> None:
        """Put in place new volumes, with the files of `source`. If that fails, the old ones stay."""
        resources = self._resources
        self.remove_unused()
        resources.update(unused_suffix=(suffix := f"-{secrets.token_hex(4)}"))
        draft = resources.with_suffix(suffix)
        try:
            copied_bytes = Volumes(self._engine, self._image_cache, draft)._fill(source, jobs)
            resources.update(
                copied_bytes=copied_bytes,
                disk_mb=source.state().disk_mb,
                suffix=suffix,
                unused_suffix=resources.state().suffix,
                has_files=True,
                has_input=False,
                # Memory is only restored over the files that it was saved with.
                checkpoint={},
            )
            resources.saved_files.unlink(missing_ok=True)
        finally:
            self.remove_unused()

    def _fill(self, source: SessionResources, jobs: Jobs) -> int:
        self._make_holder()
        if source.state().has_files:
            Volumes(self._engine, self._image_cache, source)._ensure_holder()
            return jobs.copy_volumes(source, self._resources)
        # It is from a backup, or is a session that has never started.
        self._unpack(source.saved_files)
        jobs.flush(self._resources)
        return allocated_bytes(source.saved_files)

    def remove(self) -> None:
        self.remove_unused()
        self._remove(self._resources)

    def remove_unused(self) -> None:
        """Call only while its sandbox is not running."""
        state = self._resources.state()
        if (suffix := state.unused_suffix) is not None:
            # The engine keeps a volume while even a stopped container has it.
            self._engine.remove_container(self._resources.job)
            if not state.checkpoint:
                self._engine.remove_container(self._resources.sandbox)
            self._remove(self._resources.with_suffix(suffix))
            self._resources.update(unused_suffix=None)

    def _remove(self, resources: SessionResources) -> None:
        self._engine.remove_container(resources.holder)
        for name in NAMES:
            with suppress(NotFound):
                self._engine.api().remove_volume(resources.volume(name))

    def _ensure_holder(self) -> None:
        # While it exists, the engine lets nobody remove the volumes.
        if self._engine.container(self._resources.holder):
            return
        for name in NAMES:
            try:
                self._engine.api().inspect_volume(self._resources.volume(name))
            except NotFound:
                # The engine would silently create an empty one.
                raise RuntimeFailure(
                    f"The Docker engine has no volume {self._resources.volume(name)}. It was removed, "
                    "or the session was made with another engine or data folder."
                ) from None
        try:
            self._make_holder()
        except APIError:
            # Another copy of the same checkpoint was first.
            if not self._engine.container(self._resources.holder):
                raise

    def _make_holder(self) -> None:
        mounts = [self.mount(name, f"/files/{name}") for name in DURABLE_FOLDERS]
        mounts.append(self.mount("input", "/input"))
        settings = containers.holder(self._image_cache.empty_image(), self._resources.labels, mounts)
        self._engine.api().create_container_from_config(settings, self._resources.holder)
