import pytest

from runtimes.base.layout import Layout
from sessions.core.actors import SYSTEM, Actor
from sessions.people import members, tenants


@pytest.fixture
def acme(db, settings, tmp_path):
    """A tenant and its member, in this process, with blobs in a folder of their own."""
    settings.LAYOUT = Layout(tmp_path, tmp_path / "store")
    local = {"BACKEND": "sessions.content.blobs.LocalStorage", "OPTIONS": {"location": tmp_path / "blobs"}}
    settings.STORAGES = settings.STORAGES | {"blobs": local}
    tenant = tenants.create_tenant("acme", actor=SYSTEM)
    return tenant, Actor(members.add_service(tenant, "ci", "member", actor=SYSTEM).user)
