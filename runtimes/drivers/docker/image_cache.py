"""Images and agents copied into the engine. Installations that share a store share these too."""

import fcntl
import hashlib
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from docker.errors import APIError, NotFound

from runtimes.base.errors import RuntimeFailure
from runtimes.drivers.docker import containers, tars
from runtimes.drivers.docker.engine import TRANSFER_SECONDS, Engine, Json, streamed
from runtimes.images.agents import AgentStore
from runtimes.images.image_store import Image, ImageStore

_COMPLETE = "whole"


class ImageCache:
    def __init__(self, engine: Engine, store: Path, installation: str) -> None:
        self._engine, self._store = engine, store
        # With the host's name, since stores on several machines may use one engine.
        self._id = hashlib.sha256(f"{socket.gethostname()}:{store}".encode()).hexdigest()[:12]
        self._labels = {containers.STORE: self._id, containers.INSTALLATION: installation}

    def has_image(self, image: Image) -> bool:
        return self._has(self._tag(image.digest))

    def image(self, image: Image) -> str:
        return self._imported(image.digest, streamed(image.write_tar))

    def empty_image(self) -> str:
        return self._imported("empty", [tars.of_empty_folders(["files"], 0)])

    def agent(self, digest: str, folder: Path) -> str:
        """The name of a volume that holds it. Only its holder, which never runs, mounts that writable."""
        name = f"stockade-{self._id}-agent-{digest.removeprefix('sha256:')}"
        if self._engine.has_file(name, f"/{_COMPLETE}"):
            return name
        image = self.empty_image()
        with self._locked(name):
            if not self._engine.has_file(name, f"/{_COMPLETE}"):
                labels = self._labels_of(digest)
                if self._engine.container(name) is None:
                    settings = containers.holder(
                        image, labels, [containers.mount(name, "/agent", labels=labels)]
                    )
                    self._engine.api().create_container_from_config(settings, name)
                # After `docker container prune` the volume may still be in use, and must not be rewritten.
                if not self._engine.has_file(name, f"/agent/.{_COMPLETE}"):
                    self._engine.api(TRANSFER_SECONDS).put_archive(name, "/", tars.of_folder(folder, "agent"))
                self._engine.api().put_archive(
                    name, "/", tars.of_files({f"agent/.{_COMPLETE}": b"", _COMPLETE: b""})
                )
        return name

    def prune(self) -> None:
        """Remove what the store no longer has. The engine refuses while a container uses it."""
        api, ours = self._engine.api(), {"label": f"{containers.STORE}={self._id}"}
        images, agents = ImageStore(self._store), AgentStore(self._store)
        for image in api.images(filters=ours):
            digest = image["Labels"][containers.DIGEST]
            if digest != "empty" and images.by_digest(digest) is None:
                # By our own tag, since an image that someone has built on ours has our labels too.
                with suppress(APIError):
                    api.remove_image(self._tag(digest))
        for volume in api.volumes(filters=ours)["Volumes"] or []:
            if agents.by_digest(volume["Labels"][containers.DIGEST]) is None:
                with suppress(APIError):
                    self._engine.remove_container(volume["Name"])
                    api.remove_volume(volume["Name"])

    def _imported(self, digest: str, tar: Iterable[bytes]) -> str:
        tag = self._tag(digest)
        if self._has(tag):
            return tag
        with self._locked(tag):
            if not self._has(tag):
                changes = [f"LABEL {name}={value}" for name, value in self._labels_of(digest).items()]
                repository, _, version = tag.partition(":")
                reply = self._engine.api().import_image_from_data(iter(tar), repository, version, changes)
                # It reports a failure in the body of a successful reply.
                if not self._has(tag):
                    raise RuntimeFailure(f"The Docker engine could not import the image: {reply[-500:]}")
        return tag

    def _tag(self, digest: str) -> str:
        return f"stockade-{self._id}:{digest.removeprefix('sha256:')}"

    def _labels_of(self, digest: str) -> Json:
        return self._labels | {containers.DIGEST: digest}

    def _has(self, tag: str) -> bool:
        with suppress(NotFound):
            return bool(self._engine.api().inspect_image(tag))
        return False

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        folder = self._store / "docker-locks"
        folder.mkdir(exist_ok=True)
        key = hashlib.sha256(f"{self._engine.address.url} {name}".encode()).hexdigest()[:2]
        with open(folder / key, "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
