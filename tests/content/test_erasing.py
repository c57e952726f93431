"""Erasing, when it meets a backup, another transfer or a killed process."""

import hashlib
import io
from datetime import timedelta

import pytest
from django.utils import timezone

from runtimes.base.pinning import blobs_pinned
from sessions.capacity.usage import usage_of
from sessions.content import blobs, erasing, transfers, uploads
from sessions.core.actors import SYSTEM
from sessions.core.errors import Unavailable
from sessions.models import Blob, Transfer
from sessions.people import tenants
from sessions.stored.garbage import erasure_held

DIGEST = hashlib.sha256(b"content").hexdigest()


def create(acme):
    return uploads.create(acme[0], "a", [b"content"], actor=acme[1])


def store(transfer):
    transfers.store(transfer, [(DIGEST, 7, io.BytesIO(b"content"))])


def stored_and_charged(acme):
    return blobs.stored_size(acme[0].id, DIGEST) or 0, usage_of(acme[0]).storage_bytes


@pytest.mark.parametrize("on_this_machine", [True, False])
def test_content_that_a_backup_keeps_stays_charged(acme, settings, on_this_machine):
    made = create(acme)
    with blobs_pinned(settings.LAYOUT) if on_this_machine else erasure_held():
        uploads.delete(made, actor=acme[1])
        erasing.erase_unused()
        assert stored_and_charged(acme) == (7, 7)
        made = create(acme)
        assert stored_and_charged(acme) == (7, 7)
        uploads.delete(made, actor=acme[1])
    erasing.erase_unused()
    assert stored_and_charged(acme) == (0, 0)


def test_content_stays_while_a_transfer_relies_on_it(acme):
    made = create(acme)
    with transfers.storing(acme[0]) as transfer:
        store(transfer)
        uploads.delete(made, actor=acme[1])
        assert stored_and_charged(acme) == (7, 7)
    erasing.erase_unused()
    assert stored_and_charged(acme) == (0, 0)


def test_content_is_not_stored_again_while_it_is_being_erased(acme, monkeypatch):
    monkeypatch.setattr(transfers, "ERASURE_WAIT_SECONDS", 0.1)

    def upload_and_die(*_):
        with pytest.raises(Unavailable, match="still being erased"):
            create(acme)
        raise OSError

    with monkeypatch.context() as patch:
        patch.setattr(blobs, "delete", upload_and_die)
        uploads.delete(create(acme), actor=acme[1])
    assert stored_and_charged(acme) == (7, 7)
    assert Blob.objects.exclude(erasing_until=None).update(erasing_until=timezone.now())
    create(acme)
    erasing.erase_unused()
    assert stored_and_charged(acme) == (7, 7)


def test_what_a_dead_process_stored_goes_when_its_transfer_lapses(acme, settings):
    with transfers.storing(acme[0]) as transfer:
        transfers.charge(transfer, acme[0], 7)
        store(transfer)
        (draft := settings.LAYOUT.blobs / f"drafts/{DIGEST}.half").write_text("con")
        erasing.remove_drafts()
        assert (stored_and_charged(acme), draft.exists()) == ((7, 7), True)
        Transfer.objects.update(expires_at=timezone.now() - timedelta(seconds=1))
        assert transfers.abandon_lapsed()
        assert stored_and_charged(acme) == (7, 7)
        erasing.erase_unused()
        erasing.remove_drafts()
        assert (stored_and_charged(acme), draft.exists()) == ((0, 0), False)
        # If it was only stalled, it must not make rows for what has been erased.
        with pytest.raises(Unavailable):
            transfers.commit(transfer)


def test_a_deleted_tenants_content_goes(acme):
    tenant_id = create(acme).tenant_id
    tenants.delete_tenant(acme[0], actor=SYSTEM)
    erasing.find_unused()
    erasing.erase_unused()
    assert blobs.stored_size(tenant_id, DIGEST) is None
