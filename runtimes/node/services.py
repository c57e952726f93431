"""What all of a node's sessions share."""

import asyncio
from dataclasses import dataclass

from runtimes.base.node_settings import NodeSettings
from runtimes.drivers.contract import Runtime
from runtimes.gateway.certificates import Authority
from runtimes.images.image_store import ImageStore
from runtimes.node.disk_guard import DiskGuard
from runtimes.node.journal import Journal
from runtimes.node.leases import Leases


@dataclass(frozen=True)
class Services:
    runtimes: dict[str, Runtime]
    journal: Journal
    settings: NodeSettings
    leases: Leases
    authority: Authority
    # The certificates that sandboxes are to trust.
    trust: bytes
    disk: DiskGuard
    images: ImageStore
    launches: asyncio.Semaphore
