"""The node's sessions. One that sleeps and is not being looked at takes no memory."""

import logging
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from runtimes.channel.flow import WINDOW_BYTES
from runtimes.contract import Runtime
from runtimes.gateway.certificates import Authority
from runtimes.gateway.upstream import trusted_certificates
from runtimes.layout import Layout
from runtimes.node import orders
from runtimes.node.journal import Journal
from runtimes.node.leases import Leases
from runtimes.node.records import LIVE_PHASES, Record
from runtimes.node.session import Services, Session
from runtimes.node.tuning import Tuning
from runtimes.storage.images import ImageStore
from runtimes.waiting import in_background

ENDED_KEPT_SECONDS = 24 * 3600

log = logging.getLogger(__name__)


class Node:
    def __init__(self, layout: Layout, runtime: Runtime, tuning: Tuning) -> None:
        self.runtime, self.leases = runtime, Leases()
        self.images = ImageStore(layout.images)
        self.journal = Journal(layout.node)
        authority = Authority(layout.node / "gateway-ca-v1.pem")
        trust = (authority.certificate + trusted_certificates()).encode()
        if len(trust) > WINDOW_BYTES:
            raise SystemExit(
                f"The host's CA bundle and STOCKADE_EXTRA_CA may have {WINDOW_BYTES} bytes in all."
            )
        self._services = Services(runtime, self.journal, tuning, self.leases, authority, trust)
        self.loaded: dict[str, Session] = {}
        self._users: Counter[str] = Counter()
        self._folder = layout.node / "sessions"
        self._folder.mkdir(exist_ok=True)

    @contextmanager
    def session(self, session_id: str) -> Iterator[Session]:
        # It becomes a path that root writes to.
        name = uuid.UUID(session_id).hex
        if name not in self.loaded:
            self.loaded[name] = Session(self._folder / name, self._services)
        session = self.loaded[name]
        self._users[name] += 1
        try:
            yield session
        finally:
            self._users[name] -= 1
            if (
                not self._users[name]
                and session.record.phase not in LIVE_PHASES
                and not session.lock.locked()
            ):
                del self._users[name]
                self.loaded.pop(name).unload()

    def calls_on(self, session: Session) -> int:
        return self._users[session.id]

    async def recover(self) -> None:
        await self.runtime.recover()
        for folder in self._folder.iterdir():
            try:
                phase = Record.load(folder).phase
            except (ValueError, TypeError):
                log.exception("The record of session %s cannot be read", folder.name)
                continue
            if phase in LIVE_PHASES:
                with self.session(folder.name) as session:
                    # Taken before any call is served, so that none sees a session half adopted.
                    await session.lock.acquire()
                    in_background(self._adopt(session))
            elif phase == "ended" and time.time() - folder.stat().st_mtime > ENDED_KEPT_SECONDS:
                shutil.rmtree(folder)

    async def _adopt(self, session: Session) -> None:
        with self.session(session.id):
            try:
                await orders.adopt(session)
            finally:
                session.lock.release()

    async def let_go(self) -> None:
        """Leave the sandboxes running for the next node."""
        for session in list(self.loaded.values()):
            async with session.lock:
                if session.link:
                    await session.disconnect()
                    await self.runtime.thaw(session.id)
                session.unload()
