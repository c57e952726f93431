"""The call that removes unused images, agents and builds."""

import asyncio
import logging

from runtimes.base.tools import SetupError
from runtimes.images import garbage
from runtimes.node.calls.dispatch import Context, handles
from runtimes.protocol.node import CollectStore

# An operator who replaced an image by mistake has a day to notice.
UNUSED_SECONDS = 24 * 3600

log = logging.getLogger(__name__)


def _refuse_to_wait(waiting: str) -> None:
    raise BlockingIOError(waiting)


@handles(CollectStore)
async def collect_store(context: Context, request: CollectStore) -> None:
    store = context.node.images.root
    if request.in_use is not None:
        await asyncio.to_thread(garbage.report_in_use, context.node.layout, request.in_use)
    try:
        collected = await asyncio.to_thread(
            garbage.collect, store, _refuse_to_wait, grace_seconds=UNUSED_SECONDS
        )
    except BlockingIOError:
        return
    except SetupError as error:
        log.warning("%s", error)
        return
    for entry in collected.removed:
        log.info("Removed the unused %s %s", entry["kind"], entry["digest"])
