"""Importing, deleting and erasing a tenant's own images. The node does the work, and the worker follows."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Exists, OuterRef, Q
from django.utils import timezone
from msgspec import structs

from runtimes.base import image_references
from runtimes.base.image_references import Reference
from runtimes.base.sizes import MIB
from runtimes.images.image_store import NAME
from runtimes.protocol.images import AdvanceImport, Failure, ImportFailed, ImportStatus
from runtimes.protocol.leases import Denied, Lease, Secret, origin_of
from runtimes.protocol.node import GetProcessInfo
from sessions.capacity import quotas, storage, usage
from sessions.catalog import available
from sessions.core import access, audit, hooks, locks, slots
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Forbidden, Invalid, Refusal, TooMany
from sessions.core.idempotency import Once, without_key
from sessions.egress import egress_rules, grants, leases, renewal
from sessions.egress.credential_fields import origins_of
from sessions.models import Checkpoint, Credential, Session, Tenant, TenantImage
from sessions.nodes import node
from sessions.stored import imported_images

State = TenantImage.State

MAX_IMAGES = 50
MAX_IMPORT_TIME = timedelta(hours=1)
POLL_SECONDS = 0.2
NODE_SECONDS = 5

log = logging.getLogger(__name__)


def import_image(
    tenant: Tenant,
    *,
    actor: Actor,
    name: str,
    source: str,
    credential: str | None = None,
    once: Once | None = None,
) -> TenantImage:
    """It replaces the tenant's image of that name once it is ready."""
    access.require_manager(actor, tenant)
    if not NAME.fullmatch(name):
        raise Invalid(
            "name", "Use 1 to 63 lower-case letters, digits and . _ -, starting with a letter or a digit."
        )
    try:
        reference = image_references.parse(source)
    except ValueError as error:
        raise Invalid("source", str(error)) from None
    taken = {available.DEFAULT_IMAGE, *(image.name for image in available.current().images_of(None))}

    def create() -> TenantImage:
        if name in taken:
            raise Invalid("name", f"The installation has an image called {name}. Choose another name.")
        current = access.lock_tenant(tenant)
        if not current.active:
            raise access.tenant_inactive(current)
        login = _credential_named(credential, tenant, actor, reference) if credential else None
        _require_rule(tenant, reference)
        own = TenantImage.objects.filter(tenant=tenant, deleted_at=None)
        if under_way := own.filter(state=State.IMPORTING).first():
            raise Conflict(
                "import_under_way", f"{tenant} is importing {under_way}. Wait for it, or delete it."
            )
        if own.exclude(name=name).values("name").distinct().count() >= MAX_IMAGES:
            raise TooMany(
                "too_many_images", f"A tenant may have at most {MAX_IMAGES} images. Delete one first."
            )
        storage.require_room(tenant)
        own.filter(name=name, state=State.FAILED).delete()
        image = TenantImage.objects.create(
            tenant=tenant,
            maker=actor.user,
            name=name,
            source=source,
            credential=login,
            credential_name=login.name if login else "",
        )
        if login:
            Credential.objects.filter(pk=login.pk).update(last_used_at=timezone.now())
        _record("image_import_started", image, actor, source=source, credential=credential)
        return image

    return (once or without_key(actor)).make(TenantImage, create)[0]


def _credential_named(name: str, tenant: Tenant, actor: Actor, reference: Reference) -> Credential:
    if (credential := grants.own_and_shared(tenant, actor.user).get(name)) is None:
        raise Invalid("credential", f"You have no credential called {name[:100]!r}, and none is shared.")
    if origin_of(reference.registry, tls=True) not in origins_of(credential.hosts):
        raise Invalid(
            "credential", f"The credential {name} is not for {reference.registry}. Add that to its hosts."
        )
    return credential


def _require_rule(tenant: Tenant, reference: Reference) -> None:
    try:
        Lease(0, 0, 0, rules=egress_rules.in_force(tenant)).admit(reference.registry)
    except Denied as denial:
        raise Forbidden(denial.reason, str(denial)) from None


def wait_for(image: TenantImage, seconds: float) -> TenantImage:
    """Until its import has ended, or it is deleted. It follows the import more closely than the worker."""
    deadline, rows = time.monotonic() + seconds, TenantImage.objects.filter(pk=image.pk, deleted_at=None)
    while image.state == State.IMPORTING and time.monotonic() < deadline and not slots.client_gone():
        _logging_errors(_advance, image)
        if rows.filter(state=State.IMPORTING).exists():
            slots.pause(POLL_SECONDS)
        if (latest := rows.exclude(tenant=None).select_related("tenant", "maker").first()) is None:
            raise access.not_found("image")
        image = latest
    return image


@transaction.atomic
def delete_image(image: TenantImage, *, actor: Actor) -> None:
    """An import stops. Sessions and checkpoints keep their image, which is charged while they last."""
    assert image.tenant
    access.require_manager(actor, access.lock_tenant(image.tenant))
    if TenantImage.objects.filter(pk=image.pk, deleted_at=None).update(deleted_at=timezone.now()):
        _record("image_deleted", image, actor)


def advance_all() -> None:
    for image in TenantImage.objects.filter(state=State.IMPORTING, deleted_at=None).exclude(tenant=None):
        _logging_errors(_advance, image)
    same = {"image_digest": OuterRef("digest")}
    needed = Exists(Session.objects.filter(state__in=Session.UNENDED, **same)) | Exists(
        Checkpoint.objects.filter(state__in=Checkpoint.STORED, **same)
    )
    # The same files, imported again, are one entry in the store, and are charged once.
    has_twin = Exists(
        TenantImage.objects.filter(TenantImage.USABLE, digest=OuterRef("digest")).exclude(tenant=None)
    )
    unwanted = TenantImage.objects.filter(Q(deleted_at__isnull=False) | Q(tenant=None))
    for image in unwanted.filter(Q(digest="") | has_twin | ~needed):
        _logging_errors(_erase, image)


def _logging_errors(step: Callable[[TenantImage], None], image: TenantImage) -> None:
    """One image's trouble must not keep the loop from the others."""
    try:
        step(image)
    except Refusal as refusal:
        log.debug("Image %s: %s", image.id, refusal.detail)
    except Exception:
        log.exception("Image %s could not be advanced", image.id)


def _erase(image: TenantImage) -> None:
    if imported_images.erase(image):
        with transaction.atomic():
            TenantImage.objects.filter(pk=image.pk).delete()
            hooks.announce_room()


def _advance(image: TenantImage) -> None:
    row = TenantImage.objects.filter(pk=image.pk, state=State.IMPORTING)
    if image.error is None:
        try:
            if (name := _node_of(image)) is None or (order := _order_for(image, name)) is None:
                return
            status = node.node_named(name).call(order, timeout=NODE_SECONDS)
        except ImportFailed as failure:
            status = ImportStatus(failure=Failure(failure.code, failure.detail, failure.host))
        if status.failure is None:
            _record_progress(image, status)
            return
        # Stored first: after the erasure, the node no longer knows the cause.
        if not row.filter(error__isnull=True).update(error=structs.asdict(status.failure)):
            return
        image.error = structs.asdict(status.failure)
    if imported_images.erase(image):
        with transaction.atomic():
            locks.hold(locks.tenant(image.tenant_id or 0))
            if row.update(state=State.FAILED, size_bytes=0, digest=""):
                _record(
                    "image_import_failed", image, SYSTEM, reason=image.error["code"], host=image.error["host"]
                )
                hooks.announce_room()


def _node_of(image: TenantImage) -> str | None:
    """If its node is lost or removed, it begins again on another."""
    if image.node_id and not node.is_lost(image.node_id):
        return image.node_id
    row = TenantImage.objects.filter(pk=image.pk, state=State.IMPORTING, node=image.node_id)
    chosen = next(iter(imported_images.best_nodes()), None)
    if chosen is None or not row.update(node=chosen, digest=""):
        return None
    image.node_id, image.digest = chosen, ""
    return chosen


def _order_for(image: TenantImage, name: str) -> AdvanceImport | None:
    """With the authority that its maker has now. None while its credential is being renewed."""
    expires_at = node.node_named(name).call(GetProcessInfo(), NODE_SECONDS).clock + settings.LEASE_SECONDS
    tenant, maker = Tenant.objects.filter(pk=image.tenant_id or 0).first(), image.maker
    if tenant is None:
        return None
    if not (tenant.active and maker and maker.is_active and access.manages(Actor(maker), tenant)):
        raise ImportFailed(
            "access_withdrawn", "Whoever began the import is no longer a manager of an active tenant."
        )
    if timezone.now() > image.created_at + MAX_IMPORT_TIME:
        raise ImportFailed("timed_out", "The import took more than an hour.")
    secrets = [_secret_for(image)] if image.credential_name else []
    if not all(secret.usable for secret in secrets):
        return None
    return AdvanceImport(
        image.id,
        image.source,
        salt=f"{tenant.pk} {tenant.created_at.isoformat()}",
        lease=Lease(0, 0, expires_at, rules=egress_rules.in_force(tenant), secrets=secrets),
        username=image.credential.username if image.credential else "",
        quota_bytes=quotas.quota_of(tenant).storage_mb * MIB,
        stored_bytes=max(0, usage.usage_of(tenant).storage_bytes - image.size_bytes),
    )


def _secret_for(image: TenantImage) -> Secret:
    credential, name = image.credential, image.credential_name
    if credential is None or not (credential.shared or credential.owner_id == image.maker_id):
        raise ImportFailed("credential_withdrawn", f"The credential {name} was withdrawn during the import.")
    renewal.start_if_due(credential)
    secret = leases.secret_of(credential, "")
    if secret.error and not secret.usable:
        raise ImportFailed("renewal_failing", f"The credential {name} cannot be used. {secret.error}")
    return secret


def _record_progress(image: TenantImage, status: ImportStatus) -> None:
    is_ready = bool(status.digest) and imported_images.is_shared(image, status.digest)
    fields = structs.asdict(status) | {"state": State.READY if is_ready else State.IMPORTING}
    if status.digest and not is_ready:
        fields["stage"] = "storing"
    del fields["failure"]
    if fields.items() <= vars(image).items():
        return
    row = TenantImage.objects.filter(pk=image.pk, state=State.IMPORTING, deleted_at=None, error__isnull=True)
    with transaction.atomic():
        locks.hold(locks.tenant(image.tenant_id or 0))
        if row.filter(node=image.node_id).update(**fields) and is_ready:
            replaced = TenantImage.objects.filter(tenant=image.tenant, name=image.name, deleted_at=None)
            replaced.exclude(pk=image.pk).update(deleted_at=timezone.now())
            _record(
                "image_imported", image, SYSTEM, digest=status.digest, manifest_digest=status.manifest_digest
            )


def _record(kind: str, image: TenantImage, actor: Actor, **detail: object) -> None:
    audit.record(kind, image.tenant, actor=actor, image=str(image.id), name=image.name, **detail)
