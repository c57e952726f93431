"""The call that collects the store by itself."""

import asyncio
import logging

from runtimes.base.tools import SetupError
from runtimes.images import collection
from runtimes.node.calls.dispatch import Context, call
from runtimes.protocol.wire import Fields

# An operator who replaced an image by mistake has a day to notice.
UNUSED_SECONDS = 24 * 3600

log = logging.getLogger(__name__)


def _give_way(waiting: str) -> None:
    raise BlockingIOError(waiting)


@call
async def collect_store(context: Context, *, in_use: list[str] | None = None) -> Fields:
    store = context.node.images.root
    if in_use is not None:
        await asyncio.to_thread(collection.report_needs, context.node.layout, in_use)
    try:
        collected = await asyncio.to_thread(
            collection.collect, store, _give_way, grace_seconds=UNUSED_SECONDS
        )
    except BlockingIOError:
        return {}
    except SetupError as error:
        log.warning("%s", error)
        return {}
    for entry in collected.removed:
        log.info("Removed the unused %s %s", entry["kind"], entry["digest"])
    return {}
