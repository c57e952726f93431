"""What all of a node's sessions share."""

import asyncio
from dataclasses import dataclass

from runtimes.base.node_settings import NodeSettings
from runtimes.drivers.contract import Runtime
from runtimes.images.image_store import ImageStore
from runtimes.node.disk_guard import DiskGuard
from runtimes.node.journal import Journal
from runtimes.node.leases import Leases
from runtimes.node.trust import Trust


@dataclass(frozen=True)
class Services:
    runtimes: dict[str, Runtime]
    journal: Journal
    settings: NodeSettings
    leases: Leases
    trust: Trust
    disk: DiskGuard
    images: ImageStore
    launches: asyncio.Semaphore
