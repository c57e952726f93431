"""The worker's watch on each node: whether it is there, and its leases.

It has threads of its own, since behind a queue of tasks leases would run out.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from django.conf import settings
from django.db import connection

from runtimes.protocol import tls
from runtimes.protocol.leaving import DrainProgress, ReportDrain
from runtimes.protocol.node import GetProcessInfo, ProcessInfo
from sessions.core import audit, background
from sessions.core.errors import Refusal
from sessions.egress import leases
from sessions.models import Node
from sessions.nodes import belonging, cordons, liveness, pool
from sessions.nodes.node import forget_routes, identify, is_same, known_names, node_named, unidentified
from sessions.stored import images

RENEWALS_PER_LEASE = 6
WATCH_SECONDS = 0.25
# For nodes that may be many, and cost a TLS handshake to ask.
POLL_SECONDS = 1
POOL_SECONDS = 2
OBSERVE_SECONDS = 2

_NO_BUCKET = DrainProgress(True, ["Without a bucket there is no other node, so its sessions stay."])

log = logging.getLogger(__name__)


@dataclass
class _Watch:
    name: str
    # The node's run and the latest revocation, when leases were last issued.
    issued_for: tuple[str, int] = ("", 0)
    renew_at: float = 0
    poll_at: float = 0
    observe_at: float = 0
    # Only this process's own unbroken tries count, so that no outage of its own makes a node lost.
    silent_since: float | None = None

    def is_due(self, revocation: int) -> bool:
        return time.monotonic() >= min(self.poll_at, self.renew_at) or revocation != self.issued_for[1]

    def check(self, revocation: int) -> None:
        self.poll_at = time.monotonic() + POLL_SECONDS
        silent_since, self.silent_since = self.silent_since or time.monotonic(), None
        if (node := Node.objects.filter(name=self.name).first()) is None:
            return
        if info := _presence_of(node):
            if time.monotonic() >= self.observe_at or info.run != self.issued_for[0]:
                self.observe_at = time.monotonic() + OBSERVE_SECONDS
                background.start(("observe", self.name), partial(images.observe, self.name))
            belonging.bind(self.name, info)
            self.renew(info, revocation)
            cordons.follow_leaving(node, leaving=info.leaving)
            return
        if node.lost_at is None and time.monotonic() - silent_since >= liveness.margin_seconds():
            liveness.mark_lost(node)
        self.silent_since, self.issued_for, self.renew_at = silent_since, ("", revocation), self.poll_at

    def renew(self, info: ProcessInfo, revocation: int) -> None:
        """Also at once for a new process, and after a revocation whose own push may have been lost."""
        if (info.run, revocation) != self.issued_for or time.monotonic() >= self.renew_at:
            renew_at = time.monotonic() + settings.LEASE_SECONDS / RENEWALS_PER_LEASE
            leases.issue_all(self.name, info)
            self.issued_for, self.renew_at = (info.run, revocation), renew_at


def _presence_of(node: Node) -> ProcessInfo | None:
    """None unless it answers, and may be given a lease."""
    try:
        info = identify(node, timeout=min(leases.PUSH_SECONDS, settings.LEASE_SECONDS / 3))
    except Refusal:
        return None
    if node.disk_id and is_same(node, info):
        if node.lost_at:
            liveness.mark_returned(node)
            forget_routes()
        return info
    if belonging.is_foreign(info):
        belonging.warn_once(node.name)
    elif (info.name == node.name or not node.url) and liveness.take_disk(node, info.disk_id):
        forget_routes()
        return info
    return None


def keep_watching(own: Callable[[list[str]], list[str]] = list) -> NoReturn:
    """`own` picks this worker's nodes from all."""
    watches: dict[str, _Watch] = {}
    while True:
        try:
            watches = _watch_once(own(known_names()), watches)
        except Exception:
            log.exception("Leases could not be renewed")
            connection.close()
            watches = {}
        time.sleep(WATCH_SECONDS)


def _watch_once(names: list[str], earlier: dict[str, _Watch]) -> dict[str, _Watch]:
    if not names:
        return {}
    # Before any node is asked, so that the leases which follow have seen it.
    revocation = audit.latest_revocation()
    watches = {name: earlier.get(name) or _Watch(name) for name in names}
    for name, watch in watches.items():
        if not settings.HAS_BUCKET:
            with suppress(Refusal):
                info = node_named(name).call(GetProcessInfo(), leases.PUSH_SECONDS)
                watch.renew(info, revocation)
                if info.leaving:
                    node_named(name).call(ReportDrain(_NO_BUCKET), leases.PUSH_SECONDS)
        elif watch.is_due(revocation):
            background.start(("watch", name), partial(watch.check, revocation))
    return watches


def keep_searching(address: tls.Address, unless: Callable[[], bool] = lambda: False) -> NoReturn:
    """For the nodes of the pool."""
    while True:
        for url in () if unless() else pool.urls_of(address):
            background.start(("pool", url), partial(_take_in, address, url))
        time.sleep(POOL_SECONDS)


def _take_in(address: tls.Address, url: str) -> None:
    try:
        pool.take_in(address, url)
    except Refusal as refusal:
        if refusal.code != "image_wanted":
            raise
        images.offer_default(unidentified(Node(url=url, certified_as=address.host)))
