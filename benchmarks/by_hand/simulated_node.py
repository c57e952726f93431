"""The real node, over sandboxes that are simulated inside it, so that one machine can hold thousands."""

import asyncio
import os
import resource

from runtimes.base.layout import Layout
from runtimes.base.node_settings import NodeSettings
from runtimes.channel.frames import Frame, Kind, encode, pack
from runtimes.images.image_store import ImageStore
from runtimes.node import daemon
from runtimes.protocol import tls
from runtimes.protocol.specs import BuildInfo, Capabilities
from tests.drivers.fakes import FakeRuntime


class Simulated(FakeRuntime):
    """Every command succeeds at once."""

    name = "kubernetes"

    def __init__(self, layout):
        super().__init__()
        self._origin = {
            "build": "sha256:simulated",
            "image": ImageStore(layout.images).named("default").digest,
        }
        result = pack({"exit_code": 0})
        self.on_open = lambda frame: encode(Frame(frame.epoch, Kind.RESULT, frame.stream, payload=result))

    async def capabilities(self, options):
        return Capabilities(keeps_memory=False, enforces=frozenset(), allows_root=False)

    def builds(self):
        return [BuildInfo(self._origin["build"], "simulated")]

    async def create(self, *arguments, **options):
        return self._origin

    async def stored_bytes(self, session):
        return 0


if __name__ == "__main__":
    place, most_files = Layout.from_environment(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    place.node.mkdir(parents=True, exist_ok=True)
    asyncio.run(
        daemon.run(
            place,
            [Simulated(place)],
            NodeSettings.from_environment(),
            os.geteuid(),
            tls.address_to_listen_on(),
        )
    )
