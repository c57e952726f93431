import hashlib
from datetime import timedelta

import pytest
from django.utils import timezone

from sessions.content import blobs, erasing, uploads
from sessions.core.actors import Actor
from sessions.core.errors import Conflict
from sessions.models import Event, Node, Session, Upload


@pytest.fixture
def made(acme):
    tenant, actor = acme
    return [uploads.create(tenant, name, [name.encode()], actor=actor) for name in ("old", "needed", "new")]


def test_old_uploads_go_unless_a_starting_session_needs_them(made, settings):
    old, needed, _ = made
    session = needed.sessions.create(
        tenant=needed.tenant,
        owner=needed.owner,
        node=Node.objects.create(name="test"),
        limits={},
        idle_seconds=300,
        state=Session.State.STARTING,
        changed_at=timezone.now(),
    )
    long_ago = timezone.now() - timedelta(days=settings.RETENTION_DAYS, minutes=1)
    Upload.objects.exclude(name="new").update(created_at=long_ago)

    with pytest.raises(Conflict, match="yet to start"):
        uploads.delete(needed, actor=Actor(needed.owner))
    uploads.forget_old_uploads()
    erasing.erase_unused()
    assert set(Upload.objects.values_list("name", flat=True)) == {"needed", "new"}
    assert Event.objects.get(kind="upload_expired").detail["upload"] == str(old.id)
    with pytest.raises(FileNotFoundError):
        blobs.open_content(old.tenant_id, hashlib.sha256(b"old").hexdigest())

    Session.objects.filter(pk=session.pk).update(state=Session.State.RUNNING)
    uploads.forget_old_uploads()
    assert Upload.objects.get().name == "new"
