"""The calls that keep a node's store in step with the installation's."""

import asyncio
from functools import partial

from runtimes.images import names, sharing
from runtimes.node.calls.dispatch import Context, handles
from runtimes.node.transfers import failures_explained
from runtimes.protocol.bucket import Stored
from runtimes.protocol.shared import (
    FetchEntry,
    GetHoldings,
    Holdings,
    OfferDefault,
    Proposals,
    ShareNames,
    StoreEntry,
)


@handles(GetHoldings)
async def get_holdings(context: Context, request: GetHoldings) -> Holdings:
    missing = [digest for digest in request.digests if not sharing.find(context.node.layout.images, digest)]
    return Holdings(context.node.trust.authority.fingerprint, missing)


@handles(StoreEntry)
async def store_entry(context: Context, request: StoreEntry) -> Stored:
    work = partial(sharing.upload, context.node.layout.images, request.digest, request.target)
    async with failures_explained():
        return await context.while_connected(context.node.transfers.upload(work))


@handles(FetchEntry)
async def fetch_entry(context: Context, request: FetchEntry) -> None:
    transfers = context.node.transfers
    work = partial(sharing.download, context.node.layout.images, request.digest, request.source)
    await context.while_connected(transfers.join(request.source.id, partial(transfers.download, work)))


@handles(ShareNames)
async def share_names(context: Context, request: ShareNames) -> Proposals:
    proposed = await asyncio.to_thread(names.exchange, context.node.images, request.names)
    return Proposals(context.node.trust.authority.fingerprint, proposed)


@handles(OfferDefault)
async def decline_default(context: Context, request: OfferDefault) -> None:
    """It came late: see runtimes.node.first_start."""
