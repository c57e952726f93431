"""A session's named volumes."""

import os
from contextlib import suppress
from pathlib import Path

from docker.errors import NotFound

from runtimes.base.errors import RuntimeFailure
from runtimes.base.sizes import MIB
from runtimes.drivers.docker import containers, tars
from runtimes.drivers.docker.copies import Copies
from runtimes.drivers.docker.engine import TRANSFER_SECONDS, Engine, Json
from runtimes.drivers.docker.places import Place
from runtimes.storage.volumes import DURABLE_FOLDERS, USER_ID

NAMES = (*DURABLE_FOLDERS, "input")
# The engine sends a hole as zeros, so one sparse file could otherwise hold up a backup for hours.
SAVED_PER_DISK_MB, SAVED_MARGIN_MB = 10, 1024


class Volumes:
    def __init__(self, engine: Engine, copies: Copies, place: Place) -> None:
        self._engine, self._copies, self._place = engine, copies, place

    def mounts(self) -> list[Json]:
        durable = [self.mount(name, target) for name, target in DURABLE_FOLDERS.items()]
        return [*durable, self.mount("input", "/input", read_only=True)]

    def mount(self, name: str, target: str, *, read_only: bool = False) -> Json:
        return containers.mount(
            self._place.volume(name), target, read_only=read_only, labels=self._place.labels
        )

    def ensure(self) -> None:
        """Make them if the session is new, or has come from a backup."""
        place = self._place
        if place.state().has_files:
            self._ensure_holder()
        else:
            # First, so that `sessions` lists it before the engine has anything of it.
            place.update()
            self.remove()
            self._make_holder()
            api = self._engine.api(TRANSFER_SECONDS)
            api.put_archive(place.holder, "/files", tars.of_empty_folders(DURABLE_FOLDERS, USER_ID))
            if place.saved_files.exists():
                with open(place.saved_files, "rb") as saved:
                    api.put_archive(place.holder, "/", saved)
            place.update(has_files=True)
        place.saved_files.unlink(missing_ok=True)

    def ensure_input(self, folder: Path) -> None:
        if not self._place.state().has_input:
            self._engine.api(TRANSFER_SECONDS).put_archive(
                self._place.holder, "/", tars.of_folder(folder, "input")
            )
            self._place.update(has_input=True)

    def save(self, target: Path) -> None:
        """Write the tar that `ensure` takes. Nothing on the node ever unpacks it."""
        self._ensure_holder()
        most_mb = self._place.state().disk_mb * SAVED_PER_DISK_MB + SAVED_MARGIN_MB
        with self._engine.archive(self._place.holder, "/files") as reply, open(target, "wb") as file:
            for chunk in reply.iter_content(MIB):
                if chunk.count(0) == len(chunk):
                    file.seek(len(chunk), os.SEEK_CUR)
                else:
                    file.write(chunk)
                if file.tell() > most_mb * MIB:
                    raise RuntimeFailure(
                        f"Its files, with any holes, are past {most_mb} MB. Remove the largest."
                    )
            file.truncate()

    def remove(self) -> None:
        self._engine.remove_container(self._place.holder)
        for name in NAMES:
            with suppress(NotFound):
                self._engine.api().remove_volume(self._place.volume(name))

    def _ensure_holder(self) -> None:
        # While it exists, the engine lets nobody remove the volumes.
        if self._engine.container(self._place.holder):
            return
        for name in NAMES:
            try:
                self._engine.api().inspect_volume(self._place.volume(name))
            except NotFound:
                # The engine would make an empty one without a word.
                raise RuntimeFailure(
                    f"The Docker engine has no volume {self._place.volume(name)}. It was removed, "
                    "or the session was made with another engine or data folder."
                ) from None
        self._make_holder()

    def _make_holder(self) -> None:
        mounts = [self.mount(name, f"/files/{name}") for name in DURABLE_FOLDERS]
        mounts.append(self.mount("input", "/input"))
        settings = containers.holder(self._copies.empty_image(), self._place.labels, mounts)
        self._engine.api().create_container_from_config(settings, self._place.holder)
