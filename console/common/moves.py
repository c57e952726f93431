"""Streams that go on when their session moves to another node."""

import asyncio
from functools import partial

from django.conf import settings

from console.common.threads import in_thread
from sessions.lifecycle import returning
from sessions.models import Session

POLL_SECONDS = 0.2


async def wait_for_arrival(session: Session) -> bool:
    """Bring it up to date, and wait out any move. Returns whether it has been moving, or has changed node."""
    if not settings.HAS_BUCKET:
        return False
    node_before, waited = session.node_id, False
    while await in_thread(partial(returning.is_on_its_way, session)):
        waited = True
        await asyncio.sleep(POLL_SECONDS)
    return waited or session.node_id != node_before
