"""One import of a tenant's image. A node that restarts begins an unfinished one again."""

import asyncio
import json
import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from msgspec import structs

from runtimes.base import disk_space, image_references, python_child
from runtimes.base.sizes import MIB
from runtimes.base.waiting import Changes, in_background, uninterruptible
from runtimes.drivers.streams import guest_text
from runtimes.gateway import image_pull
from runtimes.gateway.registry import Registry
from runtimes.images import tenant_images, unpacking_child
from runtimes.images.tenant_images import TenantImage
from runtimes.node.leases import clock
from runtimes.node.registry import Node
from runtimes.protocol.images import AdvanceImport, Failure, ImportFailed, ImportStatus
from runtimes.protocol.leases import Lease

UNPACK_SECONDS = 20 * 60
# Each may take `unpacking_child.MAX_MEMORY_BYTES`. A tenant has one import at a time.
UNPACKING_AT_ONCE = 4

log = logging.getLogger(__name__)
_unpacking = asyncio.Semaphore(UNPACKING_AT_ONCE)


class Import:
    def __init__(self, node: Node, order: AdvanceImport) -> None:
        self._node, self._order, self._renewals = node, order, Changes()
        self._image, self.status = TenantImage(node.layout, order.image.hex), ImportStatus()
        self._registry: Registry | None = None
        self.task = in_background(self._run())

    def renew(self, order: AdvanceImport) -> None:
        if not self.task.done():
            self._order = order
            self._renewals.notify()
            if self._registry:
                self._registry.enforce(order.lease)

    async def _lease(self) -> Lease:
        await self._renewals.until(lambda: self._order.lease.expires_at > clock())
        return self._order.lease

    async def _run(self) -> None:
        try:
            if not self._image.imported():
                await self._download()
                self.status.stage = "waiting"
                async with _unpacking:
                    self.status.stage = "unpacking"
                    await self._unpack()
            await uninterruptible(asyncio.to_thread(self._image.remove_work))
            if not (record := self._image.imported()):
                raise ImportFailed(
                    "import_failed", "The image could not be unpacked. The node's log has the cause."
                )
            self.status.stage, self.status.size_bytes = "done", record["size_bytes"]
            self.status.digest, self.status.manifest_digest = record["digest"], record["manifest_digest"]
        except ImportFailed as failure:
            self.status.failure = Failure(failure.code, failure.detail, failure.host)
        except OSError as error:
            self.status.failure = Failure(
                "import_failed", f"The image could not be stored: {error.strerror}."
            )
        except Exception:
            log.exception("The import of image %s failed", self._order.image)
            self.status.failure = Failure("import_failed", "The import failed. The node's log has the cause.")
        finally:
            # This object lasts as long as the image, and the credential must not.
            self._order, self._registry = structs.replace(self._order, lease=Lease(0, 0, 0)), None

    async def _download(self) -> None:
        def on_bytes(count: int) -> None:
            self.status.downloaded_bytes += count

        reference = image_references.parse(self._order.source)
        registry = self._registry = Registry(reference, self._lease, self._order.username)
        manifest = await image_pull.fetch_manifest(registry, reference.version)
        size_bytes = sum(blob.size for blob in manifest.blobs)
        async with self._reserved(size_bytes, size_bytes):
            self.status.download_bytes = size_bytes
            await uninterruptible(asyncio.to_thread(self._image.prepare))
            await image_pull.download(registry, manifest, self._image.downloads, on_bytes)

    async def _unpack(self) -> None:
        layout, order = self._node.layout, self._order
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", unpacking_child.__name__),
            *(layout.data, layout.images, order.image.hex, order.salt),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=python_child.environment(),
            start_new_session=True,
        )
        assert child.stdin
        assert child.stdout
        try:
            async with asyncio.timeout(UNPACK_SECONDS):
                line = await child.stdout.readline()
                while line:
                    if "error" in (message := json.loads(line)):
                        raise ImportFailed("bad_image", guest_text(message["error"], 500))
                    async with self._reserved(message["size_bytes"], message["write_bytes"]):
                        child.stdin.write(b"\n")
                        line = await child.stdout.readline()
                await child.wait()
        except TimeoutError:
            detail = f"The image took more than {UNPACK_SECONDS // 60} minutes to unpack."
            raise ImportFailed("timed_out", detail) from None
        finally:
            with suppress(ProcessLookupError):
                child.kill()
            await uninterruptible(child.wait())

    @asynccontextmanager
    async def _reserved(self, size_bytes: int, write_bytes: int) -> AsyncIterator[None]:
        """Charges the tenant for an image of `size_bytes`, and keeps `write_bytes` of the disk for it."""
        order, disk = self._order, self._node.disk
        if size_bytes > tenant_images.MAX_BYTES:
            raise ImportFailed("too_large", f"The image has more than {tenant_images.MAX_BYTES // MIB} MB.")
        if size_bytes > (left := max(0, order.quota_bytes - order.stored_bytes)):
            raise ImportFailed(
                "storage_quota",
                f"The image needs at least {-(-size_bytes // MIB)} MB, and the tenant's quota has "
                f"{left // MIB} MB left. Delete images, sessions or uploads, or ask the operator for more.",
            )
        free_bytes = disk.free_bytes() - disk_space.HOST_RESERVE_BYTES
        if write_bytes > disk_space.tenant_room(free_bytes, order.stored_bytes + self.status.size_bytes):
            detail = "The server's disk is too full for the image. Ask the operator to free some."
            raise ImportFailed("storage_full", detail)
        # The store may be on another disk than the node's folder.
        disk_space.require_room(self._node.layout.images, write_bytes)
        self.status.size_bytes = max(self.status.size_bytes, size_bytes)
        async with disk.writing(write_bytes):
            yield
