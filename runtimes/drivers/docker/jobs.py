"""Stockade's own code, run beside a session's volume in a container that holds nothing of the guest's.

The archive API cannot list a folder or skip a file, and sends a hole as zeros. Read through it alone, one
sparse terabyte would hide every file after it. So the importer runs at the engine, and only its copy is read.
"""

import json
import os
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from runtimes.base import importer
from runtimes.base.errors import RuntimeFailure
from runtimes.base.sizes import MIB
from runtimes.drivers.docker import containers, tars
from runtimes.drivers.docker.engine import TRANSFER_SECONDS, Engine
from runtimes.drivers.docker.image_cache import ImageCache
from runtimes.drivers.docker.session_resources import SessionResources
from runtimes.images.agents import GUEST_PATH, PYTHON_ARGV, importer_sources

_DRAFT_FILES = ("pack", "files.jsonl", "summary.json")
# The container has no log, so an errno comes back in the exit status, above those that Python uses.
_FIRST_ERRNO = 2
_PROGRAM = """\
import json, sys
sys.path.insert(0, "/job")
from pathlib import Path
from runtimes.base import durable, importer
output, asked = Path("/output"), json.loads(Path("/job/request.json").read_bytes())
try:
    {step}
except OSError as error:
    sys.exit({first} + (error.errno or 5))
"""
_IMPORT = 'importer.copy_output(output, Path("/job"), asked["paths"], importer.Budget(**asked["budget"]))'
_FLUSH = "durable.sync_filesystem(output)"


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

    @contextmanager
    def _finished(self, resources: SessionResources, step: str, **request: object) -> Iterator[None]:
        engine = self._engine
        mounts = [
            containers.mount(
                self._image_cache.agent(self._agent, self._agent_folder), GUEST_PATH, read_only=True
            ),
            containers.mount(resources.volume("output"), "/output", read_only=True),
            containers.mount("", "/job", labels=resources.labels),
        ]
        argv = [*PYTHON_ARGV, "-B", "-c", _PROGRAM.format(step=step, first=_FIRST_ERRNO)]
        settings = containers.job(self._image_cache.empty_image(), argv, resources.labels, mounts)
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
            raise RuntimeFailure(f"The Docker engine's copy of /output cannot be read: {error}.") from error
