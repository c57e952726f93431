"""The store's images, with the agent on top, pushed to where the cluster can pull them. Pods name digests."""

import gzip
import hashlib
import io
import json
import os
import shutil
import tarfile
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from runtimes.base import durable
from runtimes.base.errors import RuntimeFailure
from runtimes.base.tools import SetupError, run_tool
from runtimes.drivers.kubernetes.api import Json
from runtimes.drivers.kubernetes.manifests import PRIVATE_FOLDER
from runtimes.drivers.kubernetes.settings import Settings
from runtimes.images.agents import GUEST_PATH, importer_sources
from runtimes.images.image_store import Image
from runtimes.images.oci import own_architecture

_TYPES = "application/vnd.oci.image"


class _Hashing(io.RawIOBase):
    def __init__(self, target: Any) -> None:
        self._target, self.hash = target, hashlib.sha256()

    def write(self, data: Any) -> int:
        self.hash.update(data)
        return self._target.write(data)


class _Layout:
    """An OCI image layout. The same input gives the same bytes, so the registry keeps each layer once."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._draft = folder, folder / "draft"
        (folder / "blobs/sha256").mkdir(parents=True)
        self._layers: list[Json] = []
        self._uncompressed: list[str] = []

    def _keep_draft(self, media_type: str) -> Json:
        with open(self._draft, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        size = self._draft.rename(self._folder / "blobs/sha256" / digest).stat().st_size
        return {"mediaType": f"{_TYPES}.{media_type}", "digest": f"sha256:{digest}", "size": size}

    def _keep(self, media_type: str, document: Json) -> Json:
        self._draft.write_text(json.dumps(document))
        return self._keep_draft(media_type)

    def add_layer(self, write_tar: Callable[[Any], None]) -> None:
        with open(self._draft, "wb") as file, gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
            write_tar(tar := _Hashing(packed))
        self._uncompressed.append(f"sha256:{tar.hash.hexdigest()}")
        self._layers.append(self._keep_draft("layer.v1.tar+gzip"))

    def finish(self) -> str:
        rootfs = {"type": "layers", "diff_ids": self._uncompressed}
        settings = {"os": "linux", "architecture": own_architecture(), "config": {}, "rootfs": rootfs}
        parts = {"config": self._keep("config.v1+json", settings), "layers": self._layers}
        kind = "manifest.v1+json"
        manifest = self._keep(kind, {"schemaVersion": 2, "mediaType": f"{_TYPES}.{kind}", **parts})
        (self._folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [manifest]}))
        (self._folder / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))
        return manifest["digest"]


class Repository:
    def __init__(self, settings: Settings, folder: Path, agent: Path) -> None:
        self._settings, self._folder, self._agent = settings, folder, agent
        self._importer = importer_sources()
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._seen: dict[str, str] = {}

    def clear_cache(self) -> None:
        """A Pod did not start, and the registry may have collected its image."""
        self._seen = {}

    def reference(self, image: Image | None) -> str:
        """Pushes it if need be. With no image it has the agent's files alone."""
        made_of = (image and image.digest, self._agent.name, self._importer)
        tag = f"v1-{hashlib.sha256(repr(made_of).encode()).hexdigest()[:32]}"
        with self._locks[tag]:
            try:
                digest = self._seen[tag] = self._seen.get(tag) or self._found(tag) or self._push(tag, image)
            except (SetupError, OSError) as error:
                raise RuntimeFailure(str(error)) from error
        return f"{self._settings.repository}@{digest}"

    def _found(self, tag: str) -> str | None:
        """Looked up by our own record of its digest, since others may be able to move a tag."""
        with suppress(FileNotFoundError, SetupError):
            digest = durable.read_json(self._folder / f"{tag}.json")
            self._skopeo("inspect", "", "--raw", f"docker://{self._settings.repository}@{digest}")
            return digest
        return None

    def _push(self, tag: str, image: Image | None) -> str:
        shutil.rmtree(scratch := self._folder / tag, ignore_errors=True)
        try:
            layout = _Layout(scratch)
            if image:
                layout.add_layer(image.write_tar)
            layout.add_layer(self._write_agent)
            digest, target = layout.finish(), f"docker://{self._settings.repository}:{tag}"
            self._skopeo("copy", "dest-", "--quiet", "--preserve-digests", f"oci:{scratch}", target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        durable.write_json(self._folder / f"{tag}.json", digest)
        return digest

    def _skopeo(self, action: str, side: str, *arguments: str) -> None:
        options = [f"--{side}tls-verify={str(not self._settings.plain_http).lower()}"]
        if extra_ca := os.environ.get("STOCKADE_EXTRA_CA"):
            (certificates := self._folder / "certificates").mkdir(parents=True, exist_ok=True)
            shutil.copyfile(extra_ca, certificates / "ca.crt")
            options.append(f"--{side}cert-dir={certificates}")
        # The policy is about whose images may be read, and this one was made a moment ago.
        argv = ["skopeo", "--insecure-policy", "--command-timeout=1h", action, *options, *arguments]
        run_tool(argv, purpose=f"push an image to {self._settings.repository}")

    def _write_agent(self, file: BinaryIO) -> None:
        files = {
            str(path.relative_to(self._agent)): path for path in self._agent.rglob("*") if path.is_file()
        }
        contents = {name: path.read_bytes() for name, path in files.items()} | self._importer
        top = Path(GUEST_PATH.lstrip("/"))
        folders = {top / parent: 0o755 for name in contents for parent in Path(name).parents}
        with tarfile.open(fileobj=file, mode="w|") as tar:
            for path, mode in sorted((folders | {Path(PRIVATE_FOLDER.lstrip("/")): 0o700}).items()):
                member = tarfile.TarInfo(str(path))
                member.type, member.mode = tarfile.DIRTYPE, mode
                tar.addfile(member)
            for name, content in sorted(contents.items()):
                member = tarfile.TarInfo(str(top / name))
                member.size, member.mode = len(content), 0o755
                tar.addfile(member, io.BytesIO(content))
