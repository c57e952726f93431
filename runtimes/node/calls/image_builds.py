"""Building a shipped image when a session first asks. A node that restarts is asked again."""

import asyncio
import json
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

import runtimes
from runtimes.base import disk_space
from runtimes.base.sizes import MIB
from runtimes.base.waiting import in_background, uninterruptible
from runtimes.images import build_child, default_image, recipes
from runtimes.images.image_store import DEFAULT_NAME, Image
from runtimes.node.calls.dispatch import Context, handles
from runtimes.node.registry import Node
from runtimes.protocol.images import AdvanceImageBuild, ImageBuildStatus

BUILD_SECONDS = 3600
BUILD_BYTES = 3072 * MIB

log = logging.getLogger(__name__)


class ImageBuild:
    def __init__(self, node: Node, name: str) -> None:
        self._node, self._name = node, name
        self.status, self.askers = ImageBuildStatus(stage="starting"), set[str]()
        self.task = in_background(self._run())

    async def _run(self) -> None:
        log.info("Building the %s image", self._name)
        try:
            # The store may be on another disk than the node's folder.
            disk_space.require_room(self._node.layout.images, BUILD_BYTES)
            async with asyncio.timeout(BUILD_SECONDS), self._node.disk.writing(BUILD_BYTES):
                cause = await self._follow_child()
        except TimeoutError:
            cause = f"It took more than {BUILD_SECONDS // 60} minutes."
        except OSError as error:
            cause = f"{error.strerror}. The build needs {BUILD_BYTES // MIB} MB."
        if cause:
            log.warning("The %s image could not be built: %s", self._name, cause)
        self.status = ImageBuildStatus(error=cause)

    async def _follow_child(self) -> str:
        """Why it failed, if it did."""
        child = await asyncio.create_subprocess_exec(
            *(default_image.IN_NAMESPACES if os.geteuid() == 0 else default_image.WITH_PARENT),
            *(sys.executable, "-Bm", build_child.__name__, self._node.layout.images, self._name),
            cwd=Path(runtimes.__file__).parent.parent,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        assert child.stdout
        cause = ""
        try:
            async for line in child.stdout:
                message = json.loads(line)
                self.status.stage = message.get("stage", self.status.stage)
                cause = message.get("error", cause)
            if status := await child.wait():
                return f"Its process ended with status {status}. The node's log may have the cause."
            return cause
        finally:
            with suppress(ProcessLookupError):
                child.kill()
            await uninterruptible(child.wait())


# The latest try for each name.
_builds: dict[str, ImageBuild] = {}


def unbuilt(images: list[Image]) -> dict[str, ImageBuildStatus]:
    """What is offered beside these. A host whose default image was imported may have no way to build one."""
    named = {image.name: image for image in images}
    if DEFAULT_NAME not in named or named[DEFAULT_NAME].imported:
        return {}
    return {
        name: _builds[name].status if name in _builds else ImageBuildStatus()
        for name in recipes.SHIPPED
        if name not in named
    }


@handles(AdvanceImageBuild)
async def advance_image_build(context: Context, request: AdvanceImageBuild) -> ImageBuildStatus:
    name, store = request.name, context.node.images
    if image := store.named(name):
        return ImageBuildStatus(digest=image.digest)
    if name not in unbuilt(store.all()):
        return ImageBuildStatus(error="This host no longer offers it.")
    build = _builds.get(name)
    # A failure is the answer only for those who waited for it. For anyone else, it is tried again.
    if build is None or (build.task.done() and not (build.status.error and request.asker in build.askers)):
        build = _builds[name] = ImageBuild(context.node, name)
    build.askers.add(request.asker)
    return build.status
