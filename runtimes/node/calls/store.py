"""The calls that add tenants' images to the store, and remove unused images, agents and builds."""

import asyncio
import logging
from uuid import UUID

from runtimes.base.tools import SetupError
from runtimes.images import garbage, tenant_images
from runtimes.images.tenant_images import TenantImage
from runtimes.node.calls.dispatch import Context, handles
from runtimes.node.calls.image_import import Import
from runtimes.protocol.images import AdvanceImport, EraseImage, Failure, ImportStatus
from runtimes.protocol.node import CollectStore
from runtimes.protocol.shared import KeepImports

# An operator who replaced an image by mistake has a day to notice.
UNUSED_SECONDS = 24 * 3600
# For so long, an AdvanceImport that was sent before an erasure cannot begin the import again.
ERASED_KEPT_SECONDS = 600

log = logging.getLogger(__name__)
# None for one that was erased. One that has ended stays, so that a repeated call gets the same answer.
_imports: dict[UUID, Import | None] = {}
_erasing: set[UUID] = set()


@handles(CollectStore)
async def collect_store(context: Context, request: CollectStore) -> None:
    store = context.node.images.root
    if request.in_use is not None:
        await asyncio.to_thread(garbage.report_in_use, context.node.layout, request.in_use)
    try:
        collected = await asyncio.to_thread(
            garbage.collect, store, garbage.refuse_to_wait, grace_seconds=UNUSED_SECONDS
        )
    except BlockingIOError:
        return
    except SetupError as error:
        log.warning("%s", error)
        return
    for entry in collected.removed:
        log.info("Removed the unused %s %s", entry["kind"], entry["digest"])


@handles(KeepImports)
async def keep_imports(context: Context, request: KeepImports) -> None:
    kept = {key.hex for key in request.images}
    await asyncio.to_thread(tenant_images.forget_all_but, context.node.layout, kept, UNUSED_SECONDS)


@handles(AdvanceImport)
async def advance_import(context: Context, request: AdvanceImport) -> ImportStatus:
    if request.image not in _imports:
        _imports[request.image] = Import(context.node, request)
    if (begun := _imports[request.image]) is None:
        return ImportStatus(failure=Failure("import_failed", "The import was interrupted. Start it again."))
    begun.renew(request)
    return begun.status


@handles(EraseImage)
async def erase_image(context: Context, request: EraseImage) -> bool:
    if (key := request.image) in _erasing:
        return False
    _erasing.add(key)
    begun, _imports[key] = _imports.get(key), None
    asyncio.get_running_loop().call_later(ERASED_KEPT_SECONDS, _imports.pop, key, None)
    try:
        if begun:
            begun.task.cancel()
            await asyncio.wait([begun.task])
        return await asyncio.to_thread(
            TenantImage(context.node.layout, key.hex).erase, request.digest, keep_files=request.keep_files
        )
    finally:
        _erasing.remove(key)
