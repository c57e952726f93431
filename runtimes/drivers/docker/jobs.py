"""Stockade's own code, run beside a session's volume in a container that holds nothing of the guest's.

The archive API cannot list a folder or skip a file, and sends a hole as zeros. Read through it alone, one
sparse terabyte would hide every file after it. So the importer runs at the engine, and only its copy is read.
"""

import json
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from runtimes.base import importer
from runtimes.base.errors import RuntimeFailure
from runtimes.base.sizes import MIB
from runtimes.drivers.docker import containers, tars
from runtimes.drivers.docker.engine import TRANSFER_SECONDS, Engine, Json
from runtimes.drivers.docker.image_cache import ImageCache
from runtimes.drivers.docker.session_resources import SessionResources
from runtimes.images.agents import GUEST_PATH, PYTHON_ARGV, importer_sources
from runtimes.storage.volumes import DURABLE_FOLDERS

_DRAFT_FILES = ("pack", "files.jsonl", "summary.json")
# The container has no log, so an errno comes back in the exit status, above those that Python uses.
_FIRST_ERRNO = 2
_PROGRAM = """\
import json, sys
sys.path.insert(0, "/job")
from pathlib import Path
from runtimes.base import durable, importer, tree_copy
output, asked = Path("/output"), json.loads(Path("/job/request.json").read_bytes())
try:
    {step}
except OSError as error:
    sys.exit({first} + (error.errno or 5))
"""
_IMPORT = 'importer.copy_output(output, Path("/job"), asked["paths"], importer.Budget(**asked["budget"]))'
_FLUSH = "durable.sync_filesystem(output)"
_COPY = """size = sum(tree_copy.copy_tree(f"/from/{name}", f"/to/{name}") for name in asked["names"])
    durable.sync_filesystem(Path("/to/output"))
    Path("/job/size").write_text(str(size))"""
# To give each copy its original's owner and mode.
_COPY_CAPABILITIES = ("CHOWN", "FOWNER", "FSETID")


class Jobs:
    def __init__(self, engine: Engine, image_cache: ImageCache, agent: str, agent_folder: Path) -> None:
        self._engine, self._image_cache, self._agent, self._agent_folder = (
            engine,
            image_cache,
            agent,
            agent_folder,
        )
        self._code = importer_sources()

    def copy_output(
        self, resources: SessionResources, draft: Path, paths: list[str] | None, budget: importer.Budget
    ) -> None:
        with self._finished(resources, _IMPORT, paths=paths, budget=asdict(budget)):
            for name in _DRAFT_FILES:
                self._fetch(resources.job, f"/job/{name}", draft / name)

    def flush(self, resources: SessionResources) -> None:
        """Flush the engine's filesystem, which the API has no call for."""
        with self._finished(resources, _FLUSH):
            pass

    def copy_volumes(self, source: SessionResources, target: SessionResources) -> int:
        """Fill the target's empty volumes, durably. Returns the bytes that the copy takes."""
        mounts = [
            containers.mount(each.volume(name), f"{top}/{name}", read_only=each is source)
            for top, each in (("/from", source), ("/to", target))
            for name in DURABLE_FOLDERS
        ]
        with (
            self._finished(target, _COPY, mounts, _COPY_CAPABILITIES, names=list(DURABLE_FOLDERS)),
            tempfile.NamedTemporaryFile() as size,
        ):
            self._fetch(target.job, "/job/size", Path(size.name))
            return int(size.read())

    @contextmanager
    def _finished(
        self,
        resources: SessionResources,
        step: str,
        volumes: Sequence[Json] = (),
        capabilities: Sequence[str] = (),
        **request: object,
    ) -> Iterator[None]:
        engine = self._engine
        mounts = [
            containers.mount(
                self._image_cache.agent(self._agent, self._agent_folder), GUEST_PATH, read_only=True
            ),
            *(volumes or [containers.mount(resources.volume("output"), "/output", read_only=True)]),
            containers.mount("", "/job", labels=resources.labels),
        ]
        argv = [*PYTHON_ARGV, "-B", "-c", _PROGRAM.format(step=step, first=_FIRST_ERRNO)]
        settings = containers.job(self._image_cache.empty_image(), argv, resources.labels, mounts)
        settings["HostConfig"]["CapAdd"] += capabilities
        engine.remove_container(resources.job)
        try:
            engine.api().create_container_from_config(settings, resources.job)
            files = self._code | {"request.json": json.dumps(request).encode()}
            engine.api().put_archive(resources.job, "/job", tars.of_files(files))
            engine.api().start(resources.job)
            status = engine.api().wait(resources.job, timeout=TRANSFER_SECONDS)["StatusCode"]
            if status:
                cause = (
                    os.strerror(status - _FIRST_ERRNO) if _FIRST_ERRNO < status < 126 else f"status {status}"
                )
                raise RuntimeFailure(f"The Docker engine could not work on the session's files: {cause}.")
            yield
        finally:
            engine.remove_container(resources.job)

    def _fetch(self, container: str, path: str, target: Path) -> None:
        try:
            with (
                self._engine.archive(container, path) as reply,
                tarfile.open(fileobj=reply.raw, mode="r|", bufsize=MIB) as tar,
                open(target, "wb") as file,
            ):
                member = tar.next()
                if not (member and member.isfile() and (content := tar.extractfile(member))):
                    raise tarfile.ReadError("it is not a file")
                shutil.copyfileobj(content, file, MIB)
        except tarfile.TarError as error:
            raise RuntimeFailure(f"The Docker engine's reply cannot be read: {error}.") from error
