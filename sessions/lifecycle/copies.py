"""What a new session takes from the checkpoint that it begins from."""

from typing import Any, NamedTuple

from sessions import admission
from sessions.catalog import available
from sessions.core import access, validation
from sessions.core.access import Can
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Invalid
from sessions.egress import ceilings
from sessions.lifecycle import checkpoint_store, seeds
from sessions.lifecycle.orders import Arguments, StoredOrder
from sessions.models import Checkpoint, Job, Session, Tenant


class Asked(NamedTuple):
    """What the request says, where the checkpoint has a say too."""

    image: str | None
    runtime_class: str | None
    limits: dict[str, float]
    env: dict[str, str]
    egress: list[str] | None


def fields_from(
    checkpoint: Checkpoint, tenant: Tenant, offered: available.Catalog, asked: Asked, *, actor: Actor
) -> dict[str, Any]:
    """The new row's fields, given what the caller asked for. The caller holds the transaction."""
    image, runtime_class, limits, env, egress = asked
    if checkpoint.tenant_id != tenant.pk:
        raise access.not_found("checkpoint")
    checkpoint_store.require_stored(checkpoint)
    if image not in (None, "", checkpoint.image, checkpoint.image_digest):
        raise Invalid("image", f"A copy has its source's image, {checkpoint.image}. Leave this out.")
    if runtime_class not in (None, "", checkpoint.runtime_class):
        raise Invalid(
            "runtime_class", f"A copy has its source's class, {checkpoint.runtime_class}. Leave this out."
        )
    if limits.get("disk_mb", checkpoint.limits["disk_mb"]) < checkpoint.limits["disk_mb"]:
        raise Invalid("limits.disk_mb", f"A copy needs at least its source's {checkpoint.limits['disk_mb']}.")
    assert actor.user
    admission.admit(tenant, actor.user, checkpoint.runtime_class)
    source = Session.objects.select_related("tenant", "owner").get(pk=checkpoint.session_id)
    of_its_class = offered.runtime_class(checkpoint.runtime_class).for_a_session()
    if of_its_class["runtime"]["driver"] != checkpoint.runtime.get("driver", "gvisor"):
        raise Conflict(
            "class_changed",
            f"The runtime class {checkpoint.runtime_class} now has another driver.",
        )
    fields = of_its_class | {
        "image": checkpoint.image,
        "image_digest": checkpoint.image_digest,
        "limits": available.complete_limits(checkpoint.limits | limits),
        "env": validation.env(checkpoint.env | env),
        "parent_id": checkpoint.pk,
        "seed_id": checkpoint.pk,
        "placeholder_seed": source.placeholder_seed or source.pk,
    }
    # Now too, or one that queued with a revoked image or build would be taken out of the queue.
    replacement, _ = seeds.replacement_for(Session(tenant=tenant, **fields), offered)
    return fields | replacement | _authority(checkpoint, source, egress, actor)


def first_order(session: Session, offered: available.Catalog) -> StoredOrder:
    return StoredOrder("launch", Arguments(without_memory=seeds.replacement_for(session, offered)[1]))


def _authority(
    checkpoint: Checkpoint, source: Session, egress: list[str] | None, actor: Actor
) -> dict[str, Any]:
    """Whoever makes a copy owns it, and must gain nothing by that over the source."""
    level = access.level_of(actor, source)
    narrowing = ceilings.intersection(checkpoint.egress, source.egress)
    # There, it was only that of the build's last step.
    if checkpoint.kind == Checkpoint.Kind.TEMPLATE and Job.objects.filter(session=source).exists():
        narrowing = None
    narrowing = ceilings.intersection(narrowing, source.egress_ceiling)
    ceiling = source.egress_ceiling if level is Can.OWN else narrowing
    if access.manages(actor, source.tenant):
        ceiling = None
    ceilings.require_within(egress, ceiling)
    # Without control it is a template that a manager has shared, and its maker may review what comes of it.
    owners = {*source.source_owners, *([source.owner_id] if level >= Can.CONTROL else [])}
    return {
        "egress": narrowing if egress is None else egress,
        "egress_ceiling": ceiling,
        "source_owners": sorted(owners),
    }
