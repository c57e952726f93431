"""The names of the installation's images. A command on any node proposes one, and the database decides."""

from contextlib import suppress

from django.db import transaction
from msgspec import structs

from runtimes.images.image_store import DEFAULT_NAME
from runtimes.images.names import supersedes
from runtimes.protocol.shared import NamedImage
from sessions.core import audit, locks
from sessions.core.actors import SYSTEM
from sessions.core.errors import Unavailable
from sessions.models import ImageName, SharedEntry
from sessions.stored import entries


def settled() -> list[NamedImage]:
    """Those that any node can fetch, and those that were removed."""
    stored = SharedEntry.objects.exclude(stored=None).values("digest")
    return [
        row.named for row in ImageName.objects.filter(digest__in=stored) | ImageName.objects.filter(digest="")
    ]


def consider(proposed: NamedImage, node: str) -> None:
    """A name changes once its image is in the bucket. The first default is set at once."""
    row = ImageName.objects.filter(pk=proposed.name).first()
    if proposed.name == DEFAULT_NAME and (row is None or _is_stranded(row, proposed, node)):
        _set(proposed, node, replacing=row)
    elif row and not supersedes(proposed, row.named) and row.digest != proposed.digest:
        return
    with suppress(Unavailable):
        is_ready = not proposed.digest or entries.store(proposed.digest, node, None)
        if is_ready and supersedes(proposed, row.named if row else None):
            _set(proposed, node, replacing=row)


def _is_stranded(row: ImageName, proposed: NamedImage, node: str) -> bool:
    """It never reached the bucket, and the node that had it is lost or has another."""
    if (
        row.digest == proposed.digest
        or SharedEntry.objects.filter(pk=row.digest).exclude(stored=None).exists()
    ):
        return False
    return row.node is None or row.node.lost_at is not None or row.node_id == node


@transaction.atomic
def _set(named: NamedImage, node: str, *, replacing: ImageName | None) -> None:
    locks.hold(locks.named("image names"))
    row = ImageName.objects.filter(pk=named.name).first()
    if (row and row.named) != (replacing and replacing.named):
        return
    # It never goes back, or the choice that this replaces would supersede it again.
    chosen_at = max(named.chosen_at, row.chosen_at if row else 0)
    ImageName(**structs.asdict(named) | {"chosen_at": chosen_at}, node_id=node).save()
    if named.digest != (before := row.digest if row else ""):
        entries.touch(before)
        kind = "image_name_set" if named.digest else "image_name_removed"
        audit.record(kind, None, actor=SYSTEM, name=named.name, digest=named.digest or before, node=node)
