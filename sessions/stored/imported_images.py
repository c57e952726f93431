"""Where a tenant's image is imported, and its copies on other nodes and in the bucket."""

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from runtimes.protocol.images import EraseImage
from sessions.core import locks
from sessions.models import Node, SharedEntry, TenantImage
from sessions.nodes import node
from sessions.stored import entries

# An erasure that takes longer goes on in the node, and is asked for again.
NODE_SECONDS = 5


def best_nodes() -> list[str]:
    """For an import or a build: ready ones that hold a lease, and of those the ones with most free disk."""
    now, names = timezone.now(), node.reachable_names()

    def rank(row: Node) -> tuple[bool, bool, int]:
        return (
            not (row.lease_until and row.lease_until > now),
            row.state != Node.State.READY,
            -row.disk_free_mb,
        )

    return [row.name for row in sorted(node.all_nodes(), key=rank) if row.name in names]


def is_shared(image: TenantImage, digest: str) -> bool:
    """Whether any node can run it. Its row must name it first, so that its deletion finds the upload."""
    if not settings.HAS_BUCKET:
        return True
    assert image.node_id
    return image.digest == digest and entries.store(digest, image.node_id, image.tenant_id)


def erase(image: TenantImage) -> bool:
    """Stop its import, and erase what no other import has. False if it must be repeated."""
    names = node.reachable_names()
    if not settings.HAS_BUCKET:
        return node.node_named(names[0]).call(EraseImage(image.id), timeout=NODE_SECONDS)
    twins = TenantImage.objects.filter(digest=image.digest).exclude(pk=image.pk)
    # Its own node first, whose record would keep the files in a store that several share.
    for name in sorted(names, key=lambda name: name != image.node_id):
        # A twin may have been imported elsewhere, so a node cannot tell that its sessions need the files.
        is_last = bool(image.digest) and not twins.exists()
        request = EraseImage(image.id, keep_files=not is_last, digest=image.digest)
        if (is_last or name == image.node_id) and not node.node_named(name).call(request, NODE_SECONDS):
            return False
    with transaction.atomic():
        locks.hold(locks.tenant(image.tenant_id or 0))
        if image.digest and not twins.exists():
            entries.forget(SharedEntry.objects.filter(pk=image.digest))
    return True
