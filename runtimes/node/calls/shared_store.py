"""The calls that keep a node's store in step with the installation's."""

import asyncio

from runtimes.images import names, sharing
from runtimes.node.calls.dispatch import Context, handles
from runtimes.protocol.shared import GetHoldings, Holdings, Proposals, ShareNames


@handles(GetHoldings)
async def get_holdings(context: Context, request: GetHoldings) -> Holdings:
    missing = [digest for digest in request.digests if not sharing.find(context.node.layout.images, digest)]
    return Holdings(context.node.trust.authority.fingerprint, missing)


@handles(ShareNames)
async def share_names(context: Context, request: ShareNames) -> Proposals:
    proposed = await asyncio.to_thread(names.exchange, context.node.images, request.names)
    return Proposals(context.node.trust.authority.fingerprint, proposed)
