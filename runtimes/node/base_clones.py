"""Keeps the clone of a large volume that was stored last, so that the next upload reads only what differs.

A clone has no name, so it goes with the node. It pins overwritten blocks, so it is not kept for long.
"""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from uuid import UUID

from runtimes.base.sizes import MIB

# A smaller volume is read in well under a second.
MIN_BYTES = 256 * MIB
MAX_KEPT, KEPT_SECONDS = 256, 3600


class _Kept(NamedTuple):
    state: UUID
    descriptor: int
    expiry: asyncio.TimerHandle


class BaseClones:
    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}

    def keep(self, session: str, state: UUID, clone: int) -> None:
        self.drop(session)
        if os.fstat(clone).st_blocks * 512 >= MIN_BYTES and len(self._kept) < MAX_KEPT:
            expiry = asyncio.get_running_loop().call_later(KEPT_SECONDS, self.drop, session)
            self._kept[session] = _Kept(state, os.dup(clone), expiry)

    @contextmanager
    def of(self, session: str, state: UUID | None) -> Iterator[int | None]:
        kept = self._kept.get(session)
        descriptor = os.dup(kept.descriptor) if kept and kept.state == state else None
        try:
            yield descriptor
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def drop(self, session: str) -> None:
        if kept := self._kept.pop(session, None):
            kept.expiry.cancel()
            os.close(kept.descriptor)

    def drop_all(self) -> None:
        for session in list(self._kept):
            self.drop(session)
