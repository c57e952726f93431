"""Where the bucket is, and each tenant's key to its states there."""

import secrets

from django.conf import settings
from django.db import transaction

from runtimes.protocol.bucket import Bucket, StateRef
from sessions.core import locks, vault
from sessions.core.errors import Conflict, Unavailable
from sessions.models import BucketKey, StoredState

KEY_BYTES = 32


def bucket() -> Bucket:
    if not settings.HAS_BUCKET:
        raise Unavailable(
            "storage_unavailable", "It is in a bucket, and STOCKADE_STORAGE_URL is not set. Ask the operator."
        )
    return Bucket.from_options(settings.STORAGES["blobs"]["OPTIONS"])


def key_of(tenant_id: int | None) -> BucketKey:
    """With no tenant, the installation's own. It is made at its first use, in the caller's transaction."""
    its_own = BucketKey.objects.filter(tenant=tenant_id)
    if not (key := its_own.first()):
        locks.hold(locks.named("states: keys"))
        if not (key := its_own.first()):
            key = BucketKey(tenant_id=tenant_id)
            key.sealed = vault.seal(key, {"key": secrets.token_hex(KEY_BYTES)})
            key.save(force_insert=True)
    return key


@transaction.atomic
def ref_of(state: StoredState) -> StateRef:
    locks.hold(locks.VAULT)
    try:
        key = vault.unseal(BucketKey.objects.get(states=state))["key"]
    except (BucketKey.DoesNotExist, vault.Unreadable):
        detail = "The key to its state in the bucket cannot be read. Ask the operator to restore the key."
        raise Conflict("wrong_key", detail) from None
    return StateRef(bucket(), state.id, bytes.fromhex(key))
