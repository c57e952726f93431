"""With a bucket, the gateway's CA, the images and the guest agents are the installation's."""

import time
from contextlib import suppress

from django.conf import settings

from runtimes.images.image_store import DEFAULT_NAME
from runtimes.protocol.client import NodeClient
from runtimes.protocol.node import CollectStore
from runtimes.protocol.shared import ORIGIN_KEYS, GetHoldings, KeepImports, OfferDefault, ShareNames
from runtimes.protocol.specs import Origin
from sessions.catalog import available, node_offers
from sessions.core.errors import Refusal
from sessions.models import Checkpoint, ImageName, Session, SharedEntry, StoredState, TenantImage
from sessions.nodes.node import node_named
from sessions.stored import authority, entries, image_names, keys

POLL_SECONDS = 0.2
COLLECT_SECONDS = 600


def observe(node: str) -> None:
    """Record what a node offers, and keep its CA and its names in step. It waits for no transfer."""
    offer, found = node_offers.ask(node, available.asked_of_nodes(available.defined_classes()))
    settled = image_names.settled()
    proposals = node_named(node).call(ShareNames(settled), timeout=entries.NODE_SECONDS)
    authority.ensure_on(node, proposals.authority)
    for proposed in proposals.names:
        image_names.consider(proposed, node)
    # Ahead of its first session, and so that its own default image can be collected.
    default = next((each for each in settled if each.name == DEFAULT_NAME), None)
    has_later = any(each.name == DEFAULT_NAME for each in proposals.names)
    if default and not has_later and default.digest not in {each.digest for each in found.images}:
        with suppress(Refusal):
            provide(node, default.digest)
    node_offers.record(node, offer)


def offer_default(client: NodeClient) -> None:
    """To a node that has answered `image_wanted`."""
    offer = OfferDefault()
    if row := ImageName.objects.filter(pk=DEFAULT_NAME).first():
        if state := StoredState.objects.filter(entries=row.digest).first():
            offer = OfferDefault(row.named, keys.ref_of(state))
        elif entries.uploads_under_way().filter(
            pk__in=SharedEntry.objects.filter(pk=row.digest).values("upload")
        ):
            return
    client.call(offer, timeout=entries.NODE_SECONDS)


def provide(node: str, image_digest: str) -> bool:
    """Whether the node has the image. If not, it is on its way there."""
    return not settings.HAS_BUCKET or _provide(node, image_digest, [], timeout=0)


def delivered(session: Session, timeout: float) -> bool:
    """Whether its node has all that its launch needs. Raises Conflict if that can never be."""
    if not settings.HAS_BUCKET:
        return True
    state = session.seed.stored_id if session.seed else session.stored_id
    # Spent or not: a node that has fetched a snapshot marks it spent before it has what that needs.
    snapshots = StoredState.objects.filter(pk=state, memory=True) if state else ()
    needed = [each.origin for each in snapshots if each.origin.get("image") == session.image_digest]
    return _provide(session.node_id, session.image_digest, needed, timeout)


def _provide(node: str, image_digest: str, origins: list[Origin], timeout: float) -> bool:
    wanted, deadline = _entries_of(image_digest, origins), time.monotonic() + timeout
    holdings = node_named(node).call(GetHoldings(list(wanted)), timeout=entries.NODE_SECONDS)
    authority.ensure_on(node, holdings.authority)
    fetched = [
        entries.fetch(digest, node, _owner(image_digest, wanted[digest]), deadline - time.monotonic())
        for digest in holdings.missing
    ]
    if not all(fetched):
        # An upload is not waited for above, and the caller asks again at once.
        time.sleep(max(0.0, min(POLL_SECONDS, deadline - time.monotonic())))
    return all(fetched)


def _entries_of(image_digest: str, origins: list[Origin]) -> dict[str, str]:
    """Each digest, with its key in an origin."""
    named = {origin[key]: key for origin in origins for key in ORIGIN_KEYS if key in origin}
    return named | ({image_digest: "image"} if image_digest else {})


def _owner(image_digest: str, key: str) -> int | None:
    """The tenant under whose key an entry is stored."""
    imports = TenantImage.objects.filter(digest=image_digest).values_list("tenant", flat=True)
    return imports.first() if key.startswith("image") else None


def store_for(subject: Session | Checkpoint, origin: Origin) -> None:
    """Return once its node is not the only one that could run it."""
    node, waiting = subject.node_id, _entries_of(subject.image_digest, [origin])
    authority.ensure_on(node, node_named(node).call(GetHoldings([]), timeout=entries.NODE_SECONDS).authority)
    owners = {digest: _owner(subject.image_digest, key) for digest, key in waiting.items()}
    while owners := {each: owner for each, owner in owners.items() if not entries.store(each, node, owner)}:
        time.sleep(POLL_SECONDS)


def collect_on(node: str) -> None:
    if settings.HAS_BUCKET:
        imports = TenantImage.objects.filter(node=node).values_list("pk", flat=True)
        node_named(node).call(KeepImports(list(imports)))
    node_named(node).call(CollectStore(available.digests_in_use(node)), timeout=COLLECT_SECONDS)


def only_on(node: str) -> list[str]:
    """The images that the node has yet to put in the bucket, by name or by digest."""
    unstored = SharedEntry.objects.filter(stored=None)
    importing = TenantImage.objects.filter(node=node, state=TenantImage.State.IMPORTING, deleted_at=None)
    uploading = unstored.filter(upload__in=entries.uploads_under_way().filter(node=node).values("id"))
    named = ImageName.objects.filter(node=node, digest__in=unstored.values("digest"))
    return [
        *named.values_list("name", flat=True),
        *importing.values_list("name", flat=True),
        *uploading.exclude(digest__in=named.values("digest")).values_list("digest", flat=True),
    ]
