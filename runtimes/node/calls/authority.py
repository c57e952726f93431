"""The calls by which the installation takes the gateway's CA from one node, and gives it to the others."""

import asyncio
import logging
import os
from contextlib import suppress
from uuid import UUID

from runtimes.node.calls.dispatch import Context, handles
from runtimes.node.registry import Node
from runtimes.protocol.shared import GetAuthority, SetAuthority

NOTICE = (
    "The gateway's certificate authority was replaced. Restart any program that was running before, "
    "or it will reject the certificates of hosts that have a credential or a request rule."
)

log = logging.getLogger(__name__)
_replacing = asyncio.Lock()


@handles(GetAuthority)
async def get_authority(context: Context, request: GetAuthority) -> str:
    return context.node.trust.authority.pem


@handles(SetAuthority)
async def set_authority(context: Context, request: SetAuthority) -> list[UUID]:
    node = context.node
    async with _replacing:
        if request.pem == node.trust.authority.pem:
            return []
        # First, so that a node that is killed here tells them when it is asked again.
        told = [UUID(name) for name in os.listdir(node.folder) if await _tell_if_it_has_memory(node, name)]
        node.trust.authority.replace(request.pem)
        for session in node.loaded.values():
            if session.link:
                node.trust.send(session.link)
    if told:
        log.warning("The installation's CA has replaced the one that %d sessions began with", len(told))
    return told


async def _tell_if_it_has_memory(node: Node, name: str) -> bool:
    # A record that cannot be read is of a session that cannot wake.
    with suppress(ValueError), node.session(name) as session:
        async with session.lock:
            if session.link or session.snapshot.valid:
                session.add_notice("gateway_ca_changed", NOTICE)
                await session.update(required=True)
                return True
    return False
