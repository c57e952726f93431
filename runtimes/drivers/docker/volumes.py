"""A session's named volumes."""

import os
from contextlib import suppress
from pathlib import Path

from docker.errors import NotFound

from runtimes.base.errors import RuntimeFailure
from runtimes.base.sizes import MIB
from runtimes.drivers.docker import containers, tars
from runtimes.drivers.docker.engine import TRANSFER_SECONDS, Engine, Json
from runtimes.drivers.docker.image_cache import ImageCache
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
            api = self._engine.api(TRANSFER_SECONDS)
            api.put_archive(resources.holder, "/files", tars.of_empty_folders(DURABLE_FOLDERS, USER_ID))
            if resources.saved_files.exists():
                with open(resources.saved_files, "rb") as saved:
                    api.put_archive(resources.holder, "/", saved)
            resources.update(has_files=True)
        resources.saved_files.unlink(missing_ok=True)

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

    def remove(self) -> None:
        self._engine.remove_container(self._resources.holder)
        for name in NAMES:
            with suppress(NotFound):
                self._engine.api().remove_volume(self._resources.volume(name))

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
        self._make_holder()

    def _make_holder(self) -> None:
        mounts = [self.mount(name, f"/files/{name}") for name in DURABLE_FOLDERS]
        mounts.append(self.mount("input", "/input"))
        settings = containers.holder(self._image_cache.empty_image(), self._resources.labels, mounts)
        self._engine.api().create_container_from_config(settings, self._resources.holder)
